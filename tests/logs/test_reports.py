"""Public reports, as they were pasted and as other terminals, loggers and editors would have changed them."""

import gzip
import io
import re

import pytest

import dryfit
from tests.logs.samples import REPORTS, prefixed, steps


def wrong(change):
    reports = ((entry, dryfit.explain(io.BytesIO(change(entry["log"])))) for entry in REPORTS)
    firsts = ((entry, report.errors[0].cause if report.errors else None) for entry, report in reports)
    return {entry["id"]: cause for entry, cause in firsts if cause not in entry["causes"]}


FORMS = {
    "as pasted": lambda log: log.encode(),
    "CRLF and a BOM": lambda log: log.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip without its end": lambda log: gzip.compress(log.encode())[:-8],
    "stray bytes": lambda log: b"\xff\x00\xc3 noise\n" + log.encode().replace(b"\n", b"\n\x00") + b"\n\xe4\xb8",
    "colours": lambda log: re.sub(r"(\w*Error|File|ERROR|WARNING)", "\x1b[1;31m\\1\x1b[0m", log).encode(),
    "no indentation": lambda log: re.sub(r"(?m)^ +", "", log).encode(),
    "no backticks": lambda log: log.replace("`", "").replace("<module>", "").encode(),
    "after healthy steps": lambda log: (steps(1, 50) + log).encode(),
    "in prose": lambda log: f"Hi, training fails for me.\n\n```\n{log}\n```\n\nAny idea? Thanks!\n".encode(),
    **{
        prefix: lambda log, prefix=prefix: prefixed(prefix, log).encode()
        for prefix in (
            "[rank3]: ",
            "[default1]:",
            " 7: ",
            "[1,2]<stderr>:",
            "10.0.0.7: ",
            "worker-1: ",
            "(WorkerDict pid=4821, ip=10.0.0.7) ",
            "2025-03-01T08:15:00.123456789Z ",
            "[2025-03-01 08:15:00] ",
            "trainer-1  | ",
            "> ",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_report_gives_its_cause(form):
    assert wrong(FORMS[form]) == {}


def test_nearly_all_survive_losing_their_newlines():
    assert len(wrong(lambda log: " ".join(log.split()).encode())) <= 5
