"""Whether the model's files are there and whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dryfit.artifacts.checkpoint import Tensor
from dryfit.context import Context
from dryfit.errors import Unreadable
from dryfit.report import Checked, Evidence, Finding, Fix, Outcome, unreadable
from dryfit.text import Text

MODEL = Text("the model's files", "模型文件")
WEIGHTS = Text("the weight files", "权重文件")


def check(context: Context) -> Iterator[Outcome]:
    source = context.job.model.source
    if not source.value and (source.known or context.job.task == "other"):
        return
    model = context.opened_model
    if isinstance(model, Unreadable):
        yield unreadable(MODEL, model, Evidence.of(source))
        return
    yield Checked(MODEL)
    if isinstance(model.weights, Unreadable):
        yield unreadable(WEIGHTS, model.weights, Evidence.of(source))
        return
    yield Checked(WEIGHTS)
    yield from empty_tensors(model.weights, Evidence.of(source))


def empty_tensors(tensors: Mapping[str, Tensor], source: Evidence) -> Iterator[Finding]:
    empty = [name for name, tensor in tensors.items() if 0 in tensor.shape and name.endswith(("weight", "bias"))]
    if not empty:
        return
    first = tensors[empty[0]]
    yield Finding(
        cause="checkpoint-empty-shards",
        message=Text(
            f"{len(empty)} of the checkpoint's {len(tensors)} tensors are empty",
            f"检查点的 {len(tensors)} 个张量中有 {len(empty)} 个是空的",
        ),
        explanation=Text(
            "Under ZeRO-3 or FSDP each rank holds placeholders, and they were saved without being gathered.",
            "在 ZeRO-3 或 FSDP 下各 rank 只持有占位张量，保存前没有把权重汇总起来。",
        ),
        facts={"count": len(empty), "tensors": empty[:5]},
        evidence=(source, Evidence(f"{empty[0]}: {list(first.shape)}", first.file)),
        fixes=(
            Fix(
                Text(
                    "rebuild the weights with the zero_to_fp32.py in the checkpoint's folder; in later runs save "
                    "through the trainer, with stage3_gather_16bit_weights_on_model_save",
                    "用检查点目录中的 zero_to_fp32.py 重建权重；以后请通过 trainer 保存，"
                    "并开启 stage3_gather_16bit_weights_on_model_save",
                )
            ),
        ),
    )
