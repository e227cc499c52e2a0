"""What the probe knows about single frameworks. Like the rest of it, this is Python 3.8 and standard library only."""

# Matches the source files whose loss kernels use each label as an index.
FUSED_LOSS_FILES = r"-packages/(trl|liger_kernel|unsloth\w*|cut_cross_entropy)/|/unsloth_compiled_cache/"

# A rehearsal ends a program that has imported one of these when it starts Ray.
STARTS_RAY = ("verl", "openrlhf")

# For a rehearsal: a module that the job imports, and the function here that is then called with it.
REHEARSAL_PARTS = (
    ("torch", "trl.count_devices"),
    ("torch.utils.cpp_extension", "rwkv.offer_kernel"),
    ("paddle", "paddlenlp.map_devices"),
    ("paddlenlp.transformers.tokenizer_utils_base", "paddlenlp.watch_tokenizers"),
    ("paddlenlp.transformers.model_utils", "paddlenlp.substitute_models"),
    ("paddlenlp.generation.utils", "paddlenlp.take_prompts"),
    ("pytorch_lightning", "lightning.map_deepspeed"),
    ("sys", "unsloth.stand_in"),
    ("lightning.pytorch.trainer.connectors.accelerator_connector", "lightning.map_connector"),
    ("pytorch_lightning.trainer.connectors.accelerator_connector", "lightning.map_connector"),
    ("lightning.pytorch.trainer.trainer", "lightning.count_steps"),
    ("pytorch_lightning.trainer.trainer", "lightning.count_steps"),
    ("lightning.pytorch.loops.training_epoch_loop", "lightning.validate_early"),
    ("pytorch_lightning.loops.training_epoch_loop", "lightning.validate_early"),
    ("pytorch_lightning.loops.epoch.training_epoch_loop", "lightning.validate_early"),
    ("lightning.fabric.connector", "lightning.map_connector"),
    ("lightning_fabric.connector", "lightning.map_connector"),
)
