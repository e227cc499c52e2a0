"""Accumulated micro batches give the gradient of the whole batch.

That holds if each token weighs what it would in one large batch, and the optimizer gets the sum of the gradients.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

import numpy as np

from dryfit.core.report import Evidence, Finding, Fix, Outcome, ProofResult, Severity
from dryfit.core.text import Text
from dryfit.readers import pins
from dryfit.runtime.rehearsal.proofs.measured import Measurements, at, fails, holds, not_applicable, numbers
from dryfit.runtime.rehearsal.run_result import Record

NAME = "accumulation"
_TOTAL = Text("weight of all tokens in a step of {count} micro batches")
_SHORT = Text("weight of all tokens in an epoch's last, short step")
_SPREAD = Text("weight of a step's heaviest token over its lightest")
_DISTANCE = Text("relative distance of the optimizer's gradient from the sum of {count} micro batches")
_BACKWARD = Text("the loss goes into backward here")
_DIVIDE_ONCE = Text("sum the loss over tokens, and divide once by the number of trained tokens in the whole step")
_SAME = 1e-3  # float32 sums in another order differ by 1e-6 at most
_NEAR = 0.12  # label smoothing, or a count that includes each row's first token, moves a weight by less


@dataclass(frozen=True)
class MicroGroup:
    """The micro batches that make one update, on each rank."""

    ranks: Sequence[Sequence[Record]]
    step: Record

    @property
    def micro(self) -> list[Record]:
        return [micro for rank in self.ranks for micro in rank]

    @property
    def count(self) -> int:
        return len(self.ranks[0])

    @property
    def total(self) -> float:
        """The engine averages over the ranks."""
        return fmean(sum(micro["weight"] for micro in rank) for rank in self.ranks)

    @property
    def spread(self) -> float:
        return max(max(m["heaviest"] for m in rank) / min(m["lightest"] for m in rank) for rank in self.ranks)  # type: ignore[no-any-return]

    @property
    def is_weighed(self) -> bool:
        """Whether the loss is one cross entropy, which pulls each target up."""
        return all(micro.get("lightest", 0) > 0 and not micro["several_losses"] for micro in self.micro)

    @property
    def is_even(self) -> bool:
        """Whether the tokens of each micro batch weigh the same."""
        return all(math.isclose(micro["heaviest"], micro["lightest"], rel_tol=0.02) for micro in self.micro)

    @property
    def is_one_batch(self) -> bool:
        """False for two objectives, or two passes over the same rows, that each have their own `backward`."""
        micro = self.ranks[0]
        has_own_batches = len({each.get("handed") for each in micro}) == len(micro)
        has_own_rows = len({tuple(each["rows"]) for each in micro}) > 1 and all(each["rows"] for each in micro)
        has_one_line = len({str(each["user"]) for each in micro}) == 1
        return self.step["accumulation"] is not None or has_own_batches or (has_own_rows and has_one_line)


def prove(seen: Measurements) -> Iterator[Outcome]:
    groups = list(_groups(seen))
    full = next((group for group in groups if group.count > 1 and group.is_one_batch), None)
    if full is None:
        yield not_applicable(NAME, Text("each step has one micro batch"))
        return
    distance, lost = _summed(seen)
    if lost:
        yield from lost
    elif full.is_weighed and not seen.generates and (judged := _weights(seen, full, groups)):
        yield from judged
    elif distance:
        yield distance
    else:
        yield not_applicable(NAME, Text("the loss weighs tokens in a way of its own"))


def _groups(seen: Measurements) -> Iterator[MicroGroup]:
    for step in seen.steps:
        ranks = [[list(part) for _, part in groupby(rank["micro"], lambda micro: micro["group"])] for rank in step]
        yield from (MicroGroup(group, step[0]) for group in zip(*ranks, strict=False))


def _summed(seen: Measurements) -> tuple[ProofResult | None, list[Outcome]]:
    """Compare directions, as clipping changes the length. A job may edit its gradients, so only a loss is a fault."""
    for step in seen.followed:
        shapes = {np.shape(rank.get("gradients", [])) for rank in step}
        if len(shapes) > 1 or len(step[0].get("gradients", ())) < 2:
            continue
        parts, applied = np.sum([rank["gradients"] for rank in step], 0), np.array(step[0]["applied"])
        distance, count = _distance(parts.sum(0), applied), len(parts)
        if distance < _SAME:
            return holds(NAME, _DISTANCE.format(count=count), distance, 0), []
        for kept in range(1, count):
            if math.isfinite(distance) and _distance(parts[-kept:].sum(0), applied) < _SAME:
                proof = fails(NAME, _DISTANCE.format(count=count), distance, 0)
                return None, [proof, _lost(seen, step[0], proof, kept, count)]
    return None, []


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    sizes = np.linalg.norm(first), np.linalg.norm(second)
    return float(np.linalg.norm(first / sizes[0] - second / sizes[1])) if all(sizes) else math.inf


def _lost(seen: Measurements, step: Record, proof: ProofResult, kept: int, count: int) -> Finding:
    fixes = [Fix(Text("call zero_grad() once for each optimizer step, after the step"))]
    evidence = at(step["micro"][0]["user"], _BACKWARD)
    if seen.engine == "deepspeed":
        release = seen.versions.get("deepspeed")
        evidence += (Evidence(f"deepspeed {release}"),)
        fixes = [Fix(Text("set the accumulation in DeepSpeed's config, and call step() after each backward()"))]
        if release and (0, 17, 6) <= release.release < (0, 18, 3):
            fixes = [_install(seen, "deepspeed>=0.18.3")]
    return Finding(
        cause="accumulation-wrong",
        message=Text(
            "a step accumulates {count} micro batches, and the optimizer gets only the last {kept}",
            count=count,
            kept=kept,
        ),
        explanation=Text("The gradients of the others are computed and thrown away."),
        facts=numbers(proof, micro_batches=count, kept=kept),
        evidence=evidence,
        fixes=tuple(fixes),
    )


def _install(seen: Measurements, requirement: str) -> Fix:
    return Fix.install(pins.exact(pins.of_versions(seen.versions), [requirement]))


def _weights(seen: Measurements, full: MicroGroup, groups: Sequence[MicroGroup]) -> list[Outcome]:
    """Empty if the loss gives tokens weights of its own, as a loss for each sequence does, and its scale is right."""
    count, total = full.count, full.total
    tolerance = _NEAR if full.is_even else 0.01
    is_sum = all(math.isclose(micro["heaviest"], 1) for micro in full.micro)
    if math.isclose(total, count, rel_tol=tolerance) and not is_sum:
        return _wrong_scale(seen, full, is_heavy=True)
    # A term of a larger loss has a weight of its own, and FSDP can be told to sum over the ranks.
    may_be_meant = any(micro["terms"] for micro in full.micro) or (seen.engine == "fsdp" and count == len(full.ranks))
    # A loss of the script's own may hold a factor of one half, as a sigmoid near 0 gives.
    may_be_meant = may_be_meant or (count == 2 and any(micro["own_loss"] for micro in full.micro))
    if math.isclose(total * count, 1, rel_tol=tolerance) and not may_be_meant:
        return _wrong_scale(seen, full, is_heavy=False)
    if not full.is_even:
        return []
    short = next((each for each in groups[groups.index(full) :] if _is_last(each, count)), None)
    weights = [micro["weight"] for micro in full.ranks[0]]
    is_mean_of_means = full.spread > 1.02 and math.isclose(min(weights), max(weights), rel_tol=0.01)
    uneven = _uneven(seen, full) if is_mean_of_means and _real_spread(full) > 1.02 else []
    is_light = short and not is_sum and math.isclose(short.total, total * short.count / count, rel_tol=0.01)
    if short and is_light and (short.micro[0]["by_user"] or not uneven):
        return _short(short, full) + uneven[1:]
    if uneven or (full.spread > 1.02 and not is_mean_of_means):
        return uneven
    if math.isclose(total, 1, rel_tol=_NEAR):
        both = Text("weight of all tokens in a step of {count} micro batches, and in an epoch's last, short step")
        is_same = short and math.isclose(short.total, total, rel_tol=_NEAR)
        return [holds(NAME, (both if is_same else _TOTAL).format(count=count), total, 1)]
    return [holds(NAME, _SPREAD, 1 if is_mean_of_means else full.spread, 1)]


def _is_last(group: MicroGroup, count: int) -> bool:
    """Whether it stands for a short group that the real job has too."""
    step = group.step
    if not (group.count < count and group.is_weighed and (step["batches"] or 0) % (step["accumulation"] or count)):
        return False
    return step["accumulation"] is not None or bool(group.ranks[0][-1].get("at_end"))


def _real_spread(group: MicroGroup) -> float:
    """The most trained tokens in a micro batch over the fewest, before the rehearsal cut the batches."""
    counts = [tokens for _, tokens in group.step["uncut"] if tokens]
    return max(counts) / min(counts) if counts else group.spread


def _places(seen: Measurements, group: MicroGroup) -> tuple[Evidence, ...]:
    micro = group.micro[0]
    loss = micro.get("loss") if micro.get("loss") != micro["user"] else None
    release = (Evidence(f"transformers {seen.versions.get('transformers')}"),) * seen.by_trainer
    return (*at(loss, Text("the loss is computed here")), *at(micro["user"], _BACKWARD), *release)


def _wrong_scale(seen: Measurements, full: MicroGroup, is_heavy: bool) -> list[Outcome]:
    proof, times = fails(NAME, _TOTAL.format(count=full.count), full.total, 1), full.step["accumulation"] or full.count
    if is_heavy:
        message = Text("{times} accumulated micro batches give {times} times the whole batch's gradient", times=times)
        why = Text("Each micro batch's loss is a mean, and nothing divides their sum.")
        own = Text("in compute_loss, sum over tokens and divide by num_items_in_batch, or pass it on to the model")
        plain = Text("divide each micro batch's loss by the number of accumulation steps")
    else:
        message = Text("{times} accumulated micro batches give 1/{times} of the whole batch's gradient", times=times)
        why = Text("The loss is divided by the number of accumulation steps twice.")
        own = plain = Text("do not divide the loss yourself where the trainer or engine does")
    return [
        proof,
        Finding(
            cause="accumulation-wrong",
            confidence="certain" if is_heavy else "likely",
            message=message,
            explanation=Text(
                "{why} In a step of {count} micro batches the tokens weighed {total:.3g} in all, where one large batch "
                "gives 1. Clipping and the logged loss and gradient norm are off by that factor.",
                why=why,
                count=full.count,
                total=full.total,
            ),
            facts=numbers(proof, micro_batches=times),
            evidence=_places(seen, full),
            fixes=(Fix(own if seen.by_trainer else plain),),
        ),
    ]


def _uneven(seen: Measurements, full: MicroGroup) -> list[Outcome]:
    """A mean for each micro batch is the fault of a Trainer before 4.46. Elsewhere it may be the definition."""
    proof, release = fails(NAME, _SPREAD, full.spread, 1), seen.versions.get("transformers")
    is_release = seen.by_trainer and release is not None and release.release < (4, 46)
    severity: Severity = "error" if is_release else "note"
    return [
        proof,
        Finding(
            cause="accumulation-wrong",
            severity=severity,
            message=Text("each micro batch weighs the same, however many tokens it trains"),
            explanation=Text(
                "A token weighed {spread:.3g} times as much as another of the same step. In one large batch all weigh "
                "the same, so the result depends on how the batch is split.",
                spread=full.spread,
            ),
            facts=numbers(proof, micro_batches=full.step["accumulation"] or full.count),
            evidence=_places(seen, full),
            fixes=(_install(seen, "transformers>=4.46.1,<4.47") if is_release else Fix(_DIVIDE_ONCE),),
        ),
    ]


def _short(short: MicroGroup, full: MicroGroup) -> list[Outcome]:
    """Only a note where a library divides, as all of its users get this and one step in an epoch has it."""
    proof, count = fails(NAME, _SHORT, short.total, full.total), full.step["accumulation"] or full.count
    rest = short.step["batches"] % count
    return [
        proof,
        Finding(
            cause="accumulation-wrong",
            severity="warning" if short.micro[0]["by_user"] else "note",
            message=Text(
                "an epoch's last step has {rest} of {count} micro batches, and its loss is still divided by {count}",
                rest=rest,
                count=count,
            ),
            explanation=Text("That step's gradient is too small by the same factor."),
            facts=numbers(proof, micro_batches=count, last=rest),
            evidence=at(short.micro[0]["user"], _BACKWARD),
            fixes=(Fix(Text("divide by the number of micro batches that the step really has")),),
        ),
    ]
