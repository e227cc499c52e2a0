"""What can be wrong with an encoded row, whichever framework made it."""

from __future__ import annotations

from collections.abc import Sequence, Set
from itertools import takewhile

from dryfit.core.encoding import Content, Mark, Part
from dryfit.core.text import Text
from dryfit.readers.scan.result import Fault

BAD_ID = Fault("token-id-out-of-range", Text("an id is outside the embedding"), True)
BAD_LABEL = Fault("label-out-of-range", Text("a label is outside the vocabulary"), True)
NO_LABELS = Fault("all-labels-masked", Text("no token has a label"))
LABELS_CUT = Fault("all-labels-masked", Text("the limit cuts off every label"))
ANSWER_CUT = Fault("answer-truncated", Text("the limit cuts the answer short"))
DROPPED = Fault("rows-dropped", Text("it is left out for its length"))
LONG_PROMPT = Fault("prompt-too-long", Text("its prompt is over the limit"))
EOS_MISSING = Fault("eos-not-learned", Text("it does not end in EOS"))
EOS_MASKED = Fault("eos-not-learned", Text("its EOS has no label"))
EOS_OTHER = Fault("eos-not-learned", Text("it ends in a special token that is not EOS"))
BOS_TWICE = Fault("bos-duplicated", Text("it starts with two BOS tokens"))
IMAGE_CUT = Fault("media-token-mismatch", Text("the limit cuts the tokens of an image"), True)
SAME_SIDES = Fault("dataset-schema", Text("`chosen` and `rejected` are the same"))
SAME_WHEN_CUT = Fault("answer-truncated", Text("the limit leaves both sides the same"))
PADDING = Fault("padding-trained", Text("its padding has labels"))
SHIFTED = Fault("labels-misaligned", Text("each label is the next position's id"))
OTHER_LABELS = Fault("labels-misaligned", Text("its labels are not its ids"))
FILLED_LABELS = Fault("labels-misaligned", Text("a part of it has one token for every label"))
# Only a sign of a cut: an earlier turn has an EOS, so this is no fault of its own.
UNFINISHED = Fault("answer-truncated", Text("its last answer does not end in EOS"))
# Likewise: an answer need not end in a full stop.
ABRUPT = Fault("answer-truncated", Text("its answer stops in the middle of a sentence"))
OWN_LIMIT = Fault("answer-truncated", Text("a limit on answers cuts it short"))
OMITTED: dict[Content, Fault] = {
    "tool calls": Fault("content-dropped", Text("its tool calls are left out")),
    "tools": Fault("content-dropped", Text("its list of tools is left out")),
    "system": Fault("content-dropped", Text("its system message is left out")),
    "reasoning": Fault("content-dropped", Text("the reasoning of its last answer is left out")),
}

# Each of these has its own rule, because it depends on the job: generation needs no labels.
SYMPTOMS = (
    BAD_ID,
    BAD_LABEL,
    NO_LABELS,
    LABELS_CUT,
    ANSWER_CUT,
    OWN_LIMIT,
    ABRUPT,
    DROPPED,
    LONG_PROMPT,
    EOS_MISSING,
    EOS_MASKED,
    EOS_OTHER,
    BOS_TWICE,
    SAME_WHEN_CUT,
    IMAGE_CUT,
    PADDING,
    SHIFTED,
    OTHER_LABELS,
    FILLED_LABELS,
    *OMITTED.values(),
)

TAIL = 4  # a template may put a line break or two after its last special token
_HEADER = 12  # tokens that open a turn, which some templates leave at the end of every row


def ending(parts: Sequence[Part], stops: Set[int], special: Set[int]) -> tuple[Fault | None, int | None]:
    """Why the row does not teach the model to stop, if it does not, and the special token that it ends in."""
    (opening, mark), *rest = (part for part in parts if part[1] <= Mark.TRAINED and part[0])
    kept = [(opening[1:], mark), *rest]  # nothing predicts the first token, and BOS may be EOS
    trained = [index for index, (ids, mark) in enumerate(kept) if mark and ids]
    if not trained:
        return None, None
    if not all(stops.isdisjoint(kept[index][0]) for index in trained):
        is_whole = sum(bool(ids) for ids, _ in kept) == 1
        return EOS_MISSING if is_whole and _leaves_a_turn_open(kept[trained[0]][0], stops, special) else None, None
    first, last = trained[0], trained[-1]
    tail = [token for ids, _ in kept[first : last + 1] for token in ids[-TAIL:]][-TAIL:]
    after = [token for ids, _ in kept[last + 1 :] for token in ids[:TAIL]][:2]
    if not stops.isdisjoint(tail + after):
        return EOS_MASKED, None
    other = next((token for token in reversed(kept[last][0][-TAIL:]) if token in special), None)
    return EOS_MISSING if other is None else EOS_OTHER, other


def _leaves_a_turn_open(ids: Sequence[int], stops: Set[int], special: Set[int]) -> bool:
    """In a row that is trained whole, an EOS may end only the user's turn, with an answer after it that has none."""
    rest = list(takewhile(lambda token: token not in stops, reversed(ids)))[::-1]
    return len(rest) > _HEADER and not special.isdisjoint(rest[:2]) and special.isdisjoint(rest[-TAIL:])
