from pathlib import Path

import pytest

from tests.support.rehearsal import rehearse

SCRIPT = Path(__file__).parents[2] / "support" / "miniature_cases.py"
CASES = [
    "dense",
    "experts",
    "vision",
    "from_scratch",
    "cuts_keep_answers_and_padding",
    "cuts_keep_packed_documents",
    "cuts_tuples",
]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniatures")
    result = rehearse(folder, "--log", "job.log", "--", "python", SCRIPT, *CASES)
    return (folder / "job.log").read_text() + result.out


@pytest.mark.parametrize("case", CASES)
def test_in_a_real_rehearsal(log, case):
    assert f"ok {case}\n" in log, log
