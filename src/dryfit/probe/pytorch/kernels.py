"""Puts checks in front of kernels inside PyTorch's dispatcher (2.9 and later)."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Mapping

import torch

from .. import hooks
from . import checks
from .dynamo import eagerly, never_compiled


def guard_operators() -> None:
    def loss(scores: Any, labels: Any, _weight: Any, _reduction: int, ignored: int) -> None:
        checks.loss(scores.shape, labels, ignored)

    precede(
        "aten",
        {
            "embedding": lambda weight, ids, *_: checks.embedding(weight, ids),
            "nll_loss_forward": loss,
            "nll_loss2d_forward": loss,
            "gather": lambda source, dim, index: checks.gather(source.shape, dim, index),
            "multinomial": lambda probabilities, *_: checks.sampling(probabilities),
        },
    )


def precede(namespace: str, before: Mapping[str, Callable[..., None]]) -> None:
    """Call each function with its operator's positional arguments, and then the operator's own kernel."""
    library = torch.library.Library(namespace, "IMPL")
    hooks.on_removal(library._destroy)  # this also keeps the library, and so its registrations, alive
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
            for name, function in before.items():
                original = torch.library.get_kernel(f"{namespace}::{name}", key)
                library.impl(name, _kernel(function, original), key, with_keyset=True)


def _kernel(before: Callable[..., None], original: Any) -> Callable[..., Any]:
    @never_compiled
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        eagerly(before, *args)
        return original.call_boxed(keyset, *args, **kwargs)

    return kernel
