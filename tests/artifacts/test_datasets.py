import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import pytest

from dryfit.artifacts.datasets import find_files
from dryfit.errors import Unreadable

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/part-*}
  - {split: test, path: [en/held.jsonl]}
- config_name: zh
  default: true
  data_dir: zh
---
"""


def tree(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(CARD if name == "README.md" and "en/" in names else "{}")
    return root


def found(name, cwd, root, **options):
    return " ".join(path.relative_to(root).as_posix() for path in find_files(name, cwd, **options))


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("a.jsonl b.json notes.txt README.md dataset_info.json .cache/c.json", {}, "a.jsonl b.json"),
        ("train.jsonl my_dev.jsonl restrain.jsonl", {}, "train.jsonl"),
        ("train.jsonl my_dev.jsonl", {"split": "validation"}, "my_dev.jsonl"),
        ("train/a.csv train/test.csv test/b.csv", {"split": "train[:10%]"}, "train/a.csv train/test.csv"),
        (
            "data/train_sft-00000-of-00001.parquet data/test-00000-of-00001.parquet",
            {"split": "train_sft"},
            "data/train_sft-00000-of-00001.parquet",
        ),
        (
            "dataset_dict.json train/data-00000-of-00001.arrow train/cache-1.arrow train/state.json",
            {},
            "train/data-00000-of-00001.arrow",
        ),
        ("README.md en/part-0.jsonl en/held.jsonl zh/a.jsonl", {}, "zh/a.jsonl"),
        ("README.md en/part-0.jsonl en/held.jsonl zh/a.jsonl", {"subset": "en", "split": "test"}, "en/held.jsonl"),
    ],
)
def test_a_folder_is_split_as_datasets_splits_it(tmp_path, names, options, expected):
    assert found(".", tree(tmp_path, names), tmp_path, **options) == expected


def test_a_pattern_in_a_folder_with_brackets(tmp_path):
    root = tree(tmp_path / "[v2]", "d/b.jsonl d/a.jsonl d/c.csv")
    assert found("d/*.jsonl", root, root) == "d/a.jsonl d/b.jsonl"


@pytest.mark.parametrize(
    ("names", "options", "said", "cause"),
    [
        ("train.jsonl", {"split": "test"}, "no split `test`; it has: train", "dataset-not-found"),
        ("README.md en/part-0.jsonl", {"subset": "fr"}, "no subset `fr`; it has: en, zh", "dataset-not-found"),
        ("README.md", {}, "holds no JSON", "dataset-not-found"),
        ("cat.png", {}, "holds no JSON", None),
        ("set.py a.jsonl", {}, "loaded by a script", None),
    ],
)
def test_what_is_missing_is_named(tmp_path, names, options, said, cause):
    tree(tmp_path / "set", names)
    with pytest.raises(Unreadable, match=said) as raised:
        find_files("set", tmp_path, **options)
    assert raised.value.cause == cause


def test_a_hub_id_is_read_from_the_cache_and_skipped_without_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    snapshot = tree(tmp_path / "datasets--org--chats" / "snapshots" / "main", "data/train-00000-of-00001.parquet")
    assert found("org/chats", tmp_path, snapshot) == "data/train-00000-of-00001.parquet"
    for name, split in (("org/chats", "test"), ("org/other", "train")):
        with pytest.raises(Unreadable) as raised:
            find_files(name, tmp_path, split=split)
        assert raised.value.cause is None


class Hub(BaseHTTPRequestHandler):
    """The two requests that dryfit makes of a hub."""

    FILES: ClassVar = {"train.jsonl": b'{"text": "a"}\n', "test.jsonl": b"too large"}

    def do_GET(self):
        sizes = {"train.jsonl": 14, "test.jsonl": 50 << 30}
        listing = {"id": "org/chats", "siblings": [{"rfilename": name, "size": size} for name, size in sizes.items()]}
        body = json.dumps(listing).encode() if "/api/" in self.path else self.FILES[self.path.rpartition("/")[2]]
        self.send_response(200)
        for name, value in (("Content-Length", len(body)), ("ETag", '"abc"'), ("X-Repo-Commit", "0" * 40)):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


ASK = """
import pathlib
from dryfit.artifacts.datasets import find_files
print(*(path.read_text() for path in find_files("org/chats", pathlib.Path())))
find_files("org/chats", pathlib.Path(), split="test")
"""


def test_one_split_is_downloaded_from_the_hub_unless_it_is_large(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        run = subprocess.run([sys.executable, "-c", ASK], cwd=tmp_path, env=variables, capture_output=True, text=True)
        server.shutdown()
    assert run.stdout.strip() == '{"text": "a"}', run.stderr
    assert "org/chats is 50 GiB and not in the cache" in run.stderr
