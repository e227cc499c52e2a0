"""Runs inside a rehearsal, in the `trl` environment: real architectures as miniatures, and batches as they are cut.

Each case prints `ok NAME`, so that one import of transformers serves them all.
"""

import sys
import traceback

import torch
import transformers
from _dryfit_probe.rehearsal.shorten import shorten
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

IMAGE = 151655


def miniature(kind, auto=AutoModelForCausalLM, **settings):
    real = AutoConfig.for_model(kind, **settings)
    real.save_pretrained(kind)
    model = auto.from_pretrained(kind)
    for name in ("vocab_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings", "num_experts"):
        assert getattr(model.config.get_text_config(), name, 0) == getattr(real.get_text_config(), name, 0), name
    return model


def trains(model, **batch):
    batch = batch or {"input_ids": torch.arange(8)[None]}
    loss = model(**batch, labels=batch["input_ids"]).loss
    loss.backward()
    assert loss.isfinite()


def dense():
    for kind in ("gpt2", "opt", "phi3", "gemma2"):
        trains(miniature(kind))
    trains(miniature("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0))


def experts():
    trains(miniature("mixtral"))
    trains(miniature("deepseek_v3", num_hidden_layers=5))


def vision():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 4}
    model = miniature(
        "qwen2_5_vl",
        AutoModelForImageTextToText,
        text_config={**text, "rope_parameters": rope},
        vision_config={"hidden_size": 1280, "out_hidden_size": 3584},
    )
    ids = torch.tensor([[5] * 300 + [151652] + [IMAGE] * 4 + [151653] + [6] * 300])
    batch = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.rand(16, 1176),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    (batch,) = torch.utils.data.DataLoader([batch], batch_size=None)
    assert batch["input_ids"].shape[1] < 120
    trains(model, **batch)


def from_scratch():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    assert model.num_parameters() < 10**8
    trains(model)


def cuts_keep_answers_and_padding():
    lengths = set()
    for length in range(8000, 8040):
        labels = torch.full((2, length), -100)
        labels[0, -3:], labels[1, 5000:5010] = 7, 8
        mask = (torch.arange(length) < torch.tensor([[length], [5010]])).long()
        batch = shorten({"input_ids": mask * 9, "attention_mask": mask, "labels": labels}, 0, ())
        assert (batch["labels"] != -100).any(1).all()
        assert batch["attention_mask"].all(1).tolist() == [True, False]
        assert batch["labels"].shape[1] % 8 == length % 8
        lengths.add(batch["labels"].shape[1])
    assert len(lengths) == 40


def cuts_keep_packed_documents():
    positions = torch.cat([torch.arange(length) for length in (900, 3000, 700)])[None]
    bounds = torch.tensor([0, 900, 3900, 4600], dtype=torch.int32)
    batch = {"input_ids": positions + 1, "position_ids": positions, "cu_seq_lens_q": bounds, "max_length_q": 3000}
    batch = shorten(batch, 0, ())
    lengths = batch["cu_seq_lens_q"].diff().tolist()
    assert len(lengths) == 3
    assert batch["max_length_q"] == max(lengths)
    assert batch["position_ids"][0].tolist() == [place for length in lengths for place in range(length)]


def cuts_tuples():
    ids, classes = shorten([torch.ones(2, 4000, dtype=torch.long), torch.tensor([0, 1])], 0, ())
    assert (ids.shape[1] < 110, classes.tolist()) == (True, [0, 1])


for name in sys.argv[1:]:
    try:
        globals()[name]()
        print("ok", name)
    except Exception:
        traceback.print_exc()
