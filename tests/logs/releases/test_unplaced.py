"""What the release history says about a name, where no frame says whose it is."""

import pytest

import dryfit
from tests.logs.releases.test_answers import frames
from tests.logs.samples import traceback

LACKS = "AttributeError: '{}' object has no attribute '{}'"
KEYWORD = "TypeError: {}() got an unexpected keyword argument '{}'"


def first(text):
    return dryfit.explain(text + "\n").errors[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cannot import name 'maybe_apply_chat_template'\ntrl 0.9.6", "upgrade trl: install trl==0.11"),
        (KEYWORD.format("__init__", "evaluation_strategy"), "write eval_strategy"),
        (KEYWORD.format("gather_for_metrics", "use_gather_object"), "upgrade accelerate"),
        (KEYWORD.format("compute_loss", "num_items_in_batch"), "add num_items_in_batch"),
        (KEYWORD.format("load_checkpoint_in_model", "offload_folder"), "upgrade accelerate"),
        (LACKS.format("OwnTrainer", "do_grad_scaling"), "downgrade transformers"),
        (LACKS.format("OwnGRPOTrainer", "epsilon_high"), "downgrade trl: install trl==0.15"),
        (LACKS.format("Seq2SeqTrainer", "is_fsdp_enabled") + "\ntransformers 4.31.0", "transformers==4.29"),
        ("trl fails: cannot import name 'top_k_top_p_filtering' from 'transformers'", "upgrade trl to 0.8.0"),
        ("ModuleNotFoundError: No module named 'torch._six'", "upgrade deepspeed"),
        ("ImportError: cannot import name 'prepare_model_for_int8_training' from 'peft'", "for_kbit_training"),
        ("ImportError: cannot import name 'ChatModel' from 'llmtuner'", "newest version of this script"),
    ],
)
def test_a_distinctive_name_gives_package_and_direction(text, words):
    finding = first(text)
    assert (finding.cause, words in finding.fixes[0].summary) == ("package-version-mismatch", True), finding.fixes


@pytest.mark.parametrize(
    "text",
    [
        "ImportError: cannot import name 'logger'",
        "ImportError: cannot import name 'load_own_corpus'",
        KEYWORD.format("__init__", "own_width"),
        KEYWORD.format("train", "model"),
        LACKS.format("OwnTrainer", "own_counter"),
        traceback(LACKS.format("OwnTrainer", "accelerator")),
    ],
)
def test_the_users_own_names_are_no_version_conflict(text):
    finding = first(text)
    assert (finding.cause, any(fix.requirements for fix in finding.fixes)) == ("unknown", False)


def test_a_subclass_that_skips_the_setup_is_likely_only_with_the_librarys_frame():
    error = LACKS.format("OwnTrainer", "is_deepspeed_enabled")
    traced = first(frames(error, "transformers/trainer.py 1645 train") + "transformers==4.30.2")
    assert (first(error).confidence, traced.confidence) == ("possible", "likely")
    assert "super().__init__" in traced.fixes[-1].summary


def test_a_program_that_has_dropped_the_name_already_is_not_upgraded():
    finding = first("trl fails: cannot import name 'top_k_top_p_filtering' from 'transformers'\ntrl 0.9.6")
    assert "upgrade trl" not in finding.fixes[0].summary


def test_a_plain_word_is_not_sent_to_its_namesake():
    finding = first(
        traceback("ImportError: cannot import name 'log' from 'torch.distributed.elastic.agent.server.api'")
    )
    assert not finding.fixes[0].summary.startswith("write")
