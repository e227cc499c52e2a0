"""A loop that raises on one record, in the forms that scripts have."""

import json
import random

import pytest

from dryfit.probe.rehearsal.loop_records import find

START = """
import json
from pathlib import Path

def encode(record):
    return [turn["text"].strip() for turn in record["turns"]]

class Holder:
    pass

path = str(Path(__file__).with_name("data.jsonl"))
self = Holder()
self.data = records = [json.loads(line) for line in open(path) if line.strip()]
splits = {"train": records}
"""
LISTED = (
    "for record in records:\n    encode(record)",
    "rows = [encode(record) for record in self.data]",
    "rows = list(map(encode, splits['train']))",
    "for name in ('train', 'train'):\n    for n, record in enumerate(splits[name], 1):\n        encode(record)",
    "for i in range(len(records)):\n    encode(dict(records[i]))",
    "for record, _ in zip(records, records):\n    for turn in record['turns']:\n        turn['text'].strip()",
)
READ = (
    "rows = list(map(encode, [json.loads(line) for line in open(path) if line.strip()]))",
    "with open(path) as file:\n    for line in file:\n        line.strip() and encode(json.loads(line))",
    "for line in Path(path).read_text().split('\\n'):\n    line and encode(json.loads(line))",
)


def raised(folder, code, bad=0):
    turns = [[{"text": None if n == bad else f"Turn {n}.{m}"} for m in range(4)] for n in range(30)]
    (folder / "data.jsonl").write_text("\n\n".join(json.dumps({"turns": each}) for each in turns))
    (folder / "train.py").write_text(START + code)
    with pytest.raises(AttributeError) as caught:
        exec(compile(START + code, folder / "train.py", "exec"), {"__file__": str(folder / "train.py")})
    return find(caught.value)


@pytest.mark.parametrize("code", LISTED + READ)
def test_the_record_is_found(tmp_path, code):
    bad = random.Random(code).randrange(30)
    found = raised(tmp_path, code, bad)
    assert (found.at, found.file) == (bad, str(tmp_path / "data.jsonl") if code in READ else None)


@pytest.mark.parametrize("code", ["for name in ['q_proj', 'k_proj', 'v_proj']:\n    name.weight", "records.shuffle()"])
def test_other_errors_name_no_record(tmp_path, code):
    assert raised(tmp_path, code) is None
