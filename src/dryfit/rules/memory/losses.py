"""From the last hidden states to the loss."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, log2

from dryfit.core.gathered_logits import GatheredLogits
from dryfit.core.modelling.tape import BYTES, Tensor
from dryfit.rules.memory.modules import Modules

_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768  # the size of one tile of the chunked loss


def loss(nn: Modules, hidden: Tensor, head: Tensor) -> Tensor:
    plan, ops = nn.plan, nn.ops
    if plan.objective == "score":
        return ops.op(hidden, numel=0, saves=(hidden,))
    if nn.batch.scored is not None and nn.batch.scored < nn.batch.length:
        hidden = ops.op(hidden, numel=hidden.numel // nn.batch.length * nn.batch.scored)
    if plan.loss == "chunked":
        return _chunked(nn, hidden, head)
    if plan.loss == "fused":
        return _fused(nn, hidden, head)
    ops.part = "logits"
    if plan.custom:
        result = plan.custom.loss(ops, logits(nn, hidden, head))
    else:
        result = (_pairs if plan.objective == "pairs" else _cross_entropy)(nn, logits(nn, hidden, head))
    ops.part = "activations"
    return result


def beside_teacher(nn: Modules, hidden: Tensor, head: Tensor, teachers_logits: Callable[[], Tensor]) -> Tensor:
    """A script's own loss on the logits of both models. On tokens it is taken to be a cross entropy plus
    `kl_div(log_softmax(scores / T), softmax(theirs / T))`."""
    ops = nn.ops
    ops.part = "logits"
    scores = logits(nn, hidden, head)
    own = (_pairs if nn.plan.objective == "pairs" else _cross_entropy)(nn, scores)
    theirs = teachers_logits()
    if nn.plan.objective == "pairs":
        _log_probabilities = ops.op(ops.widened(theirs))
    else:
        targets = ops.op(ops.widened(ops.op(theirs)))
        logs = ops.op(ops.widened(ops.op(scores)), saves_output=True)
        _terms = ops.ledger.allocate(3 * logs.bytes, "logits")  # p log p, p log q, and their difference
        own = ops.add(own, ops.op(logs, numel=0, saves=(targets,), scratch=logs.bytes))
    ops.part = "activations"
    return own


def logits(nn: Modules, hidden: Tensor, head: Tensor) -> Tensor:
    scores = nn.linear("head", hidden, weight=head)
    return nn.ops.softcap(scores) if nn.plan.architecture.logit_softcap else scores


def _cross_entropy(nn: Modules, scores: Tensor) -> Tensor:
    if own := nn.plan.architecture.family.own_loss:
        return _own_cross_entropy(nn, scores, own)
    wide = nn.ops.cast(scores, "float32")
    if nn.plan.before("4.46"):  # the model kept only the float32 logits
        scores.block = wide.block
    # Until 4.49 the logits were shifted against the labels, by a copy, which a single row does not need.
    shifted = nn.ops.op(wide) if nn.plan.before("4.49") and nn.batch.rows > 1 else wide
    if nn.fuses("cross-entropy"):  # it writes the gradient over the logits
        return nn.ops.writing_into(nn.ops.empty(0, "float32"), (shifted, shifted))
    return nn.ops.cross_entropy(shifted)


def _own_cross_entropy(nn: Modules, scores: Tensor, kind: str) -> Tensor:
    """The loss of a model's own code, which shifts the logits. Autocast widens what it has not."""
    ops = nn.ops
    wide = scores if kind == "plain" else ops.cast(scores, "float32")
    scores.block = wide.block
    shifted = ops.op(wide) if nn.batch.rows > 1 else wide
    result = ops.cross_entropy(ops.widened(shifted))
    if kind == "float-returned":
        ops.cast(wide, scores.dtype)
    return result


def _pairs(nn: Modules, scores: Tensor) -> Tensor:
    """The trainer takes the logits from the model, which accelerate returns in float32 under autocast."""
    ops = nn.ops
    wide = ops.widened(scores)
    scores.block = wide.block
    shifted = ops.op(wide) if nn.plan.copies_logits else wide
    if nn.plan.copies_logits:
        ops.outputs += [wide, shifted]
    # Log-probabilities are taken row by row: float32 through logsumexp, which saves its input, and 16 bits through
    # log_softmax, which saves its output.
    _row = ops.empty(wide.numel // nn.batch.rows, wide.dtype)
    if wide.dtype == "float32":
        result = ops.op(shifted, numel=0, saves=(shifted,), scratch=shifted.bytes)
    else:
        result = ops.op(shifted, numel=0, saves=(ops.recording and ops.empty(wide.numel, wide.dtype),))
    if nn.plan.gathers_logits:
        rows, vocab = nn.batch.rows, nn.plan.architecture.vocab
        gathered = GatheredLogits(nn.plan.world, rows // 2, wide.numel // (rows * vocab), vocab, BYTES[wide.dtype])
        ops.ledger.allocate(gathered.bytes, "gathered logits")  # one side of the pairs at a time
    return result


def _chunked(nn: Modules, hidden: Tensor, head: Tensor) -> Tensor:
    """One tile of logits at a time, and float32 sums for both gradients."""
    ops, model = nn.ops, nn.plan.architecture
    dtype = ops.autocast or hidden.dtype
    tokens = min(hidden.numel // model.embedding_width, _TILE_TOKENS)
    tile = tokens * _TILE_VOCABULARY
    # A slice of the head is cast at a time; going back, while the one before is still alive.
    row = model.embedding_width if head.dtype != dtype else 0
    tile += row * (tokens + min(model.vocab, _TILE_VOCABULARY))
    second_slice = row * min(max(0, model.vocab - _TILE_VOCABULARY), _TILE_VOCABULARY) * BYTES[dtype]
    labelled = ops.op(hidden, scratch=hidden.bytes)
    sums = sum(4 * x.numel for x in (labelled, head) if x.node and x.dtype != "float32")
    ops.part = "logits"
    workspace = ops.empty(tile, dtype)
    result = ops.op(labelled, head, numel=0, saves=(labelled,), scratch=workspace.bytes + second_slice + sums)
    ops.part = "activations"
    return result


def _fused(nn: Modules, hidden: Tensor, head: Tensor) -> Tensor:
    """Both gradients are made in the forward pass, from chunks of logits about as large as the hidden states."""
    ops, model = nn.ops, nn.plan.architecture
    tokens = hidden.numel // model.embedding_width
    chunk = 2 ** ceil(log2(ceil(tokens / ceil(model.vocab / model.embedding_width)) or 1))
    grads = [(x, ops.empty(x.numel, x.dtype, x.node.part)) for x in (hidden, head) if x.node]
    _chunk = ops.empty(chunk * model.vocab, ops.autocast or hidden.dtype, "logits")
    return ops.writing_into(ops.empty(0, "float32"), *grads)
