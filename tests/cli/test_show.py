import pytest

from tests.support import cli, models

JOB = ["--", "trl", "sft", "--model_name_or_path", "model", "--dataset_name", "data", "--max_length", "8"]


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    models.write_model(folder / "model")
    pairs = [("Why?", " So."), ("Count \x1b[31m", " one two three four five"), ("Why?", None)]
    models.write_jsonl(folder / "data" / "train.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    return lambda *options: cli.dryfit("show", *options, *JOB, cwd=folder)


def test_trained_masked_and_cut_tokens_are_told_apart_without_colour(show):
    lines = [" ".join(line.split()) for line in show("--record", 2).out.splitlines()]
    assert lines[:7] == [
        "data/train.jsonl, record 2",
        "",
        "8 tokens, 1 trained, 5 more cut",
        r"masked 7 Count \x1b[31m",
        "trained 1 one",
        "cut answer 5 two three four five<|im_end|>",
        "",
    ]
    assert lines[-1].endswith("1 > limit 8")


def test_json_gives_the_ids_and_the_histogram(show):
    shown = show("--format", "json").json
    assert [(part["mark"], part["text"], len(part["ids"])) for part in shown["rows"][0]["parts"]] == [
        ("masked", "Why?", 2),
        ("trained", " So.<|im_end|>", 3),
    ]
    assert (shown["lengths"]["limit"], sum(rows for _, _, rows in shown["lengths"]["bins"])) == (8, 2)


def test_a_rejected_record_says_why_in_either_language(show):
    assert "无法使用：`completion` 是空值" in show("--record", 3, "--lang", "zh").out


@pytest.mark.parametrize(
    ("options", "said"), [(("--record", 4), "has 3 records"), (("--format", "html"), "training text")]
)
def test_wrong_usage(show, options, said):
    result = show(*options)
    assert result.code == 2 and said in result.err
