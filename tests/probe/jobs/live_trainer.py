"""Checks live trainers, healthy and faulty, and prints what came of each."""

import json
import random
import sys

import numpy
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

sys.path += json.loads(sys.argv[1])  # after the job's own packages
import dryfit

tokenizer = AutoTokenizer.from_pretrained("model")
EOS = tokenizer.eos_token_id
COMMON = {"output_dir": "out", "max_steps": 3, "per_device_train_batch_size": 2, "logging_steps": 1, "use_cpu": True}
COMMON |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
CHATS = [
    [
        {"role": "user", "content": f"What is {n} and {n}?"},
        {"role": "assistant", "content": f"The sum is {2 * n}" + ", of course" * (n % 4) + "."},
    ]
    for n in range(48)
]


def rows(end=(EOS,), chats=CHATS[:40]):
    for question, answer in chats:
        text = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
        prompt, reply = tokenizer(text)["input_ids"], [*tokenizer(answer["content"])["input_ids"], *end]
        yield {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def with_context():
    chats = [[{**turn, "content": turn["content"] * 3} for turn in chat] for chat in CHATS]
    for row, (question, answer) in zip(rows(chats=chats), chats, strict=True):
        yield {**row, "instruction": question["content"], "input": "Count in base ten.", "output": answer["content"]}


def changed(change):
    return [{**row, **change(row["input_ids"], row["labels"])} for row in rows()]


def model():
    set_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))
    return get_peft_model(built, LoraConfig(target_modules=["q_proj"], lora_dropout=0.5, task_type="CAUSAL_LM"))


def trainer(data, collator=None, evaluated=None):
    collator = collator or DataCollatorForSeq2Seq(tokenizer)
    return Trainer(model(), TrainingArguments(**COMMON), collator, data, evaluated)


class Restless:
    """Draws from every kind of generator, counts its calls, and changes the rows that it is given."""

    def __init__(self):
        self.own = random.Random(1), numpy.random.default_rng(2), torch.Generator().manual_seed(3)
        self.calls, self.late = 0, None

    def __call__(self, batch):
        self.calls += 1
        self.late = self.late or numpy.random.RandomState(4)
        draws = [random.random(), numpy.random.rand(), torch.rand(1).item(), self.late.rand(), self.calls]
        draws += [self.own[0].random(), self.own[1].random(), torch.rand(1, generator=self.own[2]).item()]
        for row in batch:
            row["input_ids"].insert(-1, 100 + int(1000 * sum(draws)) % 9000)
            row["labels"].insert(-1, row["input_ids"][-2])
        return DataCollatorForSeq2Seq(tokenizer)(batch)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Draining(Stream):
    def __iter__(self):
        random.shuffle(self.source)
        while self.source:
            yield self.source.pop()


def sft():
    data = Dataset.from_list([{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS])
    return SFTTrainer(model(), SFTConfig(**COMMON, bf16=False), train_dataset=data, processing_class=tokenizer)


def summary(report):
    findings = [[each.cause, each.severity] for each in report.findings]
    return {"verdict": report.verdict, "findings": findings, "text": str(report)}


def states():
    return repr((random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()))


def losses(built):
    built.train()
    return [entry["loss"] for entry in built.state.log_history if "loss" in entry]


def with_and_without(build):
    without, built = losses(build()), build()
    before, attributes, loaders = states(), dict(vars(built)), len(built.accelerator._dataloaders)
    report = dryfit.check(built)
    is_same = before == states() and loaders == len(built.accelerator._dataloaders)
    is_same &= all(value is attributes.get(name) for name, value in vars(built).items())
    return {**summary(report), "same": is_same, "without": without, "with": losses(built)}


def padded(ids, labels):
    padding = [EOS] * (80 - len(ids))
    mask = [1] * len(ids) + [0] * len(padding)
    return {"input_ids": ids + padding, "labels": labels + padding, "attention_mask": mask}


UNCHANGED = {
    "restless": lambda: trainer(list(rows()), Restless()),
    "draining": lambda: trainer(Draining(list(rows()))),
    "once": lambda: trainer(Stream(rows())),
    "stream": lambda: trainer(Dataset.from_list(list(rows())).to_iterable_dataset().shuffle(seed=1)),
    "sft": sft,
}
without_labels = [{"input_ids": row["input_ids"]} for row in rows()]
one_bad = list(rows())
one_bad[26]["input_ids"][3] = 99_999
JUDGED = {
    "healthy": trainer(Dataset.from_list(list(rows())), evaluated=list(rows(chats=CHATS[40:]))),
    "no eos": trainer(list(rows(end=()))),
    "pad is eos": trainer(without_labels, DataCollatorForLanguageModeling(tokenizer, mlm=False)),
    "shifted": trainer(changed(lambda ids, labels: {"input_ids": ids[:-1], "labels": labels[1:]})),
    "masked": trainer(changed(lambda ids, labels: {"labels": [-100] * len(ids)})),
    "padded": trainer(changed(padded)),
    "overlap": trainer(list(rows()), evaluated={"held": list(rows())[:8]}),
    "no context": trainer(Dataset.from_list(list(with_context()))),
    "bad id": trainer(one_bad),
    "ragged": trainer(list(rows()), default_data_collator),
}
result = {name: with_and_without(build) for name, build in UNCHANGED.items()}
result |= {name: summary(dryfit.check(built)) for name, built in JUDGED.items()}
result["ignored"] = summary(dryfit.check(JUDGED["no eos"], ignore=["eos-not-learned"]))
memory = dryfit.check(JUDGED["healthy"], gpu="A100-80GB")
result["memory"] = {**summary(memory), "fits": memory.memory and memory.memory.verdict}
print("RESULT", json.dumps(result))
