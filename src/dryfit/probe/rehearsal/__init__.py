"""What turns a job's processes into a rehearsal. Each part is loaded when the job imports the library it changes."""

from __future__ import annotations

import atexit
import gc
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from .. import adapters, hooks, rewards
from ..observe.sequences import ID_FIELDS
from .data_errors import blame_loop
from .notes import record_failure
from .plan import current

# A module of the job's, and the function here that is given it.
_PARTS = (
    ("torch", "devices.map_devices"),
    ("torch", "devices.map_process_groups"),
    ("torch", "progress.watch"),
    ("torch", "gathers.watch"),
    ("torch", "loaders.cut_loaders"),
    ("torch", "losses.watch"),
    ("torch", "generators.watch"),
    ("torch", "sources.watch_parsers"),
    ("pandas", "sources.watch_pandas"),
    ("torch", "quantization.allow_cpu"),
    ("transformers.integrations.bitsandbytes", "quantization.accept_backend"),
    ("bitsandbytes.nn.modules", "quantization.keep_unpacked"),
    ("torch.distributed.launcher.api", "launchers.reduce_torchrun"),
    ("torch.utils.cpp_extension", "kernels.replace_extensions"),
    ("torch.distributed.device_mesh", "fsdp.map_meshes"),
    ("torch.distributed.fsdp", "fsdp.map_version_1"),
    ("torch.distributed.fsdp._fully_shard._fsdp_api", "fsdp.map_version_2"),
    ("accelerate.utils.dataclasses", "fsdp.map_plugin"),
    ("deepspeed", "engines.map_initialize"),
    ("deepspeed.accelerator.cpu_accelerator", "engines.count_devices"),
    ("deepspeed.ops.adam", "engines.replace_adam"),
    ("accelerate.commands.launch", "launchers.reduce_accelerate"),
    ("accelerate.state", "engines.map_accelerate"),
    ("accelerate.utils.dataclasses", "engines.watch_plugin"),
    ("accelerate.utils.deepspeed", "engines.map_accelerate_config"),
    ("deepspeed.comm.torch", "engines.skip_shared_memory_op"),
    ("deepspeed.runtime.config", "engines.map_deepspeed_config"),
    ("transformers.integrations.deepspeed", "engines.compare_with_real_arguments"),
    ("transformers.deepspeed", "engines.compare_with_real_arguments"),
    ("transformers.modeling_utils", "miniature.substitute_models"),
    ("peft.peft_model", "miniature.substitute_adapters"),
    ("peft.utils.other", "quantization.prepare_as_quantized"),
    ("transformers.training_args", "trainer.map_arguments"),
    ("transformers.trainer", "trainer.cap_trainer"),
    ("transformers.trainer", "loaders.sweep_evaluation"),
    ("transformers.tokenization_utils_base", "loaders.watch_truncation"),
    ("datasets.arrow_dataset", "data_errors.watch_map"),
    ("datasets.arrow_dataset", "sources.watch_datasets"),
    ("datasets.arrow_dataset", "source_repeats.watch"),
    ("datasets.packaged_modules.json.json", "sources.watch_streams"),
    ("datasets.packaged_modules.parquet.parquet", "sources.watch_streams"),
    ("transformers.tokenization_utils_base", "sources.watch_templates"),
    ("datasets.builder", "sources.watch_loading"),
    ("transformers.generation.utils", "generation.cut_generation"),
    ("transformers.utils.hub", "hub.offline_models"),
    ("datasets.load", "hub.offline_datasets"),
    ("huggingface_hub._login", "hub.skip_login"),
    ("huggingface_hub.repository", "hub.skip_git_push"),
    ("modelscope.hub.check_model", "hub.skip_modelscope_check"),
    ("torch", "proofs.steps.watch"),
    ("transformers.modeling_utils", "proofs.initialization.watch_loading"),
    ("transformers.trainer", "proofs.steps.watch_trainer"),
    ("deepspeed.runtime.engine", "proofs.steps.watch_deepspeed"),
    # These come last, so that they see each call before the parts above change it.
    ("torch", "real_job.watch_torch"),
    ("transformers.tokenization_utils_base", "real_job.watch_tokenizers"),
    ("peft.peft_model", "real_job.watch_adapters"),
    ("peft.utils.other", "real_job.watch_upcasts"),
    ("accelerate.accelerator", "real_job.watch_accelerate"),
    ("accelerate.utils.deepspeed", "real_job.watch_accelerate_config"),
    ("deepspeed.runtime.config", "real_job.watch_deepspeed"),
)


def install() -> None:
    import resource  # dryfit reads the plan on any system

    # If memory runs out after all, the job is what gives way, not the user's other programs.
    Path("/proc/self/oom_score_adj").write_text("1000")
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (current().memory_bytes, hard))
    for folder in current().folders:
        with suppress(OSError):
            Path(folder).mkdir(parents=True, exist_ok=True)
    # Collecting is a third of the time that the frameworks take to import and to exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    atexit.register(record_failure)
    atexit.register(blame_loop)
    ID_FIELDS.insert(0, current().id_field)
    if current().saved:
        import_module(".proofs.resume", __name__).restore()
    if current().absent:
        import_module(".kernels", __name__).replace_packages()
    for target, part in _PARTS:
        hooks.after_import(target, partial(_apply, __name__, part))
    hooks.after_import("transformers.trainer", partial(_apply, rewards.__name__, "in_trainer.watch"))
    for name in adapters.STARTS_RAY:
        hooks.after_import(name, partial(_apply, rewards.__name__, "alone.refuse_ray"))
    for target, part in adapters.REHEARSAL_PARTS:
        hooks.after_import(target, partial(_apply, adapters.__name__, part))


def _apply(package: str, part: str, module: object) -> None:
    file, function = part.rsplit(".", 1)
    getattr(import_module(f".{file}", package), function)(module)
