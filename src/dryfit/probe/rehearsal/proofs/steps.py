"""Follows the job's own loop, whoever wrote it: calls of the model, `backward`, and the optimizer's step."""

from __future__ import annotations

import atexit
import sys
import weakref
from types import SimpleNamespace
from typing import Any, Callable, Mapping

from ... import frames, hooks
from .. import real_job
from ..data_errors import raised
from ..losses import LOSS_ARGUMENTS, ids_of
from ..notes import around
from ..plan import STEPS, current
from ..progress import seen
from . import epochs, initialization, isolation, resume, schedule, tokens, workers
from .parameters import ParameterLog, given, sample
from .results import local, measured, place, world

FOLLOWED = STEPS + 1  # steps through which the parameters are followed
_MOST_OPTIMIZERS = 4  # more are one for each layer, and step during `backward`

_state = SimpleNamespace(
    on=True,
    depth=0,  # of module calls and `backward`
    model=None,  # that is running, and got token ids
    micro=None,  # the one that is being computed
    micro_batches=0,
    group=0,
    step=0,
    stepping=0,
    rates=(),  # of an engine's groups, before its step
    in_backward=False,
    optimizer_line=None,
    loss=lambda: None,  # the latest, weakly
)
_open: list[tokens.MicroBatch] = []  # since the last step
_last: list[tokens.MicroBatch] = []  # of the last step
_followed: set[int] = set()  # the models that were added in this step
_optimizers: set[int] = set()


def _sampled(key: int, values: Any) -> None:
    if _state.in_backward and _open:
        _open[-1].gradient[key] = _open[-1].gradient.get(key, 0) + values


_log = ParameterLog(_sampled)


def _attempt(action: Callable[..., Any], *args: Any) -> None:
    """Measure, unless an earlier measurement has failed: half of them could prove something false."""
    if _state.on and not hooks.attempt("the proofs", lambda: action(*args) or True):
        _state.on = False
        measured("broken")


def _micro() -> tokens.MicroBatch:
    if _state.micro is None:
        _state.micro = tokens.MicroBatch(_state.micro_batches, _state.group)
    return _state.micro  # type: ignore[no-any-return]


def watch(torch: Any) -> None:
    from torch.optim import optimizer as optimizers

    if not current().measures:
        return
    schedule.watch(torch)
    resume.watch(torch)
    initialization.watch(torch)
    around(torch.nn.Module, "__call__")(_call)
    around(torch.autograd, "backward")(_backward)
    around(torch.autograd.Function, "apply")(_apply)
    around(torch.nn.functional, "cross_entropy")(_loss)
    around(torch.nn.functional, "nll_loss")(_loss)
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    atexit.register(_attempt, _never_stepped)

    @around(torch.optim.Optimizer, "add_param_group")
    def add_group(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given.setdefault(self, []).append({"params": list(self.param_groups[-1]["params"])})
        _state.optimizer_line = real_job.here()


def _call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if isolation.trial.running:
        return isolation.after_module(module, args, original(module, *args, **kwargs))
    if seen.building or _state.in_backward or not (_state.depth or torch.is_grad_enabled()):
        return original(module, *args, **kwargs)
    outer = _state.model
    if outer is None:
        _attempt(_enter, original, module, args, kwargs)
    _log.ran(module)
    _state.depth += 1
    try:
        output = original(module, *args, **kwargs)
        if _state.model is not outer:
            _attempt(tokens.watch_logits, _micro(), module, output)
        return output
    finally:
        _state.depth -= 1
        _state.model = outer


def _enter(original: Any, module: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    import torch

    if not _state.depth and _state.step < FOLLOWED and id(module) not in _followed:
        _followed.add(id(module))
        _log.add(module)
    ids = ids_of(module, args, kwargs) if torch.is_grad_enabled() else None
    if ids is not None and not isinstance(module, torch.nn.Embedding):
        if not current().resume:
            isolation.before_call(original, module, ids, args, kwargs)
        initialization.training(module)
        _state.model = module
        _micro().ids.append(ids.clone())


def _loss(original: Any, *args: Any, **kwargs: Any) -> Any:
    loss = original(*args, **kwargs)
    # A torch function mode, such as the one that maps devices, calls the function again.
    if loss.requires_grad and not _state.in_backward and loss is not _state.loss():
        _state.loss = weakref.ref(loss)
        _attempt(tokens.watch_loss, _micro(), loss, {**dict(zip(LOSS_ARGUMENTS, args)), **kwargs})
    return loss


def _apply(original: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(*args, **kwargs)
    if _state.model is not None and not _state.in_backward and not isolation.trial.running:
        _attempt(tokens.watch_fused, _micro(), _state.model, args, output)
    return output


def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _state.in_backward:  # reentrant checkpointing
        return original(*args, **kwargs)
    _attempt(_before_backward, args[0] if args else kwargs.get("tensors"))
    _state.in_backward = True
    try:
        return original(*args, **kwargs)
    finally:
        _state.in_backward = False


def _before_backward(loss: Any) -> None:
    if not _open and _state.step < STEPS:
        schedule.first_backward()
    _log.before_backward()
    micro, _state.micro = _micro(), None
    _state.micro_batches += 1
    _open.append(micro)
    files = (frame.f_code.co_filename for frame, _ in frames.stack(sys._getframe()))
    caller = next(file for file in files if "/torch/" not in file and not frames.is_own(file))
    micro.facts.update(
        user=place(),
        by_user=frames.is_users(caller),
        terms=tokens.is_sum_of_terms(loss),
        **epochs.backward(),
    )


def _before_step(optimizer: Any, *_: Any) -> None:
    _state.stepping += 1
    if _state.stepping == 1 and _state.step < FOLLOWED and len(_optimizers) <= _MOST_OPTIMIZERS:
        _attempt(_log.stepping, optimizer)


def _after_step(optimizer: Any, *_: Any) -> None:
    _state.stepping -= 1
    if not _state.stepping:  # one optimizer may hold another
        _attempt(_stepped, optimizer, None, lambda: [each.grad for each in _log.sampled])


def _stepped(optimizer: Any, engine: Any, gradients: Callable[[], list[Any]]) -> None:
    """Record a step. Each optimizer of one step records it again, and the last record counts."""
    _optimizers.add(id(optimizer))
    if len(_optimizers) > _MOST_OPTIMIZERS or _state.in_backward:
        _state.on = False
        return measured("broken", layerwise=True)
    if _open:
        _state.step += 1
        _last[:], _open[:] = _open, []
        _followed.clear()
    if not _last:
        return None
    facts: dict[str, Any] = {"micro": [micro.described() for micro in _last], "user": place(), "world": world()}
    if _state.step <= FOLLOWED:
        groups = optimizer.param_groups
        if engine is None:
            _log.stepping(optimizer)
        else:  # it has put flat buffers in their place, and dropped empty groups
            held = (group for group in given.get(optimizer, ()) if group["params"])
            groups = [{**group, **own} for group, own in zip(groups, held)]
            groups = [{"initial_lr": group.get("lr"), **group, "lr": rate} for group, rate in zip(groups, _state.rates)]
        _log.stepped(optimizer, groups, clears=engine is not None)
        facts.update(_log.table(), **_gradients(gradients()), built=_state.optimizer_line)
    else:
        _log.close()
    measured("step", number=_state.step, **epochs.described(), **facts)
    if current().resume:
        return resume.stepped(optimizer, _last, [sample(local(each)) for each in _log.sampled])
    hooks.attempt("the schedule", schedule.stepped, _state.step, optimizer, engine, len(_last))
    if _state.step == STEPS:
        hooks.attempt("the loader's workers", workers.compare)
    return None


def _gradients(applied: list[Any]) -> dict[str, Any]:
    """Samples of each micro batch's gradient, and of the one that the optimizer got."""
    import torch

    pairs = [(id(each), sample(used)) for each, used in zip(_log.sampled, applied) if _is_whole(used)]
    if not pairs or seen.engine == "fsdp":
        return {}
    parts = [torch.cat([micro.gradient.get(key, 0 * used) for key, used in pairs]).tolist() for micro in _last]
    return {"gradients": parts, "applied": torch.cat([used for _, used in pairs]).tolist()}


def _is_whole(gradient: Any) -> bool:
    return gradient is not None and not gradient.is_sparse and not hasattr(gradient, "to_local")


def _never_stepped() -> None:
    if _open and not _state.step:
        built = _state.optimizer_line
        measured("no-step", backwards=len(_open), user=_open[0].facts["user"], built=built, **_log.table())


def watch_deepspeed(module: Any) -> None:
    """Its optimizer steps on flat buffers, and the parameters change only after that."""
    if not current().measures:
        return

    @around(module.DeepSpeedEngine, "_take_model_step")
    def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        applied = _full_gradients() if _state.step < FOLLOWED else []
        # The engine steps its scheduler too.
        _state.rates = [group.get("lr") for group in engine.basic_optimizer.param_groups]
        _state.stepping += 1
        try:
            result = original(engine, *args, **kwargs)
        finally:
            _state.stepping -= 1
        _attempt(_stepped, engine.basic_optimizer, engine, lambda: applied)
        return result


def _full_gradients() -> list[Any]:
    import torch

    # Each is gathered by a collective, so a rank that cannot give its part of one must tell the others first.
    is_ready = torch.tensor(int(raised(lambda: list(map(_own_fragment, _log.sampled))) is None))
    torch.distributed.all_reduce(is_ready, torch.distributed.ReduceOp.MIN)
    if not is_ready:
        return []
    try:
        from deepspeed.utils import safe_get_full_grad

        return [used if used is None else used.clone() for used in map(safe_get_full_grad, _log.sampled)]
    except Exception:  # this release or stage does not give them
        return []


def _own_fragment(parameter: Any) -> Any:
    mapping = getattr(parameter, "_hp_mapping", None)
    return mapping and mapping.get_lp_grad_fragment(parameter._index_in_param_group)


def watch_trainer(module: Any) -> None:
    """Make the second step as short as the last one of an epoch, where the real job has such a step."""
    if not current().measures or not hasattr(module.Trainer, "get_batch_samples"):  # before 4.46
        return

    @around(module.Trainer, "get_batch_samples")
    def fetch(original: Any, self: Any, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        _state.group += 1
        is_online = getattr(self.args, "num_generations", None)
        has_short_group = (epochs.real_batches() or 0) % epochs.real_accumulation()
        if _state.step and has_short_group and epochs.batches() > 5 and not (is_online or current().resume):
            num_batches = 1
        return original(self, epoch_iterator, num_batches, *args, **kwargs)
