"""Cuts a batch to a few dozen tokens without hiding what its true shape would have caused."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

from ..observe.marks import places
from ..observe.sequences import IGNORED, ROLES, fields
from .notes import substituted

MEDIA = re.compile(r"pixel|image|video|audio|input_features|grid")
_NO_PLACES = re.compile(f"{MEDIA.pattern}|labels?$|cu_seq")
_FEW_ROWS = 4
_ENDING = 3  # tokens: an answer's last, its EOS and a line break. They show whether a loop masks the EOS.


def short_length(length: int, rows: int, number: int) -> int:
    """The length to cut to. Equal lengths stay equal, and unequal ones nearly always stay unequal.

    A flat cap would give all ranks the same shape, and so hide a collective that needs it. `number` counts batches.
    The length stays what it was modulo 8, as padding to a multiple and sequence parallelism need.
    """
    unit = 8 if rows <= _FEW_ROWS else 2
    return min(length, unit * 4 + length % (unit * (5, 7, 9)[number % 3]))


def named_tensors(batch: Any) -> dict[str, Any]:
    """The tensors of a batch. Where none is named `input_ids`, the first matrix of integers is taken for them."""
    import torch

    named = {key: value for key, value in fields(batch).items() if torch.is_tensor(value)}
    matrices = [key for key, value in named.items() if value.ndim == 2 and value.dtype == torch.int64]
    if matrices and "label" not in matrices[0] and not any("input_ids" in key or MEDIA.search(key) for key in named):
        named["input_ids"] = named.pop(matrices[0])
    return named


def shorten(batch: Any, number: int, media_ids: Collection[int]) -> Any:
    """`batch` with each group of tensors cut that is as long as some token ids in it."""
    tensors = named_tensors(batch)
    if not media_ids and any(MEDIA.search(key) for key in tensors):
        return batch  # there is no telling which tokens stand for the media
    cut = dict(tensors)
    moved: dict[int, Any] = {}
    ids = [value for key, value in tensors.items() if _holds_tokens(key, value)]
    for length, rows in {value.shape[-1]: value.numel() // max(1, value.shape[-1]) for value in ids}.items():
        group = {
            key: value for key, value in tensors.items() if value.shape[-1:] == (length,) and not MEDIA.search(key)
        }
        if short_length(length, rows, number) < length:
            is_alone = len({value.shape for value in ids}) == 1
            placed = _places(batch, rows, length) if is_alone else []
            columns = _columns(group, short_length(length, rows, number), media_ids, [each for _, each in placed])
            substituted("length", length, len(columns))
            _cut(cut, group, columns)
            moved.update((id(value), _moved(value, numbers, columns)) for value, numbers in placed)
    if isinstance(batch, MutableMapping) and "max_length_q" in cut:
        batch.update({key: value for key, value in cut.items() if key.startswith("max_length_")})
    return _replaced(batch, {**{id(value): cut[key] for key, value in tensors.items()}, **moved})


def _places(batch: Any, rows: int, length: int) -> list[tuple[Any, list[int]]]:
    """The fields that may give a place in each row, such as its prompt's end, each with its numbers."""
    named = (value for key, value in fields(batch).items() if not _NO_PLACES.search(key))
    return [(value, numbers) for value in named if (numbers := places(value, rows, length))]


def _moved(value: Any, numbers: list[int], columns: Any) -> Any:
    """Such a field, with the same places in the cut rows."""
    import torch

    new = torch.searchsorted(columns, torch.tensor(numbers))
    if torch.is_tensor(value):
        return new.to(value).view_as(value)
    return type(value)(new.tolist()) if type(value) in (list, tuple) else value


def _replaced(batch: Any, new: dict[int, Any]) -> Any:
    if id(batch) in new:
        return new[id(batch)]
    if isinstance(batch, MutableMapping):
        nested = (key for key, value in batch.items() if id(value) in new or isinstance(value, Mapping))
        batch.update({key: _replaced(batch[key], new) for key in nested})
    elif isinstance(batch, (list, tuple)):
        return getattr(batch, "_make", type(batch))([_replaced(part, new) for part in batch])
    elif not hasattr(batch, "shape") and not isinstance(batch, Mapping):
        for name, value in fields(batch).items():
            if id(value) in new:
                object.__setattr__(batch, name, new[id(value)])  # a dataclass may be frozen
    return batch


def shorten_row(row: Any, number: int, media_ids: Collection[int]) -> Any:
    """The same for one row of lists, before the collator."""
    import torch

    if isinstance(row, list):  # packed
        return [shorten_row(part, number, media_ids) for part in row]
    if not isinstance(row, Mapping):
        return row
    lists = {key: value for key, value in row.items() if isinstance(value, list) and value}
    tensors = {key: torch.tensor([value]) for key, value in lists.items() if isinstance(value[0], (int, float))}
    return {**row, **{key: value[0].tolist() for key, value in shorten(tensors, number, media_ids).items()}}


def _holds_tokens(key: str, value: Any) -> bool:
    return value.ndim == 2 and not value.is_floating_point() and ("input_ids" in key or key.endswith("labels"))


def _columns(group: dict[str, Any], count: int, media_ids: Collection[int], placed: list[list[int]]) -> Any:
    """The first and last columns of each run of prompt, answer, padding or packed document, and every media token."""
    import torch

    flat = {key: value for key, value in group.items() if value.ndim == 2}
    length = next(iter(flat.values())).shape[-1]
    states = [torch.zeros(1, length, dtype=torch.bool)]
    media = torch.zeros(length, dtype=torch.bool)
    for key, value in flat.items():
        if key.endswith("labels") or (value.dtype == torch.int64 and (value == IGNORED).any()):  # a tuple has no names
            states.append(value == IGNORED)
        elif "mask" in key or key.endswith("position_ids"):
            states.append(value == 0)
        elif "input_ids" in key:
            media |= torch.isin(value, torch.tensor(list(media_ids), dtype=value.dtype)).any(0)
        elif ((value >= 0) & (value < ROLES)).all():
            states += [value == role for role in range(1, ROLES)]
    states += [torch.arange(length) < torch.tensor(numbers)[:, None] for numbers in placed]
    if (rows := max(map(len, states))) > _FEW_ROWS:  # nearly every column would start a run of one of them
        states = [each for each in states if len(each) == rows]
        richest = sum((each[:, 1:] != each[:, :-1]).sum(1) for each in states).argmax()  # type: ignore[union-attr]
        states = [each[richest, None] for each in states]
    state = torch.cat(states)
    changes = torch.cat([torch.ones(1, dtype=torch.bool), (state[:, 1:] != state[:, :-1]).any(0)])
    left = _since(changes.roll(-1).flip(0)).flip(0)  # of the run, after each column
    depth = _since(changes)
    depth = torch.where(left < _ENDING, depth.minimum(left + 1), depth).masked_fill(media, -1)
    return depth.sort(stable=True).indices[: count + int(media.sum())].sort().values


def _since(starts: Any) -> Any:
    """For each column, how far back the last start lies."""
    import torch

    index = torch.arange(starts.shape[-1])
    return index - (index * starts).cummax(-1).values


def _cut(batch: Any, group: dict[str, Any], columns: Any) -> None:
    import torch

    for key, value in group.items():
        kept = value.index_select(-1, columns)
        if value.ndim > 2 and "mask" in key and value.shape[-2] == value.shape[-1]:
            kept = kept.index_select(-2, columns)
        # A gap in the positions would be read as the start of another packed document.
        batch[key] = _since(kept == 0).to(value.dtype) if key.endswith("position_ids") and value.ndim == 2 else kept
    for side in "qk":
        bounds = batch.get(f"cu_seq_lens_{side}")
        if torch.is_tensor(bounds) and "input_ids" in group:
            bounds = torch.searchsorted(columns, bounds.long()).unique_consecutive().to(bounds.dtype)
            batch[f"cu_seq_lens_{side}"], batch[f"max_length_{side}"] = bounds, int(bounds.diff().max())
