"""PyTorch's operators on CUDA, by what they allocate and what they save for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dryfit.core.modelling.tape import Block, Dtype, GradNode, Ledger, Tape, Tensor


def promote(a: Tensor, b: Tensor) -> Dtype:
    return a.dtype if a.dtype == b.dtype else "float32"


class Ops(Tape):
    def __init__(self, ledger: Ledger, autocast: Dtype | None) -> None:
        super().__init__(ledger)
        self.autocast = autocast
        self.cast_weights: list[Tensor] = []  # autocast's cache
        self.outputs: list[Tensor] = []  # tensors that the trainer holds until it has its loss
        self.returned: list[Block | None] = []  # what the latest layer returned beside its hidden states
        self.held_by_graph: list[Tensor] = []  # alive for as long as the loss is

    def op(
        self,
        *inputs: Tensor,
        numel: int | None = None,
        dtype: Dtype | None = None,
        saves: Sequence[object] = (),
        saves_output: bool = False,
        scratch: float = 0,
        broadcasts: bool = False,
    ) -> Tensor:
        """A new tensor, by default like the first input. Its backward makes a new gradient for each input, with
        `scratch` bytes of temporaries."""
        out = self.empty(inputs[0].numel if numel is None else numel, dtype or inputs[0].dtype)
        targets = [tensor.node for tensor in inputs if tensor.node]
        if not (targets and self.recording):
            return out
        part = self.part

        def backward(grad: Tensor) -> list[tuple[GradNode, Tensor]]:
            _temporaries = self.ledger.allocate(scratch, part)
            return [
                (node, self.empty(grad.numel, grad.dtype, part))
                if broadcasts
                else (node, self.empty(node.numel, node.dtype, node.part))
                for node in targets
            ]

        return self.record(out, backward, (saves, out.block if saves_output else None))

    def passing(self, out: Tensor, *inputs: Tensor, saves: Sequence[object] = ()) -> Tensor:
        """Join `out` to its inputs by a backward pass that returns its gradient unchanged."""
        targets = [tensor.node for tensor in inputs if tensor.node]
        if not targets:
            return out
        return self.record(out, lambda grad: [(node, grad) for node in targets], saves, targets[0].part)

    def writing_into(self, out: Tensor, *grads: tuple[Tensor, Tensor]) -> Tensor:
        """Join `out` to each (input, buffer) by a backward that finds or leaves the input's gradient in the buffer."""
        flows = [(x.node, Tensor(buffer.numel, buffer.dtype, buffer.block)) for x, buffer in grads if x.node]
        return self.record(out, lambda _: flows) if flows else out

    def cast(self, x: Tensor, dtype: Dtype) -> Tensor:
        return x if x.dtype == dtype else self.passing(self.empty(x.numel, dtype), x)

    def copy(self, x: Tensor) -> Tensor:
        return self.passing(self.empty(x.numel, x.dtype), x)

    def lowered(self, x: Tensor) -> Tensor:
        """Cast `x` as autocast does for a matrix product."""
        return self.cast(x, self.autocast or x.dtype)

    def widened(self, x: Tensor) -> Tensor:
        """Cast `x` as autocast does for softmax, layer_norm and pow."""
        return self.cast(x, "float32") if self.autocast else x

    @contextmanager
    def autocasting(self) -> Iterator[None]:
        yield
        self.cast_weights.clear()

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.passing(self.empty(a.numel, promote(a, b)), a, b)

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        """`b` may be broadcast."""
        return self.op(a, b, dtype=promote(a, b), saves=(a.node and b, b.node and a), broadcasts=True)

    def matmul(self, a: Tensor, b: Tensor, numel: int) -> Tensor:
        return self.op(a, b, numel=numel, saves=(a.node and b, b.node and a))

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        return self.op(x, saves=(self.ledger.allocate(x.numel, self.part),)) if probability else x

    def split(self, x: Tensor, *sizes: int) -> list[Tensor]:
        """Views of `x`. Their gradients wait for each other, and are then concatenated."""
        views = [Tensor(size, x.dtype, x.block) for size in sizes]
        if not (x.node and self.recording):
            return views
        whole = x.node
        pieces: list[Tensor] = []

        def concatenate() -> None:
            whole.grad = self.empty(whole.numel, whole.dtype)
            pieces.clear()

        def wait(grad: Tensor) -> list[tuple[GradNode, Tensor]]:
            pieces.append(grad)
            return []

        self.on_backward(concatenate)
        return [self.record(view, wait) for view in views]

    def softcap(self, x: Tensor) -> Tensor:
        """`tanh(x / cap) * cap`."""
        return self.op(self.op(self.op(x), saves_output=True))

    def cross_entropy(self, scores: Tensor) -> Tensor:
        """`nll_loss(log_softmax(scores))`."""
        return self.op(self.op(scores, saves_output=True), numel=0)

    def activation(self, x: Tensor, name: str) -> Tensor:
        if name == "relu":
            return self.op(x, saves_output=True)
        if name == "quick_gelu":
            return self.mul(x, self.op(self.op(x), saves_output=True))
        if (
            name == "bloom_gelu"
        ):  # one function, with four temporaries at a time in its formula and five in its gradient's
            self.ledger.allocate(4 * x.bytes, self.part)
            return self.op(x, saves=(x,), scratch=4 * x.bytes)
        if name not in ("gelu_new", "gelu_fast"):
            return self.op(x, saves=(x,))
        # GPT-2's GELU is written in elementary operations, and each keeps its operands.
        half = self.op(x)
        return self.mul(half, self.copy(self.op(self.op(self.add(x, self.op(self.power(x)))), saves_output=True)))

    def power(self, x: Tensor) -> Tensor:
        x = self.widened(x)
        return self.op(x, saves=(x,), scratch=2 * x.bytes)

    def checkpoint(
        self,
        function: Callable[[Tensor], Tensor],
        x: Tensor,
        reentrant: bool,
        retained: list[Tensor] | None,
        ahead: int,
    ) -> Tensor:
        """`torch.utils.checkpoint`. The input and its gradient are left in `retained`, if that is given.

        A non-reentrant one recomputes only when a saved tensor is needed, with `ahead` bytes of gradients already made.
        """
        with self.no_grad():
            out = function(x)
        source = x.node

        def backward(grad: Tensor) -> list[tuple[GradNode, Tensor]]:
            flows: list[tuple[GradNode, Tensor]] = []

            def arrive(result: Tensor) -> list[tuple[GradNode, Tensor]]:
                flows.extend([(source, result)] if source else [])
                return []

            start, early = self.position(), self.ledger.allocate(0 if reentrant else ahead, self.part)
            with self.autocasting():
                again = function(self.record(Tensor(x.numel, x.dtype, x.block), arrive))
            del early
            # The other outputs are held too, each with a gradient of zeros.
            _others = [
                (each, self.ledger.allocate(each.size, self.part)) for each in self.returned if each and reentrant
            ]
            self.returned.clear()
            if again.node:
                again.node.grad = Tensor(grad.numel, grad.dtype, grad.block)
            if not reentrant:  # no nested call holds the output and its gradient
                again.block = grad.block = None
            self.unwind(start)
            if retained is not None:
                retained.extend([x, *(result for _, result in flows)])
            return flows

        return self.record(Tensor(out.numel, out.dtype, out.block), backward)
