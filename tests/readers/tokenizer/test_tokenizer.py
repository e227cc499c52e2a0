import json
import pickle
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.core.errors import Unreadable
from dryfit.readers.tokenizer.tokenizer import open_tokenizer
from dryfit.readers.tokenizer.vocabulary.fast import in_bulk
from tests.support import envs, models

WORDS = ["th", "the", "there", "the ", "模型", "模", "a\n", "'", "\\n", " b ", b"\xe4\xb8"]


@pytest.fixture(scope="module")
def smol():
    return open_tokenizer(models.tokenizer_folder())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    pieces = [bytes([byte]) for byte in range(256)] + WORDS
    sizes = [len(piece if isinstance(piece, bytes) else piece.encode()) for piece in pieces]
    path = tmp_path_factory.mktemp("world") / "rwkv_vocab_v20230424.txt"
    path.write_bytes("".join(f"{i + 1} {piece!r} {sizes[i]}\r\n" for i, piece in enumerate(pieces)).encode())
    return open_tokenizer(path), [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]


@settings(derandomize=True, deadline=None)
@given(st.text("there 模型中a\n'\\b😀"))
def test_world_takes_the_longest_piece_each_time(world, text):
    tokenizer, pieces = world
    expected, rest = [], text.encode()
    while rest:
        longest = max(filter(rest.startswith, pieces), key=len)
        expected.append(len(pieces) - pieces[::-1].index(longest))
        rest = rest[len(longest) :]
    assert tokenizer.encode([text]) == [expected]
    assert tokenizer.decode(expected) == text


def test_a_world_vocabulary_is_never_evaluated(tmp_path):
    path = tmp_path / "rwkv_vocab_v20230424.txt"
    path.write_text(f"1 bytes(open({str(tmp_path / 'ran')!r}, 'w').write('\\n')) 1\n")
    with pytest.raises(Unreadable, match="not an RWKV World vocabulary"):
        open_tokenizer(path)
    assert not (tmp_path / "ran").exists()


def test_added_tokens_take_the_next_ids_and_survive_pickling(smol):
    grown = smol.with_tokens(["<a>", "<|im_end|>"]).with_special(pad="<pad>")
    sent = pickle.loads(pickle.dumps(grown))
    assert sent.encode(["<a><pad>"]) == [[49152, 49153]]
    assert (sent.pad_id, sent.size, sent.new_tokens) == (49153, 49154, ("<a>", "<pad>"))
    assert (smol.size, smol.widest.size) == (49152, 49154)


def test_views_hold_the_same_ids_as_lists(smol):
    texts = ["", "模型 and data. " * 9000]
    with in_bulk():
        assert list(map(list, smol.encode_views(texts))) == smol.encode(texts)


def test_a_token_across_the_edge_of_a_span_belongs_to_it(smol):
    text = "Answer: yes indeed"
    (ids,) = smol.encode([text])
    spans = smol.token_spans(text, ids, [(text.index("yes"), text.index("eed"))])
    assert [smol.decode(ids[start:end]) for start, end in spans] == [" yes indeed"]


def test_sentencepiece_alone_gives_the_ids_of_the_converted_tokenizer():
    folder = models.tokenizer_folder("google-t5/t5-small")
    texts = ["Translate  this: naïve ２０４８ café", "one"]
    assert open_tokenizer(folder / "spiece.model").encode(texts) == open_tokenizer(folder).encode(texts)


def test_a_token_that_takes_the_place_of_a_piece_keeps_its_saved_id(tmp_path):
    shutil.copy(models.tokenizer_folder("google-t5/t5-small") / "spiece.model", tmp_path / "tokenizer.model")
    config = {"added_tokens_decoder": {"31999": {"content": "<|im_end|>", "special": True}}, "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = open_tokenizer(tmp_path)
    assert (tokenizer.encode(["<|im_end|>"]), tokenizer.eos_id, tokenizer.size) == ([[31999]], 31999, 32000)


def test_a_saved_truncation_or_padding_is_ignored(tmp_path, smol):
    saved = json.loads((models.tokenizer_folder() / "tokenizer.json").read_text())
    saved["truncation"] = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "20B_tokenizer.json").write_text(json.dumps(saved))
    assert open_tokenizer(tmp_path / "20B_tokenizer.json").encode(["a b c d"]) == smol.encode(["a b c d"])


@pytest.mark.parametrize(
    ("name", "content", "cause", "said"),
    [
        ("tokenizer.json", b'{"version": "1.0", "model": {"vo', "checkpoint-corrupt", "cut short"),
        ("tokenizer.json", b"[]", "checkpoint-corrupt", "not a tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "checkpoint-corrupt", "LFS"),
        ("tokenizer.json", b'{"model": {"type": "Future"}, "added_tokens": 3}', None, "cannot load"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", None, "--tokenizer"),
        ("tokenizer.model", b"", None, "--tokenizer"),
        ("merges.txt", b"a b\n", "checkpoint-corrupt", "vocab.json"),
        ("README.md", b"", None, "--tokenizer"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Unreadable, match=said) as raised:
        open_tokenizer(tmp_path)
    assert raised.value.cause == cause


def test_tokenizers_0_gives_the_same_ids(smol):
    program = """
import json, pathlib, sys, tokenizers
sys.path += sys.argv[3:]
from dryfit.readers.tokenizer.tokenizer import open_tokenizer
grown = open_tokenizer(pathlib.Path(sys.argv[1])).with_tokens(["<a>"])
print(json.dumps([tokenizers.__version__[:2], grown.encode([sys.argv[2]]), grown.size, grown.decode([1, 49152])]))
"""
    text = "<|im_start|>2048 个 token<a>"
    run = subprocess.run(
        [envs.python("trl"), "-c", program, models.tokenizer_folder(), text, *sys.path],
        capture_output=True,
    )
    assert json.loads(run.stdout or "0") == [
        "0.",
        smol.with_tokens(["<a>"]).encode([text]),
        49153,
        "<|im_start|><a>",
    ], run.stderr
