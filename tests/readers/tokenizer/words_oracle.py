"""Under tokenizers 0.x: for variants of a tokenizer.json, whether the cache is used, and which texts it gets wrong."""

import json
import random
import sys
from pathlib import Path

from dryfit.readers.tokenizer.classes import TokenizerClass, framing
from dryfit.readers.tokenizer.vocabulary import AddedToken
from dryfit.readers.tokenizer.vocabulary.fast import FastVocabulary, in_bulk

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
SPACES = {"type": "Split", "pattern": {"Regex": r"\s*\S+"}, "behavior": "Isolated", "invert": False}
PIECES = [
    *" \n\t\r\u3000\xa0\x1c.,(_<>|/'sx07模é\u0301😀",
    " ",
    "  ",
    " the",
    "Word",
    "1234",
    "<|endoftext|>",
    "<x>",
    "a b",
    "s.x",
    "x" * 70,
]
# Whether the cache may be used, and what is changed.
VARIANTS = {
    "as saved": (True, {}),
    "Qwen's words": (True, TokenizerClass(pipeline="qwen").components({})),
    "a prefix space": (True, {"pre_tokenizer": {**BYTES, "add_prefix_space": True, "use_regex": True}}),
    "a token that takes the space before it": (True, {"added": AddedToken("<x>", lstrip=True), "added_tokens": []}),
    "a token that takes the space after it": (False, {"added": AddedToken("<x>", rstrip=True), "added_tokens": []}),
    "a token of two words": (False, {"added": AddedToken("a b")}),
    "a token that is a whole word": (True, {"added": AddedToken("<x>", single_word=True)}),
    "a token with a mark after a letter": (True, {"added": AddedToken("s.x", special=False, normalized=True)}),
    "tokens around a text": (True, {"post_processor": framing(("<a>",), ("<b>", "<a>"), {"<a>": 0, "<b>": 1})}),
    "marks inside words": (True, {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPACES, BYTES]}}),
    "no words": (False, {"pre_tokenizer": BYTES}),
    "a normalizer that strips": (
        False,
        {
            "normalizer": {"type": "Strip", "strip_left": True, "strip_right": True},
            "added_tokens": [],
        },
    ),
}


def compare(saved, added=None, **changes):
    parts = {**saved, **changes}
    listed = tuple(AddedToken(*map(entry.get, AddedToken._fields)) for entry in parts["added_tokens"])
    vocabulary = FastVocabulary("", json.dumps(parts), listed).with_added([added] if added else [])
    chance, wrong = random.Random(0), []
    for special in (False, True):
        texts = ["".join(chance.choices(PIECES, k=chance.randrange(14))) for _ in range(1000)]
        with in_bulk():
            views, lists = vocabulary.encode_views(texts, special), vocabulary.encode(texts, special)
        found = zip(texts, views, lists, vocabulary.encode(texts, special), strict=True)
        wrong += [text for text, view, listed, ids in found if not list(view) == listed == ids]
    return {"cached": isinstance(views[0], memoryview), "wrong": wrong[:5]}


if __name__ == "__main__":
    files = [json.loads(Path(name).read_bytes()) for name in sys.argv[1:]]
    print(json.dumps([{name: compare(saved, **changes) for name, (_, changes) in VARIANTS.items()} for saved in files]))
