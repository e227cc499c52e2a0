"""Guards for Paddle's dynamic graph, on the C operators that its layers and functions end in.

Paddle's CPU kernels accept some ids that its GPU kernels assert on, so a clean run on a CPU proves nothing.
"""

from __future__ import annotations

from typing import Any, Callable

import paddle

from . import hooks, steps, violations, watcher
from .violations import Guard


def install(_: Any) -> None:
    watcher.start(paddle)
    steps.count_subclasses(paddle.optimizer.Optimizer)
    _precede("embedding", Guard("embedding", _embedding))
    _precede("cross_entropy_with_softmax", Guard("labels", _cross_entropy))
    _precede("nll_loss", Guard("labels", _nll_loss))
    _precede("index_sample", Guard("gather", lambda source, index: _gather(source, index, 1, wraps=False)))
    for name in ("gather", "take_along_axis"):
        _precede(name, Guard("gather", _gather))
    _precede("multinomial", Guard("sampling", _sampling))


def _precede(name: str, guard: Guard) -> None:
    original: Callable[..., Any] = getattr(paddle._C_ops, name)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and paddle.in_dynamic_mode() and not _capturing():
            with paddle.no_grad():
                guard(*args)
        return original(*args, **kwargs)

    hooks.patch(paddle._C_ops, name, guarded)


def _capturing() -> bool:
    return bool(getattr(paddle.framework.core, "is_cuda_graph_capturing", bool)())


def _integers(tensor: Any) -> bool:
    return isinstance(tensor, paddle.Tensor) and tensor.dtype in (paddle.int32, paddle.int64) and 0 not in tensor.shape


def _outside(indices: Any, low: int, limit: int) -> bool:
    return int(indices.min()) < low or int(indices.max()) >= limit


def _embedding(ids: Any, weight: Any, *_: Any) -> None:
    if _integers(ids) and weight.ndim == 2 and weight.shape[0] and _outside(ids, 0, weight.shape[0]):
        raise violations.bad_id(ids, weight)


def _cross_entropy(
    scores: Any, labels: Any, soft: bool, _softmax: bool, _stable: bool, ignored: int, axis: int
) -> None:
    if not soft:
        _labels(labels, scores.shape[axis], ignored)


def _nll_loss(scores: Any, labels: Any, _weight: Any, ignored: int, *_: Any) -> None:
    _labels(labels, scores.shape[1], ignored)


def _labels(labels: Any, classes: int, ignored: int) -> None:
    if _integers(labels):
        bad = ((labels < 0) | (labels >= classes)) & (labels != ignored)
        if bad.any():
            raise violations.bad_label(labels, bad, classes, ignored)


def _gather(source: Any, index: Any, axis: Any = 0, wraps: bool = True) -> None:
    if _integers(index) and source.ndim:
        size = source.shape[int(axis)]
        low = -size if wraps else 0
        if _outside(index, low, size):
            raise violations.bad_index(index, low, size, int(axis) % source.ndim)


def _sampling(probabilities: Any, *_: Any) -> None:
    probabilities = probabilities.astype("float64" if probabilities.dtype == paddle.float64 else "float32")
    if not (((probabilities >= 0) & probabilities.isfinite()).all() & (probabilities.sum(-1) > 0).all()):
        raise violations.bad_probabilities(probabilities)
