"""Takes a few batches from two workers of a loader. The rehearsal gives the job itself only one."""

from __future__ import annotations

import copy
import sys
from itertools import islice
from typing import Any

from ... import frames
from ..plan import current
from .epochs import described_batch
from .results import measured, place

_loaders: list[tuple[Any, int, Any]] = []


def is_shared(dataset: Any) -> bool:
    """Whether all ranks must start a pass over it together, as PyTorch then gives them one seed."""
    return "IterDataPipe" in (kind.__name__ for kind in type(dataset).__mro__)


def remember(loader: Any) -> None:
    """Keep a loader with several workers if its dataset is the user's own: a library's splits itself."""
    module = type(loader.dataset).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    is_users = module == "__main__" or (file and frames.is_users(file))
    if current().measures and is_users and not is_shared(loader.dataset):
        _loaders.append((loader, loader.num_workers, place()))


def compare() -> None:
    import torch

    for loader, workers, user in _loaders[:1]:
        twin = copy.copy(loader)
        twin.num_workers = 2
        with torch.random.fork_rng(devices=[]):
            batches = [described_batch(batch)[0] for batch in islice(twin._get_iterator(), 4)]
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        measured("workers", batches=batches, workers=workers, stream=is_stream, user=user)
    _loaders.clear()
