"""What can be wrong with an encoded row, whichever framework made it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dryfit.job.encoding import Mark, Part
from dryfit.scan.result import Fault
from dryfit.text import Text

BAD_ID = Fault("token-id-out-of-range", Text("an id is outside the embedding", "id 超出词嵌入范围"), True)
BAD_LABEL = Fault("label-out-of-range", Text("a label is outside the vocabulary", "标签超出词表范围"), True)
NO_LABELS = Fault("all-labels-masked", Text("no token has a label", "没有任何 token 带标签"))
LABELS_CUT = Fault("all-labels-masked", Text("the limit cuts off every label", "长度上限截掉了全部标签"))
ANSWER_CUT = Fault("answer-truncated", Text("the limit cuts the answer short", "长度上限截断了回答"))
DROPPED = Fault("rows-dropped", Text("it is left out for its length", "因长度超限而被丢弃"))
EOS_MISSING = Fault("eos-not-learned", Text("it does not end in EOS", "结尾没有 EOS"))
EOS_MASKED = Fault("eos-not-learned", Text("its EOS has no label", "EOS 没有标签"))
EOS_OTHER = Fault("eos-not-learned", Text("it ends in a special token that is not EOS", "结尾的特殊 token 不是 EOS"))
BOS_TWICE = Fault("bos-duplicated", Text("it starts with two BOS tokens", "开头有两个 BOS"))
SAME_SIDES = Fault("dataset-schema", Text("`chosen` and `rejected` are the same", "`chosen` 与 `rejected` 完全相同"))
SAME_WHEN_CUT = Fault("answer-truncated", Text("the limit leaves both sides the same", "截断后两侧完全相同"))

# Those that only their own rule can weigh: an unlabelled row is no fault in a job that generates.
SYMPTOMS = (
    BAD_ID,
    BAD_LABEL,
    NO_LABELS,
    LABELS_CUT,
    ANSWER_CUT,
    DROPPED,
    EOS_MISSING,
    EOS_MASKED,
    EOS_OTHER,
    BOS_TWICE,
    SAME_WHEN_CUT,
)

IGNORED_LABEL = -100
TAIL = 4  # a template may put a line break or two after its last special token


def ending(parts: Sequence[Part], stops: Collection[int], special: Collection[int]) -> tuple[Fault | None, int | None]:
    """Why the row does not teach the model to stop, if it does not, and the special token that it ends in."""
    tokens = [(token, mark) for ids, mark in parts if mark <= Mark.TRAINED for token in ids][1:]
    trained = [index for index, (_, mark) in enumerate(tokens) if mark]
    if not trained or any(tokens[index][0] in stops for index in trained):
        return None, None
    last = trained[-1] + 1
    if any(token in stops for token, _ in tokens[max(last - TAIL, trained[0]) : last + 2]):
        return EOS_MASKED, None
    other = next((tokens[index][0] for index in reversed(trained[-TAIL:]) if tokens[index][0] in special), None)
    return EOS_MISSING if other is None else EOS_OTHER, other
