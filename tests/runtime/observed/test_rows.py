"""Batches of every form, written by the probe and read back as rows."""

import json
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from dryfit.core.encoding import Mark, kept_ids
from dryfit.probe.observe.rows import RowWriter
from dryfit.probe.observe.sequences import sequences
from dryfit.runtime.observed.rows import datasets, line_of, record_number

PAD, EOS, NO = 0, 2, -100
TOKENIZER = SimpleNamespace(pad_id=PAD, stop_ids=frozenset({EOS}))


@dataclass
class Batch:
    tokens: object
    targets: object


def read(folder):
    """Each row of the only dataset, as (record, side, ids, trained ids), and the dataset."""
    (data,) = datasets(folder)
    lines = [json.loads(line) for line in data.file.read_text().splitlines()]
    rows = data.spec.encoder.encode(lines, TOKENIZER).rows
    return [
        (record_number(data.file, row.record + 1), row.side, kept_ids(row.parts), trained(row)) for row in rows
    ], data


def trained(row):
    return [token for ids, mark in row.parts if mark == Mark.TRAINED for token in ids]


def written(folder, batch, numbers, **facts):
    writer = RowWriter(str(folder), 0)
    assert writer.add(batch, numbers)
    writer.note(**facts)
    writer.finish(len(numbers), whole=True)
    return read(folder)


def padded(rows, value, left=False):
    width = max(map(len, rows)) + 3
    return np.array(
        [[value] * (width - len(row)) * left + row + [value] * (width - len(row)) * (not left) for row in rows]
    )


def named(ids, labels, left=False):
    mask = padded([[1] * len(row) for row in ids], 0, left)
    return {"input_ids": padded(ids, PAD, left), "attention_mask": mask, "labels": padded(labels, NO, left)}


def with_loss_mask(ids, labels):
    whole = padded(ids, PAD)
    return whole[:, :-1], whole[:, 1:], (padded(labels, NO) != NO)[:, 1:].astype(int)


def flattened(ids, labels):
    positions = [list(range(len(row))) for row in ids]
    columns = {"input_ids": ids, "labels": labels, "position_ids": positions}
    return {key: np.concatenate(rows)[None] for key, rows in columns.items()}


FORMS = {
    "dict": named,
    "left padding": lambda ids, labels: named(ids, labels, left=True),
    "tuple": lambda ids, labels: (padded(ids, PAD), padded(labels, NO)),
    "tuple with attention": lambda ids, labels: tuple(named(ids, labels).values()),
    "object": lambda ids, labels: Batch(padded(ids, PAD), padded(labels, NO)),
    "shifted, ignoring -1": lambda ids, labels: (
        padded([row[:-1] for row in ids], PAD),
        padded([[max(label, -1) for label in row[1:]] for row in labels], -1),
    ),
    "shifted, with a loss mask": with_loss_mask,
    "padding-free": flattened,
    "padding that counts its positions": lambda ids, labels: flattened([*ids, [PAD] * 5], [*labels, [NO] * 5]),
    "lists": lambda ids, labels: [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_back_the_rows(tmp_path, form):
    for seed in range(20):
        generator = random.Random(seed)
        prompts, answers = ([generator.sample(range(5, 900), generator.randint(2, 9)) for _ in range(3)] for _ in "pa")
        answers = [[*answer, EOS] for answer in answers]
        ids = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        labels = [[NO] * len(prompt) + answer for prompt, answer in zip(prompts, answers, strict=True)]
        (folder := tmp_path / str(seed)).mkdir()
        rows, data = written(folder, FORMS[form](ids, labels), [9, 4, 7])
        assert rows == sorted(zip([9, 4, 7], [""] * 3, ids, answers, strict=True))
        assert (data.spec.role, data.shifted, data.pairs) == ("train", "shifted" in form, False)


ASKED, GOOD, BAD = [5, 6, 7], [8, 9, EOS], [10, EOS]
SIDES = {"chosen": GOOD, "rejected": BAD}
PAIRS = {
    "stacked": named([ASKED + GOOD, ASKED + BAD], [[NO] * 3 + GOOD, [NO] * 3 + BAD]),
    "padding-free": flattened([ASKED + GOOD, ASKED + BAD], [[NO] * 3 + GOOD, [NO] * 3 + BAD]),
    "by name": {
        f"{side}_{key}": value
        for side, answer in SIDES.items()
        for key, value in named([ASKED + answer], [[NO] * 3 + answer]).items()
    },
    **{
        f"as {names}, beside the prompt": named([ASKED], [ASKED])
        | {
            name.format(key): value
            for name, answer in zip(names, SIDES.values(), strict=True)
            for key, value in named([ASKED + answer], [[NO] * 3 + answer]).items()
        }
        for names in (("pos_{}", "neg_{}"), ("{}_j", "{}_k"))
    },
    "answers apart": {
        f"{side}_{key}": value
        for side, ids in {"prompt": ASKED, **SIDES}.items()
        for key, value in named([ids], [ids], left=side == "prompt").items()
        if key != "labels"
    },
}


@pytest.mark.parametrize("form", PAIRS)
def test_a_pair_is_one_record(tmp_path, form):
    rows, data = written(tmp_path, PAIRS[form], [1])
    assert rows == [(1, side, ASKED + answer, answer) for side, answer in SIDES.items()]
    assert data.pairs


def test_the_documents_of_a_query_are_no_pair(tmp_path):
    batch = {f"{name}_input_ids": np.array([ASKED]) for name in ("query", "positive", "negative")}
    assert not written(tmp_path, batch, [1])[1].pairs


def test_packs_that_were_joined_are_written_one_at_a_time(tmp_path):
    ids = [[5, 6, EOS], [7, 8, 9, EOS], [10, 11, EOS]]
    assert not RowWriter(str(tmp_path), 0).add(flattened(ids, ids), [1, 2])
    rows, data = written(tmp_path, flattened(ids, ids), [1])
    assert ([row[2] for row in rows], data.packed, data.records) == (ids, True, 1)


@pytest.mark.parametrize(
    ("facts", "count"), [({}, 0), ({"as_loaded": True}, 3), ({"scored": True, "ignored": [PAD]}, 0)]
)
def test_padding_is_trained_only_if_the_loss_was_seen_to_get_it(tmp_path, facts, count):
    batch = named([[5, 6, EOS]], [[5, 6, EOS]])
    _, data = written(tmp_path, {**batch, "labels": batch["input_ids"]}, [1], **facts)
    (row,) = data.spec.encoder.encode([json.loads(data.file.read_text())], TOKENIZER).rows
    assert (row.trained_padding, trained(row)) == (count, [5, 6, EOS])


def test_a_mask_that_hides_the_eos_because_it_is_the_pad_token(tmp_path):
    ids = np.array([[5, 6, EOS, EOS, EOS]])
    batch = {"input_ids": ids, "attention_mask": ids != EOS, "labels": np.array([[NO, 6, EOS, NO, NO]])}
    assert written(tmp_path, batch, [1], as_loaded=True)[0] == [(1, "", [5, 6, EOS], [6, EOS])]


def test_rows_whose_labels_were_not_seen_are_not_taken_for_trained(tmp_path):
    assert written(tmp_path, np.array([[5, 6, 7]]), [1])[1].spec.role == "prompts"


@pytest.mark.parametrize("batch", [np.ones((2, 3)), None, "text", {"pixel_values": np.ones((2, 3), int)}, [], [{}]])
def test_a_batch_without_tokens_is_no_dataset(tmp_path, batch, capsys):
    writer = RowWriter(str(tmp_path), 0)
    assert not writer.add(batch)
    writer.finish()
    assert (datasets(tmp_path), capsys.readouterr().err) == ([], "")


def test_the_shares_of_the_ranks_hold_each_record_once(tmp_path, monkeypatch):
    for rank, numbers in enumerate([[7, 1, 3], [2, 7, 5]]):  # a distributed sampler repeats one to even them out
        monkeypatch.setenv("RANK", str(rank))
        writer = RowWriter(str(tmp_path), 0)
        writer.add(np.array([[10 * number, 9] for number in numbers]), numbers)
        writer.finish(7, whole=not rank)
    with open(f"{writer.path}.part", "a") as killed:  # noqa: PTH123
        killed.write('{"record":6,"ids":[6')
    rows, data = read(tmp_path)
    assert [(row[0], row[2][0]) for row in rows] == [(1, 10), (2, 20), (3, 30), (5, 50), (7, 70)]
    assert (data.whole, line_of(data.file, 5), line_of(data.file, 4)) == (False, 4, None)


@pytest.mark.parametrize("sizes", [[4], [2, 1, 1, 1]], ids=["all in one batch", "two by chance"])
def test_answers_to_one_prompt_are_no_pairs(tmp_path, sizes):
    writer = RowWriter(str(tmp_path), 0)
    for size in sizes:
        ids = [[5, 6, 7, 10 + answer, EOS] for answer in range(size)]
        assert writer.add(named(ids, [[NO] * 3 + row[3:] for row in ids]))
    writer.finish()
    assert not read(tmp_path)[1].pairs


def test_a_large_batch_gives_the_sequences_of_its_rows_alone():
    chance = np.random.default_rng(0)
    for _ in range(60):
        ids, places = chance.choice([0, 1, 2, 3, -200, 1 << 33], (20, 12), p=[0.24] * 4 + [0.02] * 2), np.arange(12)
        starts, ends = np.sort(chance.integers(0, 13, (2, 20, 1)), axis=0)
        attention = (places < ends) ^ (chance.random(ids.shape) < 0.02)
        labels = np.where((places >= starts) & (places < ends), ids, -100)
        labels = np.where(chance.random(ids.shape) < 0.02, chance.choice([-100, 1], ids.shape), labels)
        batch = {"input_ids": ids, "labels": labels, "attention_mask": attention.astype(int)}
        alone = [sequences({key: value[[row]] for key, value in batch.items()})[0][0] for row in range(20)]
        rows, width = sequences(batch)
        assert ([[{**line, "ids": list(line["ids"])} for line in row] for row in rows], width) == (alone, 12)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_sides_of_pairs_may_alternate_or_fill_one_half_each(tmp_path, order):
    sides = [[5, 6, 7, EOS], [5, 6, 8, EOS], [5, 9, 10, EOS], [5, 9, 11, EOS]]
    rows, _ = written(tmp_path, {"input_ids": np.array([sides[place] for place in order])}, [1, 2])
    assert [row[:3] for row in rows] == list(zip([1, 1, 2, 2], ["chosen", "rejected"] * 2, sides, strict=True))


def test_a_part_that_gives_each_token_a_role_is_not_taken_for_labels(tmp_path):
    batch = np.array([[50, 60, 70, EOS, PAD]]), np.array([[1, 1, 2, 2, 0]])
    assert not written(tmp_path, batch, [1])[1].labelled
