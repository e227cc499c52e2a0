"""Trains a tiny Llama in several ways and prints every loss exactly. The argument is torch.compile's backend."""

import json
import os
import sys
import tempfile

import peft
import torch
import torch.distributed as dist
import transformers


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, use_cache=False, **sizes)).train()


def collate(rows):
    rows = torch.stack(rows)
    return rows.gather(1, torch.multinomial(torch.ones(rows.shape), rows.shape[1]))


def train(model, workers=0, seed=0):
    torch.manual_seed(seed)
    loader = torch.utils.data.DataLoader(torch.randint(99, (8, 12)), 2, num_workers=workers, collate_fn=collate)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    losses = []
    for ids in loader:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    return losses


def data_parallel():
    with tempfile.TemporaryDirectory() as folder:
        rank = 0 if os.fork() else 1
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        losses = train(torch.nn.parallel.DistributedDataParallel(llama()), seed=rank)
        if rank:
            os._exit(0)
        os.wait()
        dist.destroy_process_group()
    return losses


results = {"ddp": data_parallel(), "workers": train(llama(), workers=2)}
results["lora"] = train(peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)))
model = llama()
model.gradient_checkpointing_enable()
results["checkpointing"] = train(model)
if hasattr(torch, "compile"):
    results["compile"] = train(torch.compile(llama(), backend=sys.argv[1], fullgraph=True))
    model = llama()
    model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    results["graph-break"] = train(torch.compile(model, backend="eager"))
    results["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
print("RESULT", json.dumps(results))
