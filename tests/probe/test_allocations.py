import sys

import pytest

from tests.support import envs
from tests.support.runs import run

# The driver's words, raised from a real allocation line: no CPU produces them.
DISGUISED = """\
import torch
logits, ranks = torch.ones(2, 3, dtype=torch.bfloat16), 96
try:
    gathered = torch.empty(
        ranks * logits.numel(), dtype=logits.dtype, device="no-such-device"
    )
except RuntimeError as error:
    error.args = ("CUDA driver error: invalid argument",)
    raise
"""


def test_a_failed_allocation_gives_its_size_and_line(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nweights = torch.empty(2**48)\n")
    done = run(tmp_path, "--python", envs.python("trl"), "train.py")
    assert done.causes == ["host-out-of-memory"]
    finding = done.finding("host-out-of-memory")
    assert finding["facts"]["value"] == 2**50
    assert 0 < finding["facts"]["limit"] < 2**50
    assert (finding["evidence"][0]["file"], finding["evidence"][0]["line"]) == ("train.py", 2)


def test_the_size_is_computed_where_the_error_does_not_state_it(tmp_path):
    (tmp_path / "train.py").write_text(DISGUISED)
    finding = run(tmp_path, "--python", envs.python("trl"), "train.py").finding("gpu-out-of-memory")
    assert (finding["facts"]["value"], finding["confidence"]) == (96 * 6 * 2, "likely")


@pytest.mark.parametrize(
    ("code", "cause", "requested"),
    [
        ("import numpy; numpy.empty(2**50, 'u1')", "host-out-of-memory", 2**50),
        ("bytearray(2**60)", "host-out-of-memory", None),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 1.50 GiB')", "gpu-out-of-memory", 3 << 29),
        ("raise RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED')", "gpu-out-of-memory", None),
    ],
)
def test_other_names(tmp_path, code, cause, requested):
    done = run(tmp_path, "--", sys.executable, "-c", code)
    assert done.causes == [cause]
    assert done.finding(cause)["facts"].get("value") == requested


def test_an_allocation_that_the_job_recovers_from_is_no_finding(tmp_path):
    code = "import traceback\ntry: bytearray(2**60)\nexcept MemoryError: traceback.print_exc()"
    assert run(tmp_path, "--", sys.executable, "-c", code).causes == []
