"""Decides whether a failure was caused by the rehearsal or would happen in the real job too."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dryfit.catalog.causes import CATALOGUE
from dryfit.catalog.manifests import any_of, listed
from dryfit.core.text import Text
from dryfit.readers.shell.generated_files import earlier_writer
from dryfit.runtime.rehearsal.launch_plan import OF_THE_SCHEDULER, LaunchPlan
from dryfit.runtime.rehearsal.run_result import Record, RunResult

KILLED = 137
NEEDS_NETWORK = Text("the job needs the network; download what it asks for first")
NEEDS_GPU = Text("the job needs a GPU at this point")
NO_FSDP = Text("this use of FSDP does not run on a CPU")
_CUT_LENGTH = Text("the job relies on a length that the rehearsal cut")

# A path, a flag or a name that another release dropped may hold any word.
_NAMES = re.compile(
    r"\S*/\S*|--\S+|Trainer\.\w+"
    r"|(import name|keyword argument|positional argument:|has no attribute) '(?!_cuda|_nccl)\w+'"
)
GPU_PACKAGES = (
    "flash_attn|triton|xformers|lmdeploy|liger_kernel|apex|transformer_engine|cupy"
    "|pynvml|auto_gptq|awq|mamba_ssm|causal_conv1d|torch_npu|paddle|" + any_of(listed("gpu_modules"))
)
_NEEDS_GPU = re.compile(
    rf"(?i)\b_?cuda|\bgpus?\b|nccl|nvidia|nvml|'CPU' backend|(on|for) (the )?cpu|gloo.*support|support.*gloo|flash.?att"
    rf"|\b({GPU_PACKAGES})|no (available )?accelerator|accelerator.*(available|found)|with gloo|dummy base class"
)
_PLACEHOLDER = re.compile(r"GpuOnly|needs a GPU|AttributeError: __\w+__|<unknown module name>")
_AROUND_KERNEL = re.compile(r"AssertionError|.*_OpNamespace")
_FSDP_ON_CPU = re.compile(
    r"(?i)\bmeta\b|\bgloo|non-CPU|(on|for) (the )?cpu|backend '?cpu|'CPU' backend|'(Stream|Event)' object|torch\.cpu"
)
_NEEDS_NETWORK = re.compile(
    r"(?i)offline|Network is unreachable|name resolution|Connect(ion)?Error|couldn't (connect|reach)"
    r"|LocalEntryNotFound|Max retries|IncompleteSnapshot"
)
_OUT_OF_MEMORY = re.compile(r"(?i)MemoryError|(can't|cannot|unable to) allocate|bad_alloc|SIGKILL")
_CONFINED = re.compile(r"cross-device link|Read-only file system|Value too large for defined data type|resource busy")
_HALF = re.compile(r"(?i)\bhalf\b|bfloat16|float16|\b(bf|fp)16\b")
_NEEDS_QUANTIZED = re.compile(r"(?i)quant|target.modules? (\[\]|set\(\))|specify .?target_modules")
_SHAPES = re.compile(r"(?i)shape|size|dimension|length|samples|bounds")
_OF_ROWS = re.compile(r"IndexError|AssertionError|ZeroDivisionError|ValueError: .* not in list")
_TRACKERS = re.compile(r"(?i)\b(wandb|swanlab|mlflow|comet_ml|clearml|neptune|trackio)\b")
_RANKS = re.compile(r"(?i)world.?size|divisible|mesh|num_processes|number of (processes|ranks)")
_WEIGHT_FILE = re.compile(
    r"size mismatch for|No such file.*\.(pth?|ckpt|safetensors|pdparams)\b"
    r"|does not appear to have a file named (pytorch_)?model\.(safetensors|bin)"
)
_NO_TERMINAL = re.compile(r"EOF when reading a line|Inappropriate ioctl|/dev/tty")
_PARSES_TEXT = re.compile(
    r"IndexError: (list|string) index|JSONDecodeError|ZeroDivisionError|AssertionError|.*'NoneType' object"
    r"|ValueError: (invalid literal|could not convert|not enough values|substring not found)"
)
_QUALITY = re.compile(r"(?i)(?<![a-z])(loss|acc|accuracy|perplexity|ppl|score|f1|auc)(?![a-z])")
# A metric that needs every class has no value on a few rows, or on what a random model predicts.
_UNDEFINED_METRIC = re.compile(r"(?i)\b(only one|a single) (class|label)\b|(score|metric) is (not |un|ill-)defined")
_CALLED_WRONGLY = re.compile(r"(Type|Attribute|Import|ModuleNotFound|Value|NotImplemented|Runtime|Assertion)Error")
_MISSING = re.compile(r"FileNotFoundError|No such file|does(n't| not) exist|not a local folder|Repo id must")


def false_failure_reason(result: RunResult) -> str | None:
    """Why the failure says nothing about the real job, or None if the real job would meet it too."""
    diagnosis = next(iter(result.run.report.errors), None)
    if violation := result.first("violation"):
        facts = violation["facts"]
        return _CUT_LENGTH if "dim" in facts and _was_cut_off(result, facts["value"], facts["limit"]) else None
    if diagnosis and CATALOGUE[diagnosis.cause].in_rehearsal == "job":
        return None
    if result.run.timed_out:
        return Text("the job did not finish in time; raise --timeout")
    if gave_up := result.first("gave-up"):
        if "lacks" in gave_up:
            return Text("nothing can stand in for {name} on a CPU", name=gave_up["lacks"])
        reason = gave_up["reason"]
        return Text("no miniature of the model could be built ({reason})", reason=reason)
    program = result.launch.command.program.text
    if (
        result.launch.command.kind == "script"
        and f"{program}': [Errno 2]" in result.run.log
        and not result.first("failed")
    ):
        return Text("{program} is not here", program=program)
    # With no exception, the job has said why it exits, or was killed.
    last_line = result.run.log.strip().splitlines()[-1:] if result.run.code != KILLED else ["SIGKILL"]
    for failure in result.of("failed") or [{"chain": last_line or [""], "code": "", "ours": False}]:
        if reason := next(_reasons(result, failure), None):
            error = failure["chain"][0].partition("\n")[0][:300]
            return Text("{reason} ({error})", reason=reason, error=error)
    if diagnosis is None or (diagnosis.cause == "unknown" and _silent(result)):
        return Text("the job failed without saying why")
    return diagnosis.message if CATALOGUE[diagnosis.cause].in_rehearsal == "machine" else None


def may_need_whole_batches(result: RunResult) -> bool:
    """Whether the job failed on shapes or indexes after the rehearsal cut its batches."""
    if not result.substituted("length") or result.first("data-failed") or result.first("fault"):
        return False
    if result.first("violation"):
        return false_failure_reason(result) is not None
    errors = (_NAMES.sub("", failure["chain"][0]) for failure in result.of("failed"))
    return any(_SHAPES.search(error) or _OF_ROWS.match(error) for error in errors)


def _silent(result: RunResult) -> bool:
    """Whether it ended with no message. That may be a refusal to run without a GPU, or a crash on this CPU only."""
    crashed = result.run.code > 128 or re.search(r"\bSIG(SEGV|ILL|BUS|ABRT|FPE)\b", result.run.log)
    return not result.first("failed") and bool(crashed or not result.run.log.strip())


def _reasons(result: RunResult, failure: Record) -> Iterator[Text]:
    whole = "\n".join(failure["chain"])
    text = _NAMES.sub("", whole)
    yield from _stand_in_reasons(result, text)
    # A part that failed to install is recorded under the name of the module that it changes.
    lacks_part = any("." in record["guard"] for record in result.of("stepped-aside"))
    if failure["ours"] or lacks_part or _lost_deepspeed(result):
        yield Text("dryfit's substitutions don't work for this job")
    if "No module named 'torch'" in text:
        yield Text(
            "{interpreter} has no PyTorch; name the job's environment with --python",
            interpreter=result.launch.interpreter,
        )
    yield from _machine_reasons(result, failure, text)
    yield from _miniature_reasons(result, failure, text)
    if _MISSING.search(whole) and (reason := missing_file_reason(result.launch)):
        yield reason


def _lost_deepspeed(result: RunResult) -> bool:
    """Whether DDP ran a model that the job had set up for DeepSpeed."""
    asked = any(record["engine"] == "deepspeed" for record in result.of("engine-asked"))
    return asked and any(record["engine"] == "ddp" for record in result.of("forward"))


def _stand_in_reasons(result: RunResult, text: str) -> Iterator[Text]:
    """The reasons that lie in a placeholder for GPU code, or in FSDP on a CPU."""
    placeholders = [record for record in result.of("gpu-only") if not record["stand_in"]]
    # The code around a kernel asserts on the dtypes and lengths that the kernel takes.
    is_around_kernel = result.first("forward") and any(not record["package"] for record in placeholders)
    if (placeholders and _PLACEHOLDER.search(text)) or (is_around_kernel and _AROUND_KERNEL.match(text)):
        yield NEEDS_GPU
    if any(asked["engine"] == "fsdp" for asked in result.of("engine-asked")) and _FSDP_ON_CPU.search(text):
        yield NO_FSDP


def _machine_reasons(result: RunResult, failure: Record, text: str) -> Iterator[Text]:
    """The reasons that lie in what this machine and the confinement lack."""
    asks_for_gpu = "torch.cuda." in failure["code"] and text.startswith(("AssertionError", "KeyError"))
    counted_none = result.substituted("gpus") and text.startswith(("AssertionError", "ZeroDivisionError"))
    # A name may be set only under `if torch.cuda.is_available()`.
    found_none = result.substituted("cuda") and text.startswith(("NameError", "UnboundLocalError"))
    is_unplaced = result.substituted("device_map") and "hf_device_map" in failure["chain"][0]
    if asks_for_gpu or counted_none or found_none or is_unplaced or failure.get("for_cpu") or _NEEDS_GPU.search(text):
        yield NEEDS_GPU
    missing = re.match(r"KeyError: '(\w+)'", text)
    if missing and OF_THE_SCHEDULER.fullmatch(missing[1]):
        yield Text("the job reads a variable that only the cluster sets")
    if _NO_TERMINAL.search(failure["chain"][0]):
        yield Text("the job needs a terminal or standard input")
    if _NEEDS_NETWORK.search(text):
        yield NEEDS_NETWORK
    if _OUT_OF_MEMORY.search(text):
        yield Text("this machine's memory ran out")
    if _CONFINED.search(text):
        yield Text("the confinement cannot redirect this write")


def lacking_here(error: str) -> str:
    """What this machine lacks, if that is why the job's code raised `error`."""
    text = _NAMES.sub("", error)
    is_offline = _NEEDS_NETWORK.search(text) or "Connection refused" in text
    return NEEDS_NETWORK if is_offline else NEEDS_GPU if _NEEDS_GPU.search(text) else ""


def _miniature_reasons(result: RunResult, failure: Record, text: str) -> Iterator[Text]:
    """The reasons that lie in what the rehearsal changed in the job."""
    whole = "\n".join(failure["chain"])
    numbers = set(re.findall(r"\d+", text)) if _SHAPES.search(text) and not result.first("data-failed") else set()
    if _WEIGHT_FILE.search(whole) or _names_a_width(result, numbers, text) or _is_narrow_bucket(result, whole):
        yield Text("the job relies on the real model's weights or widths")
    if (libraries := result.substituted("library")) and _CALLED_WRONGLY.match(text):
        yield Text("the job may rely on a part of {name} that its stand-in lacks", name=libraries[0]["real"])
    if result.substituted("quantization") and _NEEDS_QUANTIZED.search(text):
        yield Text("the job relies on quantized layers, which the rehearsal replaced")
    asserts_dtype = text.startswith("AssertionError") and "dtype" in failure["code"] and result.substituted("precision")
    if asserts_dtype or (_HALF.search(text) and "RuntimeError" in text):
        yield Text("the job mixes half precision with the rehearsal's float32")
    if _needs_what_was_cut(result, numbers, text):
        yield _CUT_LENGTH
    if result.substituted("report_to") and _TRACKERS.search(whole + failure["code"]) and "No module" not in whole:
        yield Text("the job relies on its tracker, which the rehearsal turned off")
    if result.world != result.ranks and _RANKS.search(text):
        yield Text("the job relies on its real number of ranks")
    if result.first("trained") and re.search(r"checkpoint-\d+", whole):
        yield Text("the job reads a checkpoint that two steps don't reach")
    if result.first("generated") and _PARSES_TEXT.match(text):
        yield Text("the job may rely on what the real model generates")
    asserts_quality = text.startswith("AssertionError") and _QUALITY.search(f"{failure['code']} {text}")
    undefined = text.startswith("ValueError") and _UNDEFINED_METRIC.search(text)
    if result.first("miniature") and result.first("forward") and (asserts_quality or undefined):
        yield Text("the job relies on the real model's results")


def missing_file_reason(launch: LaunchPlan) -> Text | None:
    if name := earlier_writer(launch.command):
        return Text("{name} was not run, and may write what is missing", name=name)
    if not launch.command.files_known:
        return Text("the job's files are elsewhere")
    return None


def _needs_what_was_cut(result: RunResult, numbers: set[str], text: str) -> bool:
    """Whether the error names a real length, or looks for a token or a row that the rehearsal left out."""
    if any(cut["real"] in numbers for cut in (*result.substituted("length"), *result.substituted("epoch"))):
        return True
    index = re.search(r"index (\d+) is out of bounds .* with size (\d+)", text)
    if index and _was_cut_off(result, int(index[1]), int(index[2])):
        return True
    return bool(result.substituted("epoch") and re.match(r"IndexError|ValueError: .*same length", text))


def _was_cut_off(result: RunResult, index: int, length: int) -> bool:
    """Whether the index was valid before a batch was cut to `length`, or one more, as a loss shifts by one token."""
    cuts = result.substituted("length")
    return any(0 <= index < int(cut["real"]) and int(cut["used"]) - length in (0, 1) for cut in cuts)


def _is_narrow_bucket(result: RunResult, error: str) -> bool:
    """Whether DeepSpeed refused 0.9 of a width squared, an "auto" bucket size, that is whole at the real width."""
    refused = re.search(r"(?s)prefetch_bucket_size.*int_from_float, input_value=(\d+)\.", error)
    widths = (pair for record in result.of("miniature") for pair in record["widths"].items())
    return any(
        refused and int(refused[1]) == int(0.9 * small * small) and (0.9 * int(real) * int(real)).is_integer()
        for real, small in widths
    )


def _names_a_width(result: RunResult, numbers: set[str], text: str) -> bool:
    """Whether the error names a real width, beside the one that replaced it or in the target shape of a view."""
    widths = [pair for record in result.of("miniature") for pair in record["widths"].items()]
    return any(real in numbers and (str(small) in numbers or "is invalid for" in text) for real, small in widths)
