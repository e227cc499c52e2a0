"""What only several ranks show: the engine that really ran, gathers at their real size, and wrong numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from dryfit.catalog import defects
from dryfit.catalog.causes import CATALOGUE
from dryfit.catalog.defect_findings import Exposure, bare_job, fixes_of
from dryfit.catalog.releases import Versions
from dryfit.core.causes import Cause
from dryfit.core.gathered_logits import GatheredLogits, logit_bytes
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Skipped
from dryfit.core.text import Text, join, size
from dryfit.readers import pins
from dryfit.runtime.observed.rows import datasets
from dryfit.runtime.rehearsal.launch_plan import CannotRehearse
from dryfit.runtime.rehearsal.run_result import RunResult

LARGEST_GPU = 80 << 30
TOLERANCE = 2e-3  # float32 sums in another order differ by far less, and older trainers log four decimals
_ENGINES = {"ddp": "DDP", "fsdp": "FSDP", "deepspeed": "DeepSpeed", None: "no engine"}


def verified_engine(result: RunResult) -> Iterator[Outcome]:
    """Confirm the world size and engine. Without GPUs, ranks may train apart and FSDP become DDP, with no error."""
    steps = result.of("trained")
    if not steps:
        return
    world, engine, asked = min(step["world"] for step in steps), steps[0]["engine"], _engine_asked(result)
    if world != result.ranks or len({step["rank"] for step in steps}) < result.ranks:
        raise CannotRehearse(
            Text(
                "{ranks} ranks should have trained together, and the job ran with a world size of {world}",
                ranks=result.ranks,
                world=world,
            )
        )
    if result.launch.plan.unsharded:
        yield Skipped(
            Text("sharding"), Text("this use of FSDP does not run on a CPU, so each rank held the whole model")
        )
    elif asked == "ddp" and result.first("wrapped") and not engine:
        return  # the script calls the model inside the wrapper, and the proofs judge that
    elif asked not in (None, engine) and (result.ranks > 1 or asked == "deepspeed"):
        wanted, used = _ENGINES[asked], _ENGINES[engine]
        raise CannotRehearse(
            Text(
                "the job asks for {wanted}, and on the CPU it ran with {used}; nothing failed there",
                wanted=wanted,
                used=used,
            )
        )
    if engine:
        name = _ENGINES[engine]
        yield Checked(Text("{name} ran with a world size of {world}", name=name, world=world))


def _engine_asked(result: RunResult) -> str | None:
    if asked := result.first("engine-asked"):
        return str(asked["engine"])
    return "ddp" if any(step["trainer"] for step in result.of("trained")) else None


def logits_gathers(result: RunResult, versions: Versions) -> Iterator[Finding]:
    """The finding for an all-gather of whole logits, at the real world size, batch size and longest batch."""
    call = result.first("gathered")
    if call is None:
        return
    arguments, world, vocabulary = result.first("arguments"), result.world or result.ranks, call["shape"][-1]
    length = max(call["shape"][-2], *(data.width for data in datasets(result.observation)), 0)
    gathered = GatheredLogits(
        world_size=world,
        batch_size=arguments["batch_size"] if arguments and call["training"] else call["shape"][0],
        length=length,
        vocab_size=vocabulary,
        element_bytes=logit_bytes(_engine_asked(result), bool(result.substituted("precision"))),
    )
    shapes = {record["rank"]: record["shape"] for record in result.of("gathered") if record["line"] == call["line"]}
    ragged, total = len(set(map(tuple, shapes.values()))) > 1, size(gathered.bytes)
    unequal = Text("The ranks also send different shapes, which aborts gloo and can hang NCCL.")
    yield Finding(
        cause="full-logits-gather",
        severity="error" if ragged or gathered.bytes > LARGEST_GPU else "warning",
        message=Text(
            "every rank gathers the whole logits of all {world} ranks: up to {total} at once", world=world, total=total
        ),
        explanation=join([gathered.arithmetic, unequal if ragged else ""]),
        facts={"bytes": gathered.bytes, "world_size": world, "length": length, "vocab": vocabulary, "shapes": shapes},
        evidence=tuple(
            Evidence(f"all_gather {tuple(shape)}", call["file"], call["line"], rank=rank, step=call["step"])
            for rank, shape in sorted(shapes.items())
        ),
        fixes=_fixes("full-logits-gather", result, versions, call["file"]),
    )


def _fixes(cause: Cause, result: RunResult, versions: Versions, file: str = "") -> tuple[Fix, ...]:
    """The fixes of the known defect that the rehearsal observed, or else the cause's usual remedies."""
    job = result.launch.job or bare_job()
    for defect in defects.all_defects():
        if defect.cause == cause and (
            defect.is_in_file(file) or (defect.any_failure and defect.package in job.packages)
        ):
            return fixes_of(Exposure(defect, job, versions.get, partial(pins.exact, pins.of_versions(versions))))
    return CATALOGUE[cause].fixes


def compare(result: RunResult, baseline: RunResult, versions: Versions) -> Iterator[Outcome]:
    """Compare the first step with and without sequence parallelism. The loss is not enough: DPO's is always ln 2."""
    job, logged, expected = result.launch.job, result.first("logged"), baseline.first("logged")
    if job is None or logged is None or expected is None:
        raise CannotRehearse(
            Text("the job ran, but its first step could not be compared with one without sequence parallelism")
        )
    names = [name for name in expected["numbers"] if "logps" in name or name in ("grad_norm", "loss", "nll_loss")]
    pairs = {name: (logged["numbers"][name], expected["numbers"][name]) for name in names if name in logged["numbers"]}
    wrong = {
        name: pair
        for name, pair in pairs.items()
        if not math.isnan(pair[1]) and not math.isclose(*pair, rel_tol=TOLERANCE)
    }
    listed = ", ".join(pairs)
    yield Checked(Text("{listed} with and without sequence parallelism", listed=listed))
    if wrong:
        name = max(wrong, key=lambda name: ("logps" in name, name == "grad_norm"))
        found, right = wrong[name]
        yield Finding(
            cause="sequence-parallel-mismatch",
            message=Text(
                "with sequence parallelism {name} is {found:.5g}; on the same tokens without it, {right:.5g}",
                name=name,
                found=found,
                right=right,
            ),
            explanation=Text("The job raises no error, and trains on wrong numbers."),
            facts={"metric": name, "value": f"{found}" if math.isnan(found) else found, "expected": right},
            evidence=(
                Evidence.of(job.parallel.sequence),
                *(Evidence(f"{name}: {pair[0]:.5g} ≠ {pair[1]:.5g}", step=1) for name, pair in wrong.items()),
            ),
            fixes=_fixes("sequence-parallel-mismatch", result, versions),
        )
