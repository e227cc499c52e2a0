"""What people do to an error when they paste it: they lose quotes, cut tracebacks, and add their other tries."""

import io

import pytest

import dryfit
from dryfit.logs.spelling import requoted
from tests.logs.test_programs import SLIP, crash, first, fixes

STEP = "{'loss': 1.5, 'epoch': 0.1}\n{'loss': 1.4, 'epoch': 0.2}\n"
PORT = "Error: listen tcp 127.0.0.1:11434: bind: address already in use"


def findings(text):
    return dryfit.explain(io.BytesIO(text.encode())).findings


@pytest.mark.parametrize(
    ("pasted", "printed"),
    [
        ("KeyError: 'model.norm.weight", "KeyError: 'model.norm.weight'"),
        ("KeyError: loss", "KeyError: 'loss'"),
        ("KeyError: \u2018text\u2019\uff0c怎么办", "KeyError: 'text'"),
        (
            "ImportError: cannot import name 'Own from 'a.b' (/x)",
            "ImportError: cannot import name 'Own' from 'a.b' (/x)",
        ),
        ("AttributeError: Own object has no attribute size.", "AttributeError: 'Own' object has no attribute 'size'."),
    ],
)
def test_quotes_are_restored(pasted, printed):
    assert requoted(pasted) == printed


@pytest.mark.parametrize("message", ["KeyError: 3", "KeyError: None", "KeyError: 'no such row'", "KeyError: ('a', 1)"])
def test_other_keys_stay(message):
    assert requoted(message) == message


def test_a_key_without_its_closing_quote_matches_its_signature():
    assert first("KeyError: 'model.layers.3.own.weight\n").cause == "checkpoint-shape-mismatch"


@pytest.mark.parametrize(
    "text",
    [
        "Unexpected keyword argument 'own_model'",
        "My client gives error 400 on start\n\nIt never loads.",
        "Models not working\n\nIt says `Error requesting the list of models`\n\nOthers work.\n\nThanks",
        "open /srv/models/own/vocab.bin:",
    ],
)
def test_a_reported_error_gets_a_finding(text):
    assert first(text + "\n").confidence == "possible"


@pytest.mark.parametrize(
    "text",
    [
        "Thanks for the project\n\nHow do I open /srv/data/ in it?",
        f"{STEP}word error rate after step 500: 0.12\n",
        f'{STEP}level=WARN msg="generation of embedding outputs not yet supported"\n{STEP}',
        "### Describe the bug\n\nIt is slow.\n\nWARNING: the tokenizer has no chat template\n",
    ],
)
def test_a_text_without_an_error_gets_none(text):
    assert not [finding for finding in findings(text) if finding.severity == "error"]


def test_an_error_from_another_try_is_not_the_cause():
    opening = f"Cannot run any model, error\n\n`{SLIP}`\n\n"
    assert first(f"{opening}I also tried `ollama serve`:\n\n`{PORT}`\n").cause == "unknown"
    assert first(f"Cannot start, error\n\nI also tried a restart.\n\n`{PORT}`\n").cause == "port-in-use"


def test_a_cut_traceback_blames_no_file_of_the_users():
    found = first(crash("", "/srv/train.py", "/srv/data.py"))
    assert "cut off" in found.message
    assert "last line" in found.fixes[0].summary
    assert not any("data.py" in fix.summary for fix in found.fixes)


def test_a_templates_checklist_names_no_program():
    assert "llama.cpp" not in fixes(f"{SLIP}\n\n- [X] For llama.cpp, I asked its own project\n")[0]


def test_a_compiled_program_is_not_blamed_for_pythons_errors():
    assert "verl" in fixes(f"Export fails\n\nAfter verl, I want an Ollama model for ollama run.\n{SLIP}\n")[0]
    assert "Ollama" in fixes("Export fails\n\nAfter verl, I want an Ollama model for ollama run.\nError: own\n")[0]


def test_transformers_under_another_projects_code_may_be_too_new():
    assert "often an older one" in fixes(crash(SLIP, "/srv/run.py", "/srv/own/model.py", "transformers/own.py"))[0]
    assert "update transformers;" in fixes(crash(SLIP, "/srv/run.py", "transformers/own.py"))[0]


def test_an_attribute_of_every_release_points_at_the_constructor():
    assert "constructor" in first("AttributeError: 'LLM' object has no attribute 'llm_engine'\n").message


def test_a_module_of_every_release_points_at_the_install():
    found = first(crash("ModuleNotFoundError: No module named 'axolotl.cli'", "/env/bin/axolotl"))
    assert (found.cause, found.fixes[0].summary.split()[0]) == ("package-missing", "reinstall")


@pytest.mark.parametrize(
    ("name", "pin"),
    [
        ("'MultiModalData' from 'vllm.sequence'", "vllm==0.4.3"),
        ("'PytorchGELUTanh' from 'transformers.activations'", "transformers==4.56.2"),
    ],
)
def test_a_name_that_one_minor_release_had_or_lacked(name, pin):
    assert pin in first(f"ImportError: cannot import name {name}\n").fixes[0].requirements


def test_a_programs_last_line_says_what_it_waits_for():
    waiting = "INFO - trl.extras.vllm_client - Server is not up yet. Retrying in 2.0 seconds...\n"
    assert [each.cause for each in findings(f"{waiting}{waiting}\nhow can I solve it?\n")] == ["job-stalled"]
    assert not findings(f"{waiting}INFO - trl.extras.vllm_client - Server is up!\n")


def test_a_running_jobs_text_is_not_cut_at_another_try():
    log = f"{STEP}Q: I get KeyError: 'a'\nA: I also tried that.\nslurmstepd: error: Detected 1 oom-kill event(s)\n"
    assert first(log).cause == "host-out-of-memory"


def test_a_name_is_no_typo_of_itself():
    assert "in place of" not in fixes("AttributeError: module 'torch._inductor' has no attribute 'config'\n")[0]
