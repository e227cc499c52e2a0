"""The oracle: real transformers and PEFT code, run on fake tensors while their storages are counted.

Runs in a framework's environment. Reads a JSON list of cases on standard input and prints each one's peaks.
Fake tensors must claim to be on the CPU, so the few operators that CUDA runs differently are patched to do as it does.
"""

import contextlib
import importlib.util
import json
import sys
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.live, self.peak = {}, 0, 0

    def count(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self.storages:
            self.storages[id(storage)] = storage.nbytes()
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, id(storage))

    def _free(self, key):
        self.live -= self.storages.pop(key)

    def take_peak(self):
        peak, self.peak = self.peak, self.live
        return peak

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:  # it comes back as operators on the local shards
            return NotImplemented
        if func is torch.ops.aten.scatter_add.default:  # gather's backward works in place unless it is being watched
            func = torch.ops.aten.scatter_add_.default
        out = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(out):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.count(tensor)
        return out


def in_float32_under_autocast(function):
    def widened(x, *args, **kwargs):
        if not (torch.is_autocast_enabled("cpu") and torch.is_tensor(x)) or kwargs.get("dtype") == torch.bfloat16:
            return function(x, *args, **kwargs)
        return function(x.float(), *(a.float() if torch.is_tensor(a) else a for a in args), **kwargs)

    return widened


def like_cuda():
    """CUDA's dropout keeps a boolean mask, its fused attention survives dropout, and its autocast widens more."""
    attention = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda *args, **kwargs: attention(*args, **{**kwargs, "dropout_p": 0.0})
    F.dropout = lambda x, p=0.5, training=True, inplace=False: (
        torch.native_dropout(x, p, True)[0] if training and p else x
    )
    F.layer_norm, F.softmax, torch.pow = map(in_float32_under_autocast, (F.layer_norm, F.softmax, torch.pow))


def like_triton():
    """On a GPU, the kernels of TRL's fused head work through each tile in place."""
    with contextlib.suppress(ImportError):  # older releases have no such head
        from trl.kernels import chunked_logprob

        chunked_logprob._forward_tile = chunked_logprob._backward_tile = lambda *args, **kwargs: None
        chunked_logprob._addmm_fp32 = lambda *args: None


def without_values(padded):
    """transformers looks at the mask's values to see whether it can do without one. Here the case says so."""
    if importlib.util.find_spec("transformers.masking_utils") is None:
        converter = "transformers.modeling_attn_mask_utils.AttentionMaskConverter._ignore_causal_mask_sdpa"
        return mock.patch(converter, lambda *args, **kwargs: not padded)

    def is_plain(padding_mask, q_length, kv_length, *args, local_attention_size=None, **kwargs):
        window = local_attention_size or (args[-1] if len(args) > 2 else None)
        return not padded and (window is None or kv_length < window)

    return mock.patch.multiple(
        transformers.masking_utils, _ignore_causal_mask_sdpa=is_plain, find_packed_sequence_indices=lambda _: None
    )


def build(case):
    config = transformers.AutoConfig.for_model(**case["config"], use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=case["attention"])
        return prepare(model.to(getattr(torch, case["dtype"])), case)


def prepare(model, case):
    if case["checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": case["reentrant"]})
        model.enable_input_require_grads()
    if case["loss"] == "chunked":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
    return (get_peft_model(model, LoraConfig(**case["lora"])) if case["lora"] else model).train()


def make_fake(model):
    made = {}
    for module in model.modules():
        plain = {
            name: old for name, old in vars(module).items() if torch.is_tensor(old)
        }  # neither parameter nor buffer
        vars(module).update({name: torch.empty(old.shape, dtype=old.dtype) for name, old in plain.items()})
        for table in (module._parameters, module._buffers):
            for name, old in table.items():
                if old is not None and id(old) not in made:
                    new = torch.empty(old.shape, dtype=old.dtype)
                    made[id(old)] = (
                        old,
                        torch.nn.Parameter(new, old.requires_grad) if table is module._parameters else new,
                    )
                table[name] = None if old is None else made[id(old)][1]


def trace(case):
    model, counter, peaks = build(case), Counter(), {}
    with FakeTensorMode(allow_non_fake_inputs=True), counter, without_values(case["padded"]):
        make_fake(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, foreach=True)
        for parameter in trained:
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
            parameter.grad = torch.empty_like(parameter) if case["accumulation"] > 1 else None
        ids = torch.zeros(case["batch"], case["length"], dtype=torch.long)
        inputs = {"input_ids": ids, "labels": ids}
        inputs |= {"attention_mask": torch.ones_like(ids)} if case["padded"] else {}
        inputs |= {"fused_lm_head": True} if case["loss"] == "chunked" else {}
        with torch.autocast("cpu", torch.bfloat16, enabled=case["autocast"]):
            loss = model(**inputs).loss
        peaks["forward"] = counter.take_peak()
        loss.backward()
        del loss
        peaks["backward"] = counter.take_peak()
        if case["optimizer"] == "adamw_torch":
            optimizer.step()
        peaks["optimizer"] = counter.take_peak()
    return peaks


if __name__ == "__main__":
    like_cuda()
    like_triton()
    print(json.dumps([trace(case) for case in json.load(sys.stdin)]))
