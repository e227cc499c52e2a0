"""Takes a batch of any form apart into sequences, each a small JSON object.

A sequence has `ids`, without what the attention mask hides. The other keys are there only if they apply:

    trained   the edges of the spans that have a label: start, end, start, end
    shifted   the labels were the next ids. They are stored unshifted, with the last one added to `ids`
    labels    all labels, where they are neither the ids nor the next ids
    hidden    how many positions that the attention mask hides have a label
    padding   how many positions the attention mask hides
    repeats   how many more times the last id follows
    side      "chosen" or "rejected"
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Dict, List, NamedTuple

Line = Dict[str, Any]
Matrix = List[List[int]]

IGNORED = -100
SIDES = ("chosen", "rejected")
ID_FIELDS = ["input_ids", "completion_input_ids"]  # a rehearsal may put first the one that it has seen trained

_SIDE_NAMES = (
    ("positive", "negative"),
    ("pos", "neg"),
    ("preferred", "dispreferred"),
    ("win", "lose"),
    ("winner", "loser"),
    ("good", "bad"),
    ("better", "worse"),
    ("j", "k"),
)
_OF_RETRIEVAL = re.compile(r"anchor|query|^q_")  # its positive and negative texts are documents, not answers
_IDS = re.compile(r"input_ids|(?<![a-z])(ids|tokens)$")
_LABELS = re.compile(r"label|target|tgt|^y$")
_LOSS_MASK = re.compile(r"(loss|completion|assistant|label|target|action|response)s?_(mask|weight)")
_ATTENTION = re.compile(r"^att(entio)?n_mask")
_NOT_TOKENS = re.compile(r"mask|position|type|weight|len|grid|size|inde?x|decoder|pixel|image|video|audio")
_RUNS = re.compile(b"\x01+")
_IS_LABEL = (0).__le__
ROLES = 4  # a part with only so small numbers says what each token is, such as prompt, answer or padding
_LONG_RUN = 8
_MANY_ROWS = 16


class Columns(NamedTuple):
    """Which fields of a batch hold what."""

    ids: str
    labels: str = ""
    attention: str = ""
    loss: str = ""
    mask: str = ""  # for attention or for the loss: only its values tell
    positions: str = ""


def fields(batch: Any) -> dict[str, Any]:
    """The parts of a dict, tuple or object, by name. A part of a tuple is named by its place.

    The parts of a dict inside a dict have both names, as in `chosen_input_ids`.
    """
    if hasattr(batch, "shape"):
        return {"batch": batch}
    if isinstance(batch, Mapping):
        named = {}
        for key, value in batch.items():
            if hasattr(value, "shape") or not isinstance(value, Mapping):
                named[str(key)] = value
            else:
                named.update({f"{key}_{name}": part for name, part in fields(value).items()})
        return named
    if hasattr(batch, "_asdict"):
        return dict(batch._asdict())
    if isinstance(batch, (list, tuple)):
        named = {f"batch[{place}]": part for place, part in enumerate(batch)}
        first = next((key for key, part in named.items() if isinstance(part, Mapping)), None)
        inner = fields(named.pop(first)) if first else {}
        others = fields(named)
        return {**inner, **{key: part for key, part in others.items() if hasattr(part, "shape")}} if inner else others
    names = getattr(batch, "__dict__", None) or getattr(batch, "__slots__", ())
    return {name: getattr(batch, name, None) for name in names}


def sequences(batch: Any) -> tuple[list[list[Line]], int]:
    """The sequences in each row of the batch, and the batch's width. Rejected answers follow all chosen ones."""
    named: Mapping[str, Any]
    if isinstance(batch, list) and batch and all(isinstance(row, Mapping) and "input_ids" in row for row in batch):
        named = {key: [_listed(row.get(key)) for row in batch] for key in batch[0]}  # not collated
    else:
        named = fields(batch)
    if len(getattr(named.get("input_ids"), "shape", ())) == 1:  # one row, not a batch
        named = {key: value[None] for key, value in named.items() if len(getattr(value, "shape", ())) == 1}
    matrices = {key: value for key, value in named.items() if _is_matrix(value)}
    pair = [{name: matrices[key] for name, key in side} for side in _sides(tuple(matrices))]
    if not pair:
        return _rows(matrices)
    (chosen, width), (rejected, other) = map(_rows, pair)
    if "prompt_input_ids" in matrices and "labels" not in pair[0]:  # the sides hold only the answers
        prompts = _rows({key[len("prompt_") :]: value for key, value in matrices.items() if key.startswith("prompt_")})
        chosen, rejected = ([_joined(*parts) for parts in zip(prompts[0], rows)] for rows in (chosen, rejected))
        width, other = width + prompts[1], other + prompts[1]
    for side, rows in zip(SIDES, (chosen, rejected)):
        for row in rows:
            for line in row:
                line["side"] = side
    return chosen + rejected, max(width, other)


def unread(named: Mapping[str, Any]) -> list[str]:
    """The fields that hold token ids, and that `sequences` leaves out."""
    keys = tuple(key for key, value in named.items() if _is_matrix(value))
    read = {key for side in _sides(keys) for _, key in side} or set((columns(named) or ())[:1])
    return [key for key in keys if _IDS.search(key) and not _NOT_TOKENS.search(key) and key not in read]


def columns(named: Mapping[str, Any]) -> Columns | None:
    """None if the batch holds no token ids."""
    matrices = {key: value for key, value in named.items() if _is_matrix(value)}
    return _columns(tuple((key, _kind(key, value), _width(value)) for key, value in matrices.items()))


@lru_cache(maxsize=4096)
def _columns(described: tuple[tuple[str, str, int], ...]) -> Columns | None:
    widths = {key: width for key, _, width in described}
    numbers = [key for key, kind, _ in described if kind == "numbers" and not _NOT_TOKENS.search(key)]
    candidates = [key for key in numbers if not _LABELS.search(key)]
    by_name = [key for key in ID_FIELDS if key in widths]
    named = [key for key in candidates if "input_ids" in key]
    named.sort(key=lambda key: key.replace("input_ids", "labels") not in widths)
    ids = next(iter(by_name or named or candidates), None)
    if ids is None:
        return None
    prefix = ids.partition("input_ids")[0] if "input_ids" in ids else ""
    suffix = re.escape(ids.partition("input_ids")[2]) + "$"
    own = "" if "input_ids" in ids else _IDS.sub("", ids)  # `text_ids` may come with `text_mask`, or with `mask`
    beside = {
        re.sub(suffix, "", key[len(own if key.startswith(own) and own else prefix) :]): (key, kind)
        for key, kind, width in described
        if width == widths[ids] and key != ids and key.startswith(prefix)
    }

    def first(wanted: Any) -> str:
        return next((key for name, (key, kind) in beside.items() if wanted(name, key, kind)), "")

    labels = first(lambda name, key, _: name == "labels") or first(
        lambda name, key, _: key in numbers and (_LABELS.search(name) or name.startswith("batch["))
    )
    return Columns(
        ids,
        labels,
        first(lambda name, *_: _ATTENTION.search(name)),
        first(lambda name, *_: _LOSS_MASK.search(name)),
        first(lambda name, _, kind: name in ("mask", "masks") or (name.startswith("batch[") and kind == "flags")),
        first(lambda name, *_: name == "position_ids"),
    )


def _is_matrix(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], list) and all(isinstance(each, int) for each in value[0][:1])
    shape = getattr(value, "shape", ())
    return len(shape) == 2 and 0 not in shape and hasattr(value, "tolist")


def _width(matrix: Any) -> int:
    return len(matrix[0]) if isinstance(matrix, list) else int(matrix.shape[1])


def _kind(key: str, matrix: Any) -> str:
    """Either "numbers" (ids or labels), "flags" (a mask) or "other". An unnamed part is told by its values."""
    dtype = str(getattr(matrix, "dtype", "int"))
    is_unnamed = key.startswith("batch[") and key != "batch[0]" and not isinstance(matrix, list)
    if is_unnamed and bool(((matrix == 0) | (matrix == 1)).all()):
        return "flags"
    if is_unnamed and "int" in dtype and bool(((matrix >= 0) & (matrix < ROLES)).all()):
        return "other"
    return "numbers" if "int" in dtype and "int8" not in dtype else "other"


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _flags(mask: Any) -> list[bytes]:
    """Each row of a mask, as zeros and ones."""
    try:
        flags = (mask != 0).numpy()
    except (AttributeError, TypeError):  # no tensor, or one on a GPU
        return [bytes(map(bool, row)) for row in _listed(mask)]
    return [row.tobytes() for row in flags]


@lru_cache(maxsize=64)
def _sides(keys: tuple[str, ...]) -> list[list[tuple[str, str]]]:
    """For each side of a pair, its keys without and with the side's name. Empty if the keys name no pair."""
    pair = [[(key.replace(side, "").strip("_") or "input_ids", key) for key in keys if side in key] for side in SIDES]
    if all(pair):
        return pair
    for names in () if any(map(_OF_RETRIEVAL.search, keys)) else _SIDE_NAMES:
        # These words have other uses, so each must stand alone, and name some ids.
        pair = [[(re.sub(f"^{name}_|_{name}(?=_|$)", "", key), key) for key in keys] for name in names]
        pair = [[(bare, key) for bare, key in side if bare != key] for side in pair]
        if all(any(_IDS.search(bare) and not _NOT_TOKENS.search(bare) for bare, _ in side) for side in pair):
            return pair
    return []


def _joined(prompt: list[Line], answer: list[Line]) -> list[Line]:
    first, second = (_ids(row[0]) if row else [] for row in (prompt, answer))
    return [{"ids": first + second, "trained": [len(first), len(first) + len(second)] if second else []}]


def _ids(line: Line) -> list[int]:
    ids = list(line["ids"])
    return ids + ids[-1:] * int(line.get("repeats", 0))


def _rows(matrices: Mapping[str, Any]) -> tuple[list[list[Line]], int]:
    found = columns(matrices)
    if found is None:
        return [], 0
    count = len(matrices[found.ids])
    usual = _usual_rows(matrices, found) if count >= _MANY_ROWS else {}
    if usual:
        rest = [place for place in range(count) if place not in usual]
        others = _each_row({key: matrices[key][rest] for key in found if key}, found)[0] if rest else []
        rows = {**usual, **dict(zip(rest, others))}
        return [rows[place] for place in range(count)], _width(matrices[found.ids])
    return _each_row(matrices, found)


def _usual_rows(matrices: Mapping[str, Any], found: Columns) -> dict[int, list[Line]]:
    """By their place, the rows that are a masked prompt, an answer and padding. Tensors tell this faster than lists."""
    parts = [matrices[key] for key in found if key]
    if not (found.labels and found.attention) or len(parts) > 3:
        return {}
    if not all(getattr(part, "is_cpu", hasattr(part, "tobytes")) and part.shape == parts[0].shape for part in parts):
        return {}
    import numpy

    ids, labels, attention = map(numpy.asarray, parts)
    attended, trained = attention != 0, labels != IGNORED
    ends, sizes = attended.sum(1, dtype=numpy.int32), trained.sum(1, dtype=numpy.int32)
    width, narrow = ids.shape[1], ids.astype(numpy.uint32)
    places = numpy.arange(width, dtype=numpy.int32)
    in_answer = attended & (places >= (ends - sizes)[:, None])
    agrees = (attended == (places < ends[:, None])) & (trained == in_answer) & ((labels == ids) | ~trained)
    is_usual = (agrees & (narrow == ids)).all(1) & (sizes > 0) & (ends > 1)
    flat, usual = array("I", narrow.tobytes()), {}
    for place, (end, size, fits) in enumerate(zip(ends.tolist(), sizes.tolist(), is_usual.tolist())):
        if fits and (own := flat[place * width : place * width + end])[-1] != own[-2]:
            line: Line = {"ids": own, "trained": [end - size, end]}
            if end < width:
                line["padding"] = width - end
            usual[place] = [line]
    return usual


def _each_row(matrices: Mapping[str, Any], found: Columns) -> tuple[list[list[Line]], int]:
    count = len(matrices[found.ids])
    absent: list[Any] = [None] * count
    readers = [_flags if name == "attention" else _listed for name in Columns._fields]
    lists = [
        read(matrices[key]) if key and len(matrices[key]) == count else absent for read, key in zip(readers, found)
    ]
    return [list(_row(*row)) for row in zip(*lists)], max(map(len, lists[0]))


def _row(ids: Any, labels: Any, attention: Any, loss: Any, mask: Any, positions: Any) -> Iterator[Line]:
    """The sequences in one row. The arguments are its values for each of the `Columns`, or None."""
    if mask is not None:
        # An attention mask hides one id only, the padding.
        hides_one = len({token for token, kept in zip(ids, mask) if not kept}) <= 1
        if hides_one and (any(mask) or not labels):
            attention = attention or bytes(map(bool, mask))
        else:
            loss = mask
    if loss is not None:
        labels = [label if kept else IGNORED for label, kept in zip(labels or ids, loss)]
    start, end = _attended(ids, labels, attention) if attention is not None else (0, len(ids))
    starts = [start]
    if positions is not None:
        starts += _restarts(positions, start, end)
    for first, last in zip(starts, [*starts[1:], end]):
        is_one_token = len(starts) > 1 and ids[first] == ids[last - 1] and len(set(ids[first:last])) == 1
        if is_one_token and (labels is None or max(labels[first:last]) < 0):
            continue  # padding, whose positions are all 0 or count from 0
        line = _sequence(ids[first:last], labels and labels[first:last])
        if last == end and end - start < len(ids):
            line["padding"] = len(ids) - (end - start)
            outside = labels[:start] + labels[end:] if labels else []
            if outside and max(outside) >= 0:
                # With left padding and shifted labels, the last pad is rightly given the first token to predict.
                hidden = sum(map(_IS_LABEL, outside)) - bool("shifted" in line and start and labels[start - 1] >= 0)
                line["hidden"] = hidden
        yield line


def _attended(ids: list[int], labels: list[int] | None, flags: bytes) -> tuple[int, int]:
    """Where the row starts and ends without its padding."""
    end = len(flags.rstrip(b"\0"))
    start = end - len(flags[:end].lstrip(b"\0"))
    # A mask made as `ids != pad` also hides an EOS that is the pad token. It is the only hidden one with a label.
    if labels and end < len(ids) and labels[end] == ids[end] and max(labels[end + 1 : end + 2], default=-1) < 0:
        end += 1
    return start, end


def _restarts(positions: list[int], start: int, end: int) -> list[int]:
    """Where the later sequences of a packed row start."""
    found = []
    for _ in range(positions[start + 1 : end].count(0)):
        start = positions.index(0, start + 1)
        found.append(start)
    return found


def _sequence(ids: list[int], labels: list[int] | None) -> Line:
    line: Line = {"ids": ids}
    if labels is not None:
        masked = labels.count(IGNORED)
        if labels[:masked].count(IGNORED) == masked and labels[masked:] == ids[masked:]:  # a prompt, then an answer
            line["trained"] = [masked, len(ids)] if masked < len(ids) else []
        else:
            _compare(line, ids, labels)
    ids = line["ids"]
    if len(ids) > _LONG_RUN and ids[-2] == ids[-1] and "labels" not in line:
        kept = bytes(map(ids[-1].__ne__, ids)).rfind(1) + 2
        line["ids"], line["repeats"] = ids[:kept], len(ids) - kept
    return line


def _compare(line: Line, ids: list[int], labels: list[int]) -> None:
    """Add to `line` which positions have a label, and how the labels differ from the ids."""
    flags = bytes(map(_IS_LABEL, labels))
    spans = [run.span() for run in _RUNS.finditer(flags)]
    line["trained"] = [edge for span in spans for edge in span]
    is_aligned = all(labels[start:end] == ids[start:end] for start, end in spans)
    if not is_aligned and _is_shifted(ids, labels, spans):
        end = spans[-1][1]
        line["ids"] = ids if ids[end : end + 1] == [labels[end - 1]] else [*ids[:end], labels[end - 1]]
        line["trained"] = [edge + 1 for edge in line["trained"]]
        line["shifted"] = True
    elif not is_aligned or flags.count(0) != labels.count(IGNORED):
        line["labels"] = labels


def _is_shifted(ids: list[int], labels: list[int], spans: list[tuple[int, int]]) -> bool:
    """Whether each label is the next id. The last may be a token that the ids leave out."""
    *others, (start, end) = spans
    compared = [*others, (start, end - 1)]
    return all(labels[first:last] == ids[first + 1 : last + 1] for first, last in compared) and (
        bool(others) or end - start > 1 or end == len(ids) or labels[start] == ids[end]
    )
