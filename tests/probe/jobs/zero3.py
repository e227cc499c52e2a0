"""Two steps under DeepSpeed ZeRO-3, with rows of another length on each rank. The argument is a model's folder."""

import json
import sys

import deepspeed
import torch
import transformers

deepspeed.init_distributed("gloo")
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(sys.argv[1]))
config = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1e6, "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
ids = torch.tensor([[49151] * (4 + engine.global_rank)])
for _ in range(2):
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
if engine.global_rank == 0:
    print("RESULT", json.dumps({"engine": type(engine).__name__, "rows": len(model.lm_head.weight)}))
