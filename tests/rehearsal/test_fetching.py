"""Downloads, from a hub on loopback that holds one model and one data set."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import envs
from tests.support.models import LLAMA, tokenizer_folder

COMMIT = "1" * 40
SCRIPT = """
import sys
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

data = load_dataset("team/" + sys.argv[1], split="train")
tokenizer, model = (auto.from_pretrained("team/" + "llama") for auto in (AutoTokenizer, AutoModelForCausalLM))
model(**tokenizer(data[0]["text"], return_tensors="pt"))
model.push_to_hub("team/llama")
"""


@pytest.fixture
def hub():
    model = {path.name: path.read_bytes() for path in tokenizer_folder().glob("tokenizer*")}
    repos = {
        "llama": {**model, "config.json": json.dumps(LLAMA).encode(), "model.safetensors": b"weights"},
        "chats": {"train.jsonl": b'{"text": "a rank reads a shard"}\n'},
        "huge": {"train.jsonl": b""},
    }
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            name, *rest = self.path.partition("?")[0].partition("team/")[2].split("/")
            if self.path.startswith("/api/") and name in repos:
                listed = [{"rfilename": file, "size": 3 << 30 if name == "huge" else 9} for file in repos[name]]
                self.answer(json.dumps({"id": f"team/{name}", "sha": COMMIT, "siblings": listed}).encode())
            elif name in repos:
                self.answer(repos[name][rest[-1]])
            else:
                self.send_error(404)

        do_HEAD = do_GET

        def answer(self, body):
            self.send_response(200)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def rehearse(folder, endpoint, data):
    """In a process of its own, as huggingface_hub reads its settings when it is imported."""
    (folder / "train.py").write_text(SCRIPT)
    options = ["rehearse", "--format", "json", "--python", envs.python("trl"), "--", "python", "train.py", data]
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([sys.executable, "-m", "dryfit", *options], cwd=folder, env=variables, capture_output=True)
    return json.loads(done.stdout)


@pytest.mark.releases
def test_names_that_only_running_shows_are_fetched_without_weights(tmp_path, hub):
    report = rehearse(tmp_path, hub[0], "chats")
    assert report["verdict"] == "pass", report
    assert not [request for request in hub[1] if "safetensors" in request]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.releases
def test_a_huge_data_set_is_left_to_the_user(tmp_path, hub):
    report = rehearse(tmp_path, hub[0], "huge")
    assert report["verdict"] == "unknown"
    assert "hf download" in report["skipped"][0]["reason"]
