"""Says where a job waits, from a log that has no error: by its last lines, or by a dump of its stack."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dryfit.catalog.log_hints import all_hints
from dryfit.core.report import Evidence, Finding, Fix
from dryfit.core.text import Text
from dryfit.logs.case import shorten
from dryfit.logs.reading import ParsedLog, Reading

# The first frames of a thread in `py-spy dump`, innermost first.
_DUMP = re.compile(
    r"(?m)^\W*Thread \w+ \((?:active|idle)[^\n]*MainThread[^\n]*\n((?:[ \t]*\S+ \([^\n]+\)\r?(?:\n|$))+)"
)
_FRAME = re.compile(r"(\S+) \(([^\n]+?)(?::(\d+))?\)")
_JOINING = re.compile(
    r"Initializing TorchBackend in DeepSpeed|init_distributed\] cdb=None|Initializing distributed: GLOBAL_RANK"
    r"|Added key: store_based_barrier_key|Waiting in store based barrier|_rendezvous_handler|_create_c10d_store"
    r"|init_process_group(?!\(\))"
)
_FIRST_COLLECTIVE = re.compile(
    r"_broadcast_model|_verify_param_shape_across|_sync_module_states|All distributed processes registered"
    r"|NCCL INFO .*Init COMPLETE"
)
_COLLECTIVE = re.compile(r"torch/distributed/")
_BUILDING = re.compile(r"Using \S+ as PyTorch extensions root|file_baton\.py")

_PLACES = (
    (
        _BUILDING,
        Text("the job waits for the lock of a compiled extension"),
        (Text("delete the `lock` files under ~/.cache/torch_extensions, which a killed build leaves behind"),),
    ),
    (
        _FIRST_COLLECTIVE,
        Text("the ranks have met, but their first collective does not end"),
        (
            Text("on one node, try NCCL_P2P_DISABLE=1; on several, set NCCL_SOCKET_IFNAME, or try NCCL_IB_DISABLE=1"),
            Text("unset CUDA_LAUNCH_BLOCKING, and turn off full_determinism, which sets it"),
        ),
    ),
    (
        _JOINING,
        Text("the ranks are still waiting to meet"),
        (
            Text("give all ranks one address and one free port that is not 0 (main_process_port, master_port)"),
            Text("check that as many nodes and processes start as the job expects, each node with its own rank"),
        ),
    ),
    (
        _COLLECTIVE,
        Text("this rank waits in a collective for the others"),
        (Text("dump the stack of every rank and look at the one that differs, or run the job under `dryfit run`"),),
    ),
)
_ONLY_IF = Text("the log may have been copied while the job was still working")


def waiting_place(reading: Reading) -> Iterator[Finding]:
    """At most one warning. It is only a suspicion, since a log cannot show that time has passed."""
    for parsed in reading.logs:
        seen, evidence = _dumped(parsed) or _last_line(parsed)
        for pattern, message, fixes in (*_programs_places(reading.text), *_PLACES):
            if pattern.search(seen) and (pattern is not _COLLECTIVE or "\n" in seen):
                yield Finding(
                    cause="job-stalled",
                    severity="warning",
                    confidence="possible",
                    message=message,
                    evidence=evidence,
                    fixes=tuple(map(Fix, fixes)),
                    doubts=(_ONLY_IF,),
                )
                return


def _programs_places(log: str) -> Iterator[tuple[re.Pattern[str], str, tuple[Text, ...]]]:
    """The `job-stalled` entries of the packages' `logs.toml`."""
    for entry in (entry for hints in all_hints() for entry in hints.advice):
        if "job-stalled" in entry.causes and entry.reads and re.search(entry.near, log):
            yield re.compile(entry.reads), entry.means, entry.fixes


def _dumped(parsed: ParsedLog) -> tuple[str, tuple[Evidence, ...]] | None:
    if "MainThread" not in parsed.text or not (dump := _DUMP.search(parsed.text)):
        return None
    function, file, line = _FRAME.findall(dump[1])[0]
    return f"{dump[1]}\n", (Evidence(Text("waits in {function}", function=function), file, int(line[:9] or 0) or None),)


def _last_line(parsed: ParsedLog) -> tuple[str, tuple[Evidence, ...]]:
    last = parsed.kept.excerpts[-1]
    lines = last.text.rstrip("`\r\n ").split("\n")
    if len(lines) > 2 and not lines[-2].strip(" `\r") and lines[-1].rstrip().endswith(("?", "\uff1f")):
        lines = "\n".join(lines[:-1]).rstrip("`\r\n ").split("\n")  # a question under a pasted log
    if parsed.progress.advanced:
        return "", ()
    return lines[-1][:2000], (Evidence(shorten(lines[-1].strip()), parsed.log.name, last.line + len(lines) - 1),)
