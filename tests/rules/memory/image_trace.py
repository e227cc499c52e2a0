"""The oracle for vision towers: small real models on real images, while their storages are counted."""

import json
import sys

import torch
import transformers
from fake_trace import Counter, like_cuda, prepare


def inputs_of(config, case):
    """One image in each row."""
    ids, vision, rows = torch.full((case["batch"], case["length"]), 5), config.vision_config, case["batch"]
    ids[:, 2 : 2 + case["image_tokens"]] = config.image_token_id
    is_image = (ids == config.image_token_id).long()
    if config.model_type == "gemma3":
        images = {"pixel_values": torch.randn(rows, 3, *[vision.image_size] * 2), "token_type_ids": is_image}
    elif config.model_type in ("llava", "mistral3"):
        images = {"pixel_values": torch.randn(rows, 3, *[vision.image_size] * 2)}
        images |= (
            {"image_sizes": torch.tensor([[vision.image_size] * 2] * rows)} if vision.model_type == "pixtral" else {}
        )
    else:
        side = 2 * int(case["image_tokens"] ** 0.5)
        images = {"image_grid_thw": torch.tensor([[1, side, side]] * rows), "mm_token_type_ids": is_image}
        images["pixel_values"] = torch.randn(rows * side**2, 6 * vision.patch_size**2)
    return {"input_ids": ids, "labels": ids, **images}


def trace(case):
    config = transformers.AutoConfig.for_model(**case["config"])
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=case["attention"])
    model = prepare(model.to(getattr(torch, case["dtype"])), case)
    for name, parameter in model.named_parameters():
        if case["freezes_tower"] and ("vis" in name or "projector" in name):
            parameter.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
    with Counter() as counter:
        for parameter in model.parameters():
            counter.count(parameter)
        for _ in range(2):
            inputs = inputs_of(config, case)
            model(**inputs, use_cache=False).loss.backward()
            del inputs
            optimizer.step()
            optimizer.zero_grad()
    return {"step": counter.peak}


if __name__ == "__main__":
    like_cuda()
    print(json.dumps([trace(case) for case in json.load(sys.stdin)]))
