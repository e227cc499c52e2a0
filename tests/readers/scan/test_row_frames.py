import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
from packaging.version import Version

from dryfit.frameworks.axolotl.chat_encoder import ChatEncoder
from dryfit.frameworks.llamafactory import templates as factory_templates
from dryfit.frameworks.llamafactory.encoder import FactoryEncoder
from dryfit.frameworks.llamafactory.records import COLUMNS, Format
from dryfit.frameworks.shared.trl_trainers.pairs import DpoEncoder, KtoEncoder
from dryfit.frameworks.shared.trl_trainers.preparation import TokenizerSetup
from dryfit.frameworks.shared.trl_trainers.sft import SftEncoder
from dryfit.frameworks.swift import templates as swift_templates
from dryfit.frameworks.swift.encoder import SwiftEncoder
from dryfit.readers.scan.row_frames import RowFrames
from dryfit.readers.tokenizer.template import markers
from dryfit.readers.tokenizer.vocabulary.fast import in_bulk
from tests.support import envs
from tests.support.conversations import TEXTS

ODD = [
    "",
    " ",
    "\n",
    "<think>",
    "</think>\n\n",
    "<|im_end|>",
    "<image>",
    "{{QUERY}}",
    "{{content}}",
    "[1]",
    "\ufdd20\ufdd2",
]


THOUGHTS = ["<think>\n{}\n</think>\n\n{}", "<think>{}</think>{}", "<think>\n\n</think>\n\n{}", "{}\n</think> {}\n"]


class Chance(random.Random):
    thought = "{}"  # the layout of most answers


def reply(rng):
    return (rng.thought if rng.random() < 0.9 else "{}").format(text(rng), text(rng))


def text(rng):
    pieces = [rng.choice(TEXTS).strip(), str(rng.randrange(10_000))]
    if rng.random() < 0.08:
        pieces = rng.choice(([rng.choice(ODD)], [rng.choice(ODD), *pieces], [*pieces, rng.choice(ODD)]))
    return "".join(pieces)


def chat(rng, keys=("role", "content"), roles=("user", "assistant"), more=()):
    order = ["system"] * (rng.random() < 0.3) + [*roles] * rng.choice((1, 2))
    return [
        dict(zip(keys, (role, reply(rng) if role == roles[1] else text(rng)), strict=True)) for role in (*order, *more)
    ]


def swift_case(rng, template):
    mode = rng.choice(("answers", "answers", "pairs", "labelled", "prompts"))
    encoder = SwiftEncoder(
        template=template,
        mode=mode,
        loss_scale=rng.choice((("default",), ("all",), ("last_round",), ("default", "ignore_empty_think"))),
        max_length=rng.choice((None, 120)),
        truncation=rng.choice(("delete", "left", "right", "split")),
    )
    is_flat = rng.random() < 0.3

    def record():
        extra = {"pairs": {"rejected_response": reply(rng)}, "labelled": {"label": rng.random() < 0.5}}.get(mode, {})
        return ({"query": text(rng), "response": reply(rng)} if is_flat else {"messages": chat(rng)}) | extra

    return encoder, record


def factory_case(rng, template):
    encoder = FactoryEncoder(
        format=Format(),
        template=template,
        cutoff=rng.choice((2048, 120)),
        train_on_prompt=rng.random() < 0.2,
        mask_history=rng.random() < 0.2,
        thinking=rng.choice((True, False, None)),
    )
    if rng.random() < 0.4:
        return encoder, lambda: {"instruction": text(rng), "input": rng.choice(("", text(rng))), "output": reply(rng)}
    if rng.random() < 0.3:
        ranked = Format("sharegpt", True, COLUMNS | {"chosen": "chosen", "rejected": "rejected"})
        return replace(encoder, format=ranked, mode="pairs"), lambda: {
            "conversations": chat(rng, ("from", "value"), ("human", "gpt"), ("human",)),
            **{side: {"from": "gpt", "value": reply(rng)} for side in ("chosen", "rejected")},
        }
    shared = replace(encoder, format=Format("sharegpt"))
    return shared, lambda: {"conversations": chat(rng, ("from", "value"), ("human", "gpt"))}


def whole_chat_case(rng, kind):
    limit, release = rng.choice((None, 160)), Version(rng.choice(("1.3", "1.21")))

    def answer():
        return [{"role": "assistant", "content": reply(rng)}]

    def asked(**answers):
        return {"prompt": chat(rng, more=("user",)), **answers}

    if kind == "axolotl":
        ending = rng.choice(("turn", "last", "all", "none"))
        common = {"setup": TokenizerSetup(), "max_length": limit, "excess": "truncate", "packs": False}
        common |= {"field": "messages", "properties": {"role": "role", "content": "content"}, "roles": {}}
        common |= {"on_eos": ending, "on_eot": ending, "eot_tokens": (), "training_field": None, "variables": {}}
        encoder = ChatEncoder(**common, trained_roles=("assistant",), train_on_inputs=False, drops_system=False)
        return encoder, lambda: {"messages": chat(rng)}
    return {
        "completion": (SftEncoder(release=release, max_length=limit), lambda: asked(completion=answer())),
        "assistant": (SftEncoder(release=release, assistant_only=True), lambda: {"messages": chat(rng)}),
        "dpo": (DpoEncoder(release=release, max_length=limit), lambda: asked(chosen=answer(), rejected=answer())),
        "kto": (KtoEncoder(release=release), lambda: asked(completion=answer(), label=rng.random() < 0.5)),
    }[kind]


class Counting:
    def __init__(self, encoder):
        self.encoder, self.records = encoder, 0

    def encode(self, records, tokenizer):
        self.records += len(records)
        return self.encoder.encode(records, tokenizer)


def flat(encoded):
    rows = [(row[0], row[2:], [(token, mark) for ids, mark in row.parts for token in ids]) for row in encoded.rows]
    return replace(encoded, rows=rows)


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize(("case", "templates"), [(swift_case, swift_templates), (factory_case, factory_templates)])
def test_frames_give_the_encoders_own_rows(tokenizer, case, templates, buffers):
    rng, given, encoded = Chance(buffers), 0, 0
    for name in templates.COMMON:
        rng.thought = rng.choice(THOUGHTS) if rng.random() < 0.5 else "{}"
        encoder, record = case(rng, templates.COMMON[name])
        counting = Counting(encoder)
        frames = RowFrames(counting, tokenizer, encoder.copies_texts(tokenizer, record()))
        for _ in range(2):
            records = [record() for _ in range(48)]
            with in_bulk() if buffers else nullcontext():
                framed = frames.encode(records)
            assert flat(framed) == flat(encoder.encode(records, tokenizer)), (name, encoder)
            given += len(records)
        encoded += counting.records
    assert encoded < 0.75 * given


@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.releases)])
@pytest.mark.parametrize("kind", ["axolotl", "completion", "assistant", "dpo", "kto"])
def test_frames_of_whole_conversations_in_published_templates(tokenizer, kind, step):
    shipped = sorted((envs.site_packages(envs.python("trl").parents[1]) / "trl" / "chat_templates").glob("*.jinja"))
    rng, shares = Chance(kind), []
    for source in (tokenizer.chat_template, *(path.read_text("utf-8") for path in shipped[::step])):
        rng.thought = rng.choice(THOUGHTS) if rng.random() < 0.5 else "{}"
        own = tokenizer.with_template(source).with_tokens(sorted(markers(source)))
        encoder, record = whole_chat_case(rng, kind)
        counting, records = Counting(encoder), [record() for _ in range(80)]
        frames = RowFrames(counting, own, encoder.copies_texts(own, records[0]))
        assert flat(frames.encode(records)) == flat(encoder.encode(records, own)), source
        shares.append(counting.records / len(records))
    assert min(shares) < 0.75
