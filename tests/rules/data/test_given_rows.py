"""Rows that come as ids, as a script's own code makes them. Each mistake is one finding, without its symptoms."""

import json
import random
import shutil
from array import array
from dataclasses import dataclass
from functools import cache

import pytest

from dryfit.core.command import Command, Word
from dryfit.core.encoding import Encoded, Mark, Row, from_mask
from dryfit.core.job import DataSpec, Job, ModelSpec, Sequences
from dryfit.core.report import Report
from dryfit.core.setting import Setting
from dryfit.readers.context import Context, Target
from dryfit.readers.scan import Scan, scan
from dryfit.readers.scan.empty_answers import EmptyAnswers
from dryfit.readers.scan.fingerprints import Fingerprints
from dryfit.readers.scan.shard import Task, scan_shard
from dryfit.readers.scan.sharding import data_files, shards
from dryfit.readers.tokenizer.tokenizer import open_tokenizer
from dryfit.rules import data
from tests.support import models

END_OF_TEXT, BOS, EOS = 0, 1, 2  # EOS also pads
WORDS = ["river", "stone", "light", "seven", "green", "market", "winter", "paper", "cloud", "horse"]
ALPACA = "### Instruction:\n{}\n\n### Response:\n"
SHARED = Target()


@dataclass(frozen=True)
class Batches:
    """Each record is a row of a batch."""

    causal: bool = True
    margin: float = 0.0
    sources: tuple = ()

    def encode(self, records, tokenizer):
        encoded = Encoded(pretokenized=True, causal=self.causal)
        for index, record in enumerate(records):
            size = record.get("size", len(record["ids"]))  # what the attention mask shows
            labels, hidden = record["labels"][:size], record["labels"][size:]
            parts = from_mask(record["ids"][:size], [label != -100 for label in labels])
            padding, truncated = len(hidden) - hidden.count(-100), record.get("truncated", False)
            row = Row(index, parts, labels=labels, trained_padding=padding, truncated=truncated)
            encoded.rows.append(row._replace(side="chosen") if "rejected" in record else row)
            for other in self.encode([record["rejected"]], tokenizer).rows if "rejected" in record else ():
                encoded.rows.append(other._replace(record=index, side="rejected"))
        return encoded


@cache
def tokenizer():
    return open_tokenizer(models.tokenizer_folder())


def texts(count, low, high, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(low, high))) + "." for _ in range(count)]


def rows(form=None, start=(), end=(EOS,), limit=None, whole=False, sizes=(3, 40), answers=None):
    found = []
    for question, answer in zip(
        texts(40, 2, 5, 1) if answers else texts(40, 3, 3, 1), answers or texts(40, *sizes), strict=True
    ):
        chat = tokenizer().render([{"role": "user", "content": question}], add_generation_prompt=True)
        prompt, answer = tokenizer().encode([form.format(question) if form else chat, answer])
        ids = [*start, *prompt, *answer, *end]
        labels = ids if whole else [-100] * (len(start) + len(prompt)) + [*answer, *end]
        found.append({"ids": ids[:limit], "labels": labels[:limit]})
    return found


def relabelled(records, labels):
    return [{**record, "labels": labels(record["ids"], record["labels"])} for record in records]


def padded(records, label, masked=True, pad=EOS, left=False):
    def one(record):
        size = len(record["ids"])
        ids, labels = [pad] * (96 - size), [label] * (96 - size)
        if left:
            return {"ids": ids + record["ids"], "labels": labels + record["labels"]}
        return {"ids": record["ids"] + ids, "labels": record["labels"] + labels, "size": size if masked else 96}

    return list(map(one, records))


def answers_cut(limit, end=(), **options):
    """Each answer is cut to `limit` tokens, and then `end` follows."""

    def one(record):
        size = record["labels"].count(-100) + limit
        return {key: [*record[key][:size], *end] for key in record}

    return list(map(one, rows(end=() if end else (EOS,), **options)))


def prose(count=40):
    return [" ".join(texts(1 + seed % 6, 4, 9, seed)) for seed in range(count)]


def some_empty(**options):
    return rows(answers=[text * bool(number % 4) for number, text in enumerate(prose())], **options)


def without_pad(records):
    return relabelled(records, lambda ids, _: [-100 if token == EOS else token for token in ids])


def shifted(records):
    return [{"ids": record["ids"][:-1], "labels": record["labels"][1:]} for record in records]


def documents(limit=None, end=()):
    return [{"ids": (row := [*ids, *end][:limit]), "labels": row} for ids in tokenizer().encode(texts(40, 5, 60))]


def blocks(records, size=32):
    ids, labels = ([token for record in records for token in record[key]] for key in ("ids", "labels"))
    return [{"ids": ids[at : at + size], "labels": labels[at : at + size]} for at in range(0, len(ids), size)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("chat", "tiny-base", "stops-elsewhere"):
        models.write_model(root / name, {"eos_token_id": END_OF_TEXT} if name == "stops-elsewhere" else None)
    saved = root / "stops-elsewhere" / "tokenizer_config.json"
    saved.write_text(json.dumps({**json.loads(saved.read_text()), "eos_token": "<|endoftext|>"}))
    (root / "stops-elsewhere" / "special_tokens_map.json").unlink(missing_ok=True)
    return root


def spec_of(tmp_path, records, causal=True, role="train", sources=()):
    file = models.write_jsonl(tmp_path / f"{role}.jsonl", records)
    encoder = Batches(causal, sources=sources)
    return DataSpec(source=Setting("data", file.name), files=(file,), role=role, encoder=encoder)


@pytest.fixture
def check(folder, tmp_path):
    def run(records, model="chat", causal=True, held_out=(), sources=(), **job):
        command = Command(kind="script", program=Word("train.py", "train.py"), cwd=folder)
        specs, source = (
            (spec_of(tmp_path, records, causal, sources=sources),),
            ModelSpec(source=Setting("model", model)),
        )
        specs += (spec_of(tmp_path, held_out, role="eval"),) if held_out else ()
        job = Job(framework="test", command=command, model=source, data=specs, **{"task": "sft", **job})
        return Report.of(data.check(Context(job, SHARED))).findings

    return run


MISTAKES = {
    "no EOS": (lambda: rows(end=()), "eos-not-learned error"),
    "no EOS, in rows of one length": (lambda: rows(end=(), sizes=(7, 7)), "eos-not-learned error"),
    "no EOS, trained whole": (lambda: rows(end=(), whole=True), "eos-not-learned error"),
    "no EOS, padded with another token": (lambda: padded(rows(end=()), -100, False, 0), "eos-not-learned error"),
    "no EOS, and EOS pads every other row": (
        lambda: [padded([row], -100, False)[0] if n % 2 else row for n, row in enumerate(rows(end=()))],
        "eos-not-learned error",
    ),
    "empty answers, as turns of their own": (
        lambda: rows(answers=["<|im_start|>user\n"] * 40),
        "dataset-schema error",
    ),
    "a generation prompt after the answer": (
        lambda: rows(answers=[f"{text}<|im_end|>\n<|im_start|>assistant\n" for text in prose()]),
        "dataset-schema warning",
    ),
    "no EOS, in blocks": (lambda: blocks(rows(end=()), 100)[:-1], "eos-not-learned error"),
    "pad hides EOS": (lambda: without_pad(rows()), "eos-not-learned error"),
    "pad hides EOS, no mask": (lambda: without_pad(padded(rows(), EOS, False)), "eos-not-learned error"),
    "most are cut": (lambda: rows(limit=48), "answer-truncated error"),
    "all are cut": (lambda: rows(limit=48, sizes=(30, 40)), "answer-truncated error"),
    "a few are cut": (lambda: rows(limit=69), "answer-truncated warning"),
    "cut and padded": (lambda: padded(rows(limit=48), -100, False), "answer-truncated error"),
    "answers have their own limit": (lambda: answers_cut(16, answers=prose()), "answer-truncated error"),
    "a few answers reach their own limit": (lambda: answers_cut(40, answers=prose()), "answer-truncated warning"),
    "all answers are at their own limit": (
        lambda: answers_cut(16, answers=texts(40, 20, 40)),
        "answer-truncated error",
    ),
    "EOS follows a cut answer": (lambda: answers_cut(24, [EOS], answers=prose()), "answer-truncated warning"),
    "EOS follows a cut row": (
        lambda: [{key: [*row[key], EOS] for key in row} for row in rows(end=(), limit=56, answers=prose())],
        "answer-truncated warning",
    ),
    "no EOS, in answers of one length": (lambda: rows(end=(), answers=texts(40, 20, 20)), "eos-not-learned error"),
    "empty answers": (some_empty, "dataset-schema warning"),
    "empty answers, padded, no mask": (lambda: padded(some_empty(), -100, False, 0), "dataset-schema warning"),
    "empty answers, then a pad token": (lambda: some_empty(end=(EOS, EOS)), "dataset-schema warning"),
    "empty answers in blocks": (lambda: blocks(some_empty(whole=True), 100)[:-1], "dataset-schema warning"),
    "pad hides EOS in blocks": (lambda: without_pad(blocks(rows(whole=True), 100)), "eos-not-learned error"),
    "no EOS, and the first token has no label": (
        lambda: relabelled(rows(end=(), whole=True, sizes=(15, 40)), lambda ids, _: [-100, *ids[1:]]),
        "eos-not-learned error",
    ),
    "a generation prompt is left open": (
        lambda: rows(answers=[f"{text}<|im_end|>\n<|im_start|>assistant\n" for text in prose()], end=(), whole=True),
        "dataset-schema warning",
    ),
    "no answers": (lambda: rows("<|im_start|>user\n{}", whole=True), "dataset-schema warning"),
    "an inverted mask": (
        lambda: relabelled(rows(), lambda ids, own: [-100 if n >= 0 else t for t, n in zip(ids, own, strict=True)]),
        "all-labels-masked error",
    ),
    "the prompt fills the limit": (lambda: rows(limit=16), "all-labels-masked error"),
    "BOS twice": (lambda: rows(start=[BOS]), "bos-duplicated error"),
    "padding": (lambda: padded(rows(), EOS), "padding-trained warning"),
    "padding, no mask": (lambda: padded(rows(), EOS, False), "padding-trained warning"),
    "padding on the left": (lambda: padded(rows(), EOS, left=True), "padding-trained warning"),
    "nothing": (lambda: relabelled(rows(), lambda ids, _: [-100] * len(ids)), "all-labels-masked error"),
    "shifted": (lambda: shifted(rows()), "labels-misaligned error"),
    "shifted blocks": (lambda: shifted(blocks(documents(end=[EOS]))), "labels-misaligned error"),
    "other labels": (lambda: relabelled(rows(), lambda _, labels: labels[::-1]), "labels-misaligned error"),
    "prompt": (lambda: rows(whole=True), "prompt-trained note"),
    "headings": (lambda: rows(ALPACA), "template-mismatch warning"),
    "headings after BOS": (lambda: rows(ALPACA, start=[BOS]), "template-mismatch warning"),
    "headings after the first row": (lambda: rows()[:1] + rows(ALPACA), "template-mismatch warning"),
    "other markers": (lambda: rows("[INST] {} [/INST]"), "template-mismatch warning"),
    "no template": (lambda: rows("{}\n"), "template-mismatch warning"),
    "cut documents": (lambda: documents(32, [EOS]), "answer-truncated note"),
}
HEALTHY = {
    "masked prompts": rows,
    "a line break after EOS": lambda: rows(end=(EOS, 198)),
    "trained markers around a masked prompt": lambda: relabelled(
        rows(), lambda ids, labels: [t if t in (BOS, EOS) else label for t, label in zip(ids, labels, strict=True)]
    ),
    "EOS twice": lambda: rows(end=(EOS, EOS)),
    "answers without full stops": lambda: rows(answers=[text[:-1] for text in prose()]),
    "lists of one length": lambda: rows(answers=[text[:-1] for text in texts(40, 20, 20)]),
    "one length": lambda: rows(sizes=(7, 7)),
    "padded": lambda: padded(rows(), -100),
    "padded, no mask": lambda: padded(rows(), -100, False),
    "padded on the left": lambda: padded(rows(), -100, left=True),
    "a mask that hides EOS": lambda: [{**row, "size": len(row["ids"]) - 1} for row in rows()],
    "one row in another format": lambda: rows(ALPACA)[:1] + rows(),
    "documents": documents,
    "blocks": lambda: blocks(documents(end=[EOS])),
    "blocks of chats": lambda: blocks(rows(whole=True), 100),
    "blocks of masked chats": lambda: blocks(rows(), 100)[:-1],
}


def verdicts(findings):
    return [f"{finding.cause} {finding.severity}" for finding in findings]


@pytest.mark.parametrize("task", ["sft", "pretrain"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_finding(check, name, task):
    records, expected = MISTAKES[name]
    assert verdicts(check(records(), task=task)) == [expected]


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_rows_have_no_finding(check, name):
    assert not check(HEALTHY[name]())


@pytest.mark.parametrize(
    ("filler", "records", "also"),
    [
        (END_OF_TEXT, rows, []),
        (EOS, rows, []),
        (END_OF_TEXT, some_empty, ["dataset-schema warning"]),
        (END_OF_TEXT, lambda: rows(limit=48), ["answer-truncated error"]),
    ],
)
def test_labels_that_are_masked_with_a_token_hide_no_other_fault(check, filler, records, also):
    filled = relabelled(padded(records(), -100, False, filler), lambda _, own: [filler if n < 0 else n for n in own])
    assert sorted(verdicts(check(filled))) == [*also, "labels-misaligned error"]


def test_the_rows_that_are_cut_are_counted_and_the_limit_is_named(check):
    long = [number for number, row in enumerate(rows(), 1) if len(row["ids"]) > 60]
    (finding,) = check(rows(limit=60))
    assert finding.facts == {"count": len(long), "total": 40, "records": long[:5], "limit": 60}
    assert finding.confidence == "likely"


def test_a_row_that_is_known_to_be_cut_needs_no_others_of_its_length(check):
    (finding,) = check([*rows(), {**rows(limit=40, sizes=(30, 40))[0], "truncated": True}])
    assert (finding.cause, finding.facts["records"]) == ("answer-truncated", [41])


def test_an_empty_answer_is_found_before_the_eos_of_another_model(check):
    findings = check(some_empty(end=tokenizer().encode(["\n<|EOT|>"])[0]))
    assert {each.cause: each.facts["count"] for each in findings} == {"dataset-schema": 10, "eos-not-learned": 40}


@pytest.mark.parametrize(("limit", "repeats"), [(64, [80]), (36, [])])
def test_cut_rows_are_compared_if_they_hold_enough_of_their_answer(check, limit, repeats):
    findings = check(rows(limit=limit, sizes=(30, 40)) * 3)
    assert [each.facts["count"] for each in findings if each.cause == "duplicate-records"] == repeats


@pytest.mark.parametrize("copies", [0, 4])
def test_documents_without_eos_are_compared_unless_a_limit_may_have_cut_them(check, copies):
    short = [row for row in documents(48) if 16 <= len(row["ids"]) < 48]
    alike = [{"ids": (row := list(range(300, 348))), "labels": row}] * 80
    counts = [each.facts["count"] for each in check(short * (copies + 1) + alike) if each.cause == "duplicate-records"]
    assert counts == [copies * len(short)] * bool(copies)


def test_a_list_of_ids_after_a_buffer_has_the_same_hash(tmp_path):
    ids, found = list(range(20)), Fingerprints()
    both = [Row(index, [(own, Mark.TRAINED)]) for index, own in enumerate([memoryview(array("Q", ids)), ids])]
    found.add(tmp_path, 2, [1, 2], [{}, {}], both)
    assert found[tmp_path][0] == found[tmp_path][1] != 0


def test_the_sides_of_a_pair_are_answers_without_any_marker(check):
    sides = zip(documents(32, [EOS]), reversed(documents(30, [EOS])), strict=True)
    findings = check([{**one, "rejected": other} for one, other in sides], task="preference")
    assert "answer-truncated error" in verdicts(findings)


def test_labels_that_are_padded_on_the_other_side(check):
    def one(record):
        gap = 160 - len(record["ids"])
        return {"ids": record["ids"] + [EOS] * gap, "labels": [-100] * gap + record["labels"], "size": 160 - gap}

    finding = next(each for each in check(list(map(one, rows()))) if each.cause == "all-labels-masked")
    assert "on the same side" in finding.fixes[0].summary


def test_an_empty_answer_after_a_header_whose_white_space_the_tokenizer_changes(tmp_path):
    shutil.copy(models.tokenizer_folder("google-t5/t5-small") / "spiece.model", tmp_path / "tokenizer.model")
    template = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>\n{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))
    own = open_tokenizer(tmp_path)
    answers = EmptyAnswers(own, own.stop_ids)
    for answer in ("", "Yes."):
        turns = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": answer}]
        (ids,) = own.encode([own.render(turns)])
        assert answers.is_given_empty([(ids, Mark.TRAINED)]) == (not answer)


@pytest.mark.parametrize(("end", "found"), [((), ["eos-not-learned error"]), ((EOS,), []), ((END_OF_TEXT,), [])])
def test_packed_answers_that_are_trained_whole_need_a_token_between_them(check, end, found):
    findings = check(blocks(rows("Question: {}\nAnswer: ", end=end, whole=True), 100)[:-1])
    assert verdicts(each for each in findings if each.cause != "template-mismatch") == found


def test_pairs_whose_answers_are_cut_only_if_the_row_is_too_long(check):
    def cut(row):
        return {key: row[key][: row["labels"].count(-100) + 16] for key in row} if len(row["ids"]) > 60 else row

    sides = list(zip(rows(), rows(answers=texts(40, 3, 40, 7)), strict=True))
    (finding,) = check([{**cut(one), "rejected": cut(other)} for one, other in sides], task="preference")
    assert finding.cause == "answer-truncated"
    assert finding.facts["count"] == sum(any(len(row["ids"]) > 60 for row in pair) for pair in sides)
    assert "exactly 16 tokens" in finding.explanation


def test_blocks_of_documents_need_no_eos(check):
    assert not check(blocks(documents(), 100)[:-1])


def packed(documents):
    return blocks([{"ids": [*ids, EOS], "labels": [*ids, EOS]} for ids in tokenizer().encode(documents)], 128)[:-1]


def test_evaluation_documents_are_found_in_blocks_that_start_elsewhere(check):
    trained, others = texts(80, 20, 30), texts(20, 20, 30, 5)
    (finding,) = check(packed(trained), held_out=packed([*trained[:40:-3], *others]))
    assert (finding.cause, finding.severity) == ("train-eval-overlap", "warning")
    assert 4 <= finding.facts["count"] <= 13 < finding.facts["total"]


def test_other_documents_in_blocks_are_no_overlap(check):
    assert not check(packed(texts(80, 20, 30)), held_out=packed(texts(20, 20, 30, 5)))


def test_system_messages_in_blocks_are_no_overlap(check):
    def with_system(seed):
        return packed(
            [text for pair in zip(texts(2, 20, 20, 9) * 8, texts(16, 20, 30, seed), strict=True) for text in pair]
        )

    assert not check(with_system(1), held_out=with_system(2))


@pytest.mark.parametrize(
    ("name", "prompt", "found"),
    [
        ("context", "{question}", ["content-dropped warning"]),
        ("context", "{context}\n{question}", []),
        ("context", "{context:.40}\n{question}", []),
        ("comment", "{question}", []),
    ],
)
def test_a_field_of_the_prompt_that_no_row_has(check, name, prompt, found):
    records, sources = [], []
    for question, context, answer in zip(*(texts(20, 9, 20, seed) for seed in range(3)), strict=True):
        asked = [{"role": "user", "content": prompt.format(question=question, context=context)}]
        start, end = tokenizer().encode([tokenizer().render(asked, add_generation_prompt=True), answer])
        records.append({"ids": [*start, *end, EOS], "labels": [-100] * len(start) + [*end, EOS]})
        sources.append({"question": question, name: context, "answer": answer, "input": f"Now say: {question} Go on."})
    assert verdicts(check(records, sources=tuple(sources))) == found


@pytest.mark.parametrize(
    ("answer", "found"),
    [("{input}", ["content-dropped warning"]), ("{input} {output}", []), ("{input} {solution}", []), ("Yes.", [])],
)
def test_a_script_that_takes_the_prompt_for_the_answer(check, answer, found):
    records, sources = [], []
    for fields in zip(*(texts(20, 9, 20, seed) for seed in range(3)), strict=True):
        sources.append(dict(zip(("input", "output", "solution"), fields, strict=True)))
        asked = tokenizer().render([{"role": "user", "content": fields[0]}], add_generation_prompt=True)
        start, end = tokenizer().encode([asked, answer.format(**sources[-1])])
        records.append({"ids": [*start, *end, EOS], "labels": [-100] * len(start) + [*end, EOS]})
    assert verdicts(check(records, sources=tuple(sources))) == found


@pytest.mark.parametrize(
    ("written", "lost"),
    [
        ("{system}{question}<think>{why}</think>{answer}", []),
        ("{system}{question}{answer}", ["reasoning"]),
        ("{question}{why}{answer}", ["system"]),
        ("{question} Something else.", []),
    ],
)
def test_a_part_of_a_conversation_that_no_row_has(check, written, lost):
    records, sources = [], []
    for question, why, answer in zip(*(texts(20, 9, 20, seed) for seed in range(3)), strict=True):
        parts = {"system": "Be brief and very polite.", "question": question, "why": f"So {why} Yes.", "answer": answer}
        turns = {"system": parts["system"], "user": question, "assistant": f"<think>{parts['why']}</think>{answer}"}
        sources.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
        ids = [*tokenizer().encode([written.format(**parts)])[0], EOS]
        records.append({"ids": ids, "labels": ids})
    found = check(records, sources=tuple(sources))
    assert [part for each in found if each.cause == "content-dropped" for part in each.facts["parts"]] == lost


@pytest.mark.parametrize("shared", [0, 10])
def test_rows_are_compared_without_padding_that_no_mask_hides(check, shared):
    trained = padded(rows(whole=True), -100, masked=False, pad=END_OF_TEXT)
    found = check(trained[:30], held_out=[*trained[30:], *rows(whole=True)[:shared]])
    assert [each.facts["count"] for each in found if each.cause == "train-eval-overlap"] == [shared] * bool(shared)


def test_a_template_that_ends_answers_with_another_models_token(check, tmp_path):
    models.write_model(tmp_path / "other")
    saved = tmp_path / "other" / "tokenizer_config.json"
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|eot_id|>{% endfor %}"
    saved.write_text(json.dumps({**json.loads(saved.read_text()), "chat_template": template}))
    found = check(
        rows("<|user|>{}<|eot_id|><|assistant|>", end=tokenizer().encode(["<|eot_id|>"])[0]), str(saved.parent)
    )
    assert "<|eot_id|>, which is no token" in next(each.message for each in found if each.cause == "eos-not-learned")


def test_a_job_that_takes_shifted_targets_is_not_misaligned(check):
    assert not check(shifted(rows()), sequences=Sequences(shifted=True))


def test_the_labels_of_a_masked_model_are_not_its_ids(check):
    assert not check(relabelled(documents(), lambda ids, _: [-100] * (len(ids) - 2) + [7, 8]), causal=False)


@pytest.mark.parametrize(("model", "end"), [("tiny-base", EOS), ("stops-elsewhere", END_OF_TEXT)])
def test_a_format_of_ones_own_is_a_note_for_a_base_model(check, model, end):
    assert verdicts(check(rows(ALPACA, end=[end]), model)) == ["template-mismatch note"]


def test_shards_add_up_to_the_same_endings(tmp_path):
    spec = spec_of(tmp_path, random.Random(2).sample(rows(limit=60) + rows(end=()) + shifted(rows()), 120))
    whole, added = scan(spec, tokenizer()), Scan()
    for shard in shards(data_files(spec), step=2000):
        added.extend(scan_shard(Task(spec.encoder, tokenizer()), shard), added.records)
    assert len(whole.unended) > 5
    assert (added.unended, added.unpadded, added.samples) == (whole.unended, whole.unpadded, whole.samples)


@pytest.mark.parametrize(("stop", "found"), [(".", ["answer-truncated"]), ("", [])])
def test_a_cut_before_eos_that_leaves_most_answers_without_a_sentence(check, stop, found):
    answers = [text[:-1] + stop for text in texts(40, 40, 60)]
    answers[:5] = [text[:-1] + stop for text in texts(5, 3, 9, seed=2)]
    cut = rows(answers=answers, end=(), limit=64)
    records = [{"ids": [*each["ids"], EOS], "labels": [*each["labels"], EOS]} for each in cut]
    assert [each.cause for each in check(records)] == found


@pytest.mark.parametrize(("before_answer", "causes"), [("<repo_name>", ["bos-duplicated"]), ("", [])])
def test_a_bos_that_the_tokenizer_gave_the_answer_too(check, folder, before_answer, causes):
    saved = models.write_model(folder / "own-bos") / "tokenizer_config.json"
    saved.write_text(json.dumps({**json.loads(saved.read_text()), "bos_token": "<repo_name>"}))
    records = rows(start=[3], answers=[before_answer + text for text in prose()])
    assert [each.cause for each in check(records, "own-bos")] == causes
