"""A batch that is encoded as one text gives exactly the ids of its texts."""

import json
import random

import pytest

from dryfit.readers.tokenizer.vocabulary import AddedToken
from dryfit.readers.tokenizer.vocabulary.fast import FastVocabulary, in_bulk
from tests.support import models

PIECES = [*" \n.'s7模\u0301<>x", " the", "<x>", "<y>", "<x", "y>"]
FIRST_ONLY = {"type": "Metaspace", "replacement": "Ġ", "prepend_scheme": "first", "split": True}
X, Y = AddedToken("<x>"), AddedToken("<y>")
# The added tokens, other changes, and whether a batch without those tokens is joined.
CASES = {
    "plain": ([X, Y], {}, True),
    "one takes the spaces around it": ([X, Y._replace(lstrip=True, rstrip=True)], {}, True),
    "one ends as the other starts": ([AddedToken("x<"), Y], {}, True),
    "one holds the other": ([AddedToken("s<y>"), Y], {}, True),
    "it overlaps itself": ([AddedToken("<<")], {}, False),
    "a whole word": ([X._replace(single_word=True), Y], {}, False),
    "a space before the first text only": ([X, Y], {"pre_tokenizer": FIRST_ONLY}, False),
    "no added token": ([], {}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_joined_texts_have_their_own_ids(case):
    added, changes, is_joined = CASES[case]
    saved = json.loads((models.tokenizer_folder() / "tokenizer.json").read_bytes())
    vocabulary = FastVocabulary("", json.dumps({**saved, "added_tokens": [], **changes})).with_added(added)
    chance = random.Random(case)
    with in_bulk():
        first, second = vocabulary.encode_views(["one", "two"], False)
    assert (first.obj is second.obj) == is_joined
    for number in range(300):
        pieces = PIECES if number > 200 else PIECES[:-4]  # a separator is given up once the data holds it
        texts = ["".join(chance.choices(pieces, k=chance.randrange(5))) for _ in range(chance.randrange(6))]
        with in_bulk():
            views = vocabulary.encode_views(texts, False)
        assert list(map(list, views)) == vocabulary.encode(texts, False), texts
