"""Simulates the phases of a step, and finds the peak."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from dryfit.core.modelling.ops import Ops
from dryfit.core.modelling.tape import BYTES, Block, Ledger, Part, Phase, StepStage, Tensor
from dryfit.rules.memory import decoder, losses, tower, weights
from dryfit.rules.memory.attention import shared_bytes
from dryfit.rules.memory.engines import Placement, place
from dryfit.rules.memory.modules import Modules
from dryfit.rules.memory.plan import Batch, StepPlan, Unit

# A layer that is this far from both ends sees only layers like itself.
_EDGE = 2
_OUTER, _TOWER = -1, -2


@dataclass(frozen=True)
class Peak:
    phase: Phase
    parts: dict[Part, int]

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


def peak(plan: StepPlan) -> Peak:
    placement = place(plan)
    uniform = len(plan.layers) > 4 * _EDGE + 1 and all(unit == plan.layers[0] for unit in plan.layers)
    stages = _extrapolated(placement) if uniform else _Step(placement, len(plan.layers)).run()
    found = [Peak(phase, {part: n for part, n in parts.items() if n > 0}) for (phase, _), parts in stages.items()]
    return max(found, key=lambda candidate: candidate.bytes)


def _extrapolated(placement: Placement) -> dict[StepStage, dict[Part, int]]:
    """Each further layer adds the same bytes to a stage, so two shallow models give a deep one exactly."""
    depth = 2 * _EDGE
    shallow, deeper = _Step(placement, depth).run(), _Step(placement, depth + 1).run()
    more = len(placement.plan.layers) - depth
    stages = {}
    for (phase, where), before in shallow.items():
        after = deeper[phase, where + 1 if isinstance(where, int) and where >= _EDGE else where]
        stages[phase, where] = {part: n + more * (after.get(part, 0) - n) for part, n in before.items()}
    return stages


class _Step:
    """A step after the first, when the optimizer's state exists, through the first `depth` layers."""

    def __init__(self, placement: Placement, depth: int) -> None:
        self.placement = placement
        self.plan = placement.plan
        self.layers = self.plan.layers[:depth]
        self.ledger = Ledger()
        self.ops = Ops(self.ledger, self.plan.autocast)
        self.gradients: list[Block | None] = []
        self.unreduced: dict[int, list[Tensor]] = {}  # by unit: a layer's number, or _OUTER
        self.retained: list[Tensor] = []
        self.in_flight: dict[int | str, Block] = {}

    def run(self) -> dict[StepStage, dict[Part, int]]:
        plan, placement, allocate = self.plan, self.placement, self.ledger.allocate
        _models = allocate(placement.weights, "weights"), allocate(placement.reference, "reference")
        _teacher = allocate(place(plan.teacher).weights if plan.teacher else 0, "reference")
        allocate(self._loading_bytes(), "weights")
        self.ledger.mark("forward" if plan.training else "generation")
        _state = allocate(placement.optimizer, "optimizer"), allocate(placement.buffers, "communication")
        if plan.training:
            self._train(plan.training)
        with self.ops.no_grad():
            if plan.evaluation:
                self._loss(plan.evaluation, "evaluation")
            if plan.prompts:
                self._generate(plan.prompts)
        return self.ledger.peaks

    def _loading_bytes(self) -> int:
        """A weight reaches the GPU whole before it is quantised."""
        if self.plan.bits is None:
            return 0
        largest = max(module.size // module.copies for module in self.layers[-1].modules.values())
        return largest * BYTES[self.plan.dtype]

    def _train(self, batch: Batch) -> None:
        ledger, placement = self.ledger, self.placement
        self.gradients.append(ledger.allocate(placement.standing_gradients, "gradients"))
        _inputs = ledger.allocate(3 * 8 * batch.tokens, "activations")  # ids, mask and labels, in int64
        loss = self._loss(batch, "forward")
        if self.plan.reference_pass:
            with self.ops.no_grad():
                self._loss(batch, "loss")
        self.ops.outputs.clear()
        ledger.mark("backward", "loss")
        self.in_flight["buckets"] = ledger.allocate(placement.backward_buffers, "communication")
        self.ops.backward(loss)
        self._reduce(_OUTER)
        self.in_flight.clear()
        self.retained.clear()
        self.ops.held_by_graph.clear()
        ledger.mark("optimizer")
        ledger.allocate(placement.step, "optimizer")
        self.gradients.clear()

    def _loss(self, batch: Batch, phase: Phase) -> Tensor:
        nn = self._modules(_OUTER, batch)
        self.in_flight.pop(_OUTER, None)
        self.in_flight[_OUTER] = self.ledger.allocate(self.placement.gathered, "communication")
        with self.ops.autocasting():
            embedding = nn.weight("embedding")
            hidden = self._hidden(nn, embedding, phase)
            self.ledger.mark("loss" if phase == "forward" else phase, "head")
            tied = self.plan.architecture.tied and not self.plan.outer.copied & {"embedding", "head"}
            head = embedding if tied else nn.weight("head")
            if not self.plan.teacher:
                return losses.loss(nn, hidden, head)
            return losses.beside_teacher(nn, hidden, head, partial(self._teachers_logits, self.plan.teacher, batch))

    def _teachers_logits(self, plan: StepPlan, batch: Batch) -> Tensor:
        """Without gradients, one layer's temporaries are those of all. Each layer leaves its keys and values."""
        teacher = _Step(place(plan), 1)
        teacher.ledger, teacher.ops = self.ledger, Ops(self.ledger, plan.autocast)
        with teacher.ops.no_grad():
            nn = teacher._modules(_OUTER, batch)
            _cache = self.ledger.allocate(teacher._cache_bytes(batch, plan.layers, batch.length), "cache")
            hidden = teacher._hidden(nn, nn.weight("embedding"), None)
            teacher.ops.part = "logits"
            scores = losses.logits(nn, hidden, nn.weight("head"))
        self.ops.outputs.append(Tensor(0, scores.dtype, _cache))
        return scores

    def _generate(self, prompts: Batch) -> None:
        """The prompts in one pass, then the last new token, when the cache is at its largest."""
        vocab, ledger = self.plan.architecture.vocab, self.ledger
        nn = self._modules(_OUTER, prompts)
        with self.ops.autocasting():
            cache = ledger.allocate(self._cache_bytes(prompts, self.layers, prompts.length), "cache")
            self._hidden(nn, nn.weight("embedding"), "generation")
            ledger.mark("generation", "prompt")
            if self.plan.before("4.45"):  # since then only the last position gets logits
                self.ops.empty(prompts.tokens * vocab, "float32", "logits")
            del cache
            ledger.mark("generation", "answer")
            answered = Batch(prompts.rows, prompts.length + self.plan.new_tokens)
            window = answered.length if self.plan.before("4.56") else self.plan.architecture.window or 0
            # A layer's keys, then its values, grow by being copied.
            size = (
                self._cache_bytes(answered, self.layers, window)
                + self._cache_bytes(answered, self.layers[:1], window) / 2
            )
            _cache = ledger.allocate(size, "cache")
            self.ops.empty(3 * prompts.rows * vocab, "float32", "logits")

    def _cache_bytes(self, batch: Batch, layers: tuple[Unit, ...], window: int) -> int:
        plan, model = self.plan, self.plan.architecture
        tokens = batch.rows * sum(min(window, batch.length) if unit.sliding else batch.length for unit in layers)
        return 2 * tokens * model.kv_heads * model.head_dim * BYTES[plan.autocast or plan.dtype]

    def _modules(self, index: int, batch: Batch) -> Modules:
        unit = self.plan.outer if index == _OUTER else self.layers[index]
        return Modules(self.ops, self.plan, unit, batch, partial(self._keep, index), self.ops.recording)

    def _mark(self, phase: Phase | None, place: int | str) -> None:
        if phase:
            self.ledger.mark(phase, place)

    def _hidden(self, nn: Modules, embedding: Tensor, phase: Phase | None) -> Tensor:
        """Without a `phase`, the pass counts towards the stage that it interrupts."""
        ops, plan, batch = self.ops, self.plan, nn.batch
        self._mark(phase, "embedding")
        x = embedded = nn.embedding("embedding", batch.tokens, embedding)
        if plan.checkpointing and embedded.node is None:  # enable_input_require_grads
            ops.record(embedded, lambda _: (), embedded.block)
        if plan.architecture.family.scales_embedded:
            x = embedded = ops.op(embedded)
        if plan.tower and batch.image_tokens:
            _images = tower.features(nn, partial(self._keep, _TOWER), partial(self._reduce, _TOWER))
            x = ops.op(x, *_images, saves=(self.ledger.allocate(x.numel, "activations"),))  # masked_scatter
        if "project_in" in nn:
            x = nn.linear("project_in", x)
        if "positions" in nn:
            x = ops.add(x, nn.embedding("positions", batch.length))
        x = nn.dropout(nn.norm("embedding_norm", x), plan.architecture.embedding_dropout)
        shared = self.ledger.allocate(shared_bytes(plan, batch, embedded.dtype), "activations")
        ops.on_backward(partial(self._enter_embedding, shared if plan.checkpointing else None))
        for index in range(len(self.layers)):
            self._mark(phase, index)
            ops.on_backward(partial(self._reduce, index))
            if self.placement.keeps_layers:
                self.in_flight[index] = self._gather(self.layers[index], 1)
            x = self._layer(self._modules(index, batch), x, embedded)
            ops.on_backward(partial(self._enter_backward, index))
        self._mark(phase, "norm")
        x = nn.norm("final_norm", x)
        ops.returned.clear()
        return nn.linear("project_out", x) if "project_out" in nn else x

    def _layer(self, nn: Modules, x: Tensor, embedded: Tensor) -> Tensor:
        plan = self.plan
        _gathered = self._gather(nn.unit, self.placement.forward_layers)
        function = partial(plan.custom.layer if plan.custom else partial(decoder.layer, angles=embedded.dtype), nn)
        if not (plan.checkpointing and nn.training):
            return function(x)
        retained = self.retained if self.placement.retains_inputs else None
        ends_in_cast = "mlp_out_norm" in nn and plan.architecture.family.norm == "rms-float" and not nn.fuses("norm")
        if nn.fuses("offloaded-checkpoints"):
            self.in_flight["buffer"] = self.in_flight.get("buffer") or self.ledger.allocate(x.bytes, "activations")
            _until_copied, x = x, Tensor(x.numel, x.dtype, None, x.node)
        return self.ops.checkpoint(function, x, plan.reentrant, retained, ahead=4 * x.numel if ends_in_cast else 0)

    def _gather(self, unit: Unit, layers: int) -> Block:
        return self.ledger.allocate(layers and layers * weights.of_unit(self.plan, unit).bytes, "communication")

    def _enter_backward(self, index: int) -> None:
        self.ledger.mark("backward", index)
        self.in_flight["weights"] = self._gather(self.layers[index], min(self.placement.backward_layers, index + 1))

    def _enter_embedding(self, _shared: Block | None) -> None:
        """Checkpoints have held the masks and rotary tables until now."""
        self.ledger.mark("backward", "embedding")

    def _keep(self, index: int, grad: Tensor) -> None:
        if self.placement.defers:
            self.unreduced.setdefault(index, []).append(grad)
        elif self.placement.kept == 1:
            self.gradients.append(grad.block)
        else:
            self.gradients.append(self.ledger.allocate(grad.bytes * self.placement.kept, "gradients"))

    def _reduce(self, index: int) -> None:
        """A unit is done. Each rank keeps its share of the gradients."""
        size = sum(grad.bytes for grad in self.unreduced.get(index, ()))
        _flat = self.ledger.allocate(size if self.placement.flattens else 0, "communication")
        self.unreduced.pop(index, None)
        self.in_flight.pop("weights", None)
        self.in_flight.pop(index, None)
        self.gradients.append(self.ledger.allocate(size * self.placement.kept, "gradients"))
