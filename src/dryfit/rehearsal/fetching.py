"""Downloads what the job needs from the Hugging Face hub, as the rehearsal itself is offline. Never the weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dryfit.artifacts.files import HUB_ID, Kind, asking_hub, open_files
from dryfit.errors import Unreadable
from dryfit.job.spec import Job
from dryfit.text import Text, size

MOST_BYTES = 2 << 30
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".ot", ".tflite", ".onnx")


class Repo(NamedTuple):
    kind: Kind
    name: str
    revision: str | None = None


def named_by(job: Job | None) -> Iterator[Repo]:
    if job:
        names = (job.model.source, job.model.tokenizer, *job.model.adapters)
        yield from (Repo("model", name.value, job.model.revision) for name in names if name.value)
        yield from (Repo("dataset", spec.hub_id) for spec in job.data if spec.hub_id)


def only_on_huggingface(job: Job) -> bool:
    """Whether a model that the job takes from ModelScope is not in that cache, and Hugging Face has its name."""
    if job.model.hub != "modelscope" or not job.model.source.value:
        return False
    try:
        return open_files(job.model.source.value, job.command.cwd, hub=job.model.hub).repo is not None
    except Unreadable:
        return False


def asked_for(records: Iterable[Mapping[str, Any]]) -> Iterator[Repo]:
    """A script that builds its names as it runs shows them only by running."""
    for record in records:
        if record["kind"] == "wanted":
            revision = record["revision"] if record["revision"] != "main" else None
            yield Repo(record["repo_type"], record["name"], revision)


class Fetcher:
    def __init__(self, cwd: Path) -> None:
        self.cwd = cwd
        self.tried: set[Repo] = set()
        self.problems: dict[Repo, Unreadable] = {}

    def fetch(self, repos: Iterable[Repo]) -> bool:
        """Whether anything arrived that the cache did not hold."""
        arrived = False
        for repo in dict.fromkeys(repos):
            if repo not in self.tried and HUB_ID.fullmatch(repo.name) and not os.path.exists(self.cwd / repo.name):  # noqa: PTH110
                self.tried.add(repo)
                try:
                    arrived |= self._download(repo)
                except Unreadable as error:
                    self.problems[repo] = error
        return arrived

    def _download(self, repo: Repo) -> bool:
        from huggingface_hub import HfApi

        files = open_files(repo.name, self.cwd, revision=repo.revision, kind=repo.kind)
        missing = [name for name in files.listing or () if _needed(repo.kind, name) and not files.local(name)]
        if missing and repo.kind == "dataset":
            with asking_hub(repo.name, repo.kind):
                info = HfApi().dataset_info(repo.name, revision=repo.revision, files_metadata=True)
            total = sum(file.size or 0 for file in info.siblings or () if file.rfilename in missing)
            if total > MOST_BYTES:
                command = f"hf download --repo-type dataset {repo.name}"
                raise Unreadable(
                    Text(
                        f"{repo.name} is {size(total)}, more than dryfit downloads unasked; run `{command}`",
                        f"{repo.name} 有 {size(total)}，超过 dryfit 自动下载的上限；请运行 `{command}`",
                    )
                )
        return sum(files.path(name) is not None for name in missing) > 0


def _needed(kind: Kind, name: str) -> bool:
    if kind == "dataset":
        return True
    adapter = name.startswith("adapter_model.")  # small, and PEFT will not start without it
    return adapter or (not name.endswith(_WEIGHTS) and ("/" not in name or name.endswith(".jinja")))
