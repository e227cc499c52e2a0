"""Records each all-gather of whole logits, whose real size the few short batches here would hide."""

from __future__ import annotations

import traceback
from typing import Any

from .. import records
from .limits import limits_of
from .miniature import models
from .notes import around
from .progress import seen

_PLUMBING = ("/torch/", "/accelerate/", "/probe/")


def watch(torch: Any) -> None:
    sites: set[tuple[str, int | None]] = set()

    def note(tensor: Any, group: Any) -> None:
        if getattr(tensor, "ndim", 0) < 3 or group not in (None, torch.distributed.group.WORLD):
            return  # a smaller group's gather does not grow with the launch
        caller = [frame for frame in traceback.extract_stack() if not any(p in frame.filename for p in _PLUMBING)][-1]
        if (caller.filename, caller.lineno) not in sites and tensor.shape[-1] == limits_of(models).ids:
            sites.add((caller.filename, caller.lineno))
            shape, training = list(tensor.shape), torch.is_grad_enabled()
            records.write(
                "gathered",
                shape=shape,
                file=caller.filename,
                line=caller.lineno,
                step=seen.steps + 1,
                training=training,
            )

    @around(torch.distributed, "all_gather")
    def all_gather(original: Any, tensor_list: Any, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        note(tensor, group)
        return original(tensor_list, tensor, group, *args, **kwargs)

    @around(torch.distributed, "all_gather_into_tensor")
    def into_tensor(
        original: Any, output_tensor: Any, input_tensor: Any, group: Any = None, *args: Any, **kw: Any
    ) -> Any:
        note(input_tensor, group)
        # NCCL takes any output of the right size, and an input that needs a gradient. gloo takes neither.
        flat = output_tensor.detach().view(-1) if output_tensor.is_contiguous() and input_tensor.ndim else None
        if flat is None or flat.numel() != input_tensor.numel() * torch.distributed.get_world_size(group):
            return original(output_tensor, input_tensor.detach(), group, *args, **kw)
        return original(flat.view(-1, *input_tensor.shape[1:]), input_tensor.detach(), group, *args, **kw)
