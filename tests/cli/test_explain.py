import gzip

import pytest

from tests.logs.samples import FINISH, OUT_OF_MEMORY, steps, traceback
from tests.support.cli import dryfit

CRASH = steps(1, 3) + traceback(OUT_OF_MEMORY)


def test_a_file_with_a_chinese_name(tmp_path):
    (tmp_path / "训练 日志.log").write_text(CRASH)
    result = dryfit("explain", "训练 日志.log", "--format", "json", cwd=tmp_path)
    assert (result.code, result.causes) == (1, ["gpu-out-of-memory"])
    evidence = result.finding("gpu-out-of-memory")["evidence"][0]
    assert (evidence["file"], evidence["line"]) == ("训练 日志.log", 7)


def test_standard_input_in_chinese():
    result = dryfit("explain", "-", "--lang", "zh", stdin=gzip.compress(CRASH.encode()))
    assert result.code == 1
    assert "无法再分配 2 GiB" in result.out


@pytest.mark.parametrize(("log", "code"), [(steps(1, 3) + FINISH, 0), ("", 2)])
def test_exit_codes(log, code):
    assert dryfit("explain", "-", stdin=log).code == code


def test_an_ignored_cause():
    assert dryfit("explain", "-", "--ignore", "gpu-out-of-memory", stdin=CRASH).code == 0


@pytest.mark.parametrize("output", ["text", "json", "markdown", "html"])
def test_secrets_in_a_log_are_masked(output):
    token = "hf_" + "a1B2" * 9
    assert token not in dryfit("explain", "-", "--format", output, stdin=traceback(f"ValueError: bad {token}")).out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["absent.log"], "does not exist"), (["."], "holds no log"), (["-", "--job", "-"], "only once")],
)
def test_refusals(tmp_path, arguments, reason):
    result = dryfit("explain", *arguments, cwd=tmp_path)
    assert result.code == 2
    assert reason in result.err
