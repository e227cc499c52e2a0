"""Public reports, as they were pasted and as other terminals, loggers and editors would have changed them."""

import gzip
import io
import json
import re
import textwrap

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
    "under a template's headings": lambda log: (
        f"### Logs\n```\n{log}\n```\n### Expected behavior\nTraining completed, with loss 0.5.\n".encode()
    ),
    "Docker's JSON": lambda log: "".join(
        json.dumps({"log": f"{line}\n", "stream": "stderr"}) + "\n" for line in log.splitlines()
    ).encode(),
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
            "2025-03-01T08:15:00.1Z stderr F ",
            "Mar 01 08:15:00 gpu1 python[4821]: ",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_report_gives_its_cause(form):
    assert wrong(FORMS[form]) == {}


@pytest.mark.parametrize(("glue", "misses"), [(" ", 0), ("", 2)])
def test_reports_survive_losing_their_newlines(glue, misses):
    assert len(wrong(lambda log: log.replace("\n", glue).encode())) <= misses


@pytest.mark.parametrize("width", [72, 80, 120])
def test_nearly_all_survive_being_wrapped_between_words(width):
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    # One broken sentence alone does not show that a log was wrapped.
    assert len(wrong(lambda log: "\n".join(map(wrapper.fill, log.split("\n"))).encode())) <= 1
