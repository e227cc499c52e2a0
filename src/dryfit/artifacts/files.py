"""The files of a model or data set, wherever they are: a folder, a hub's cache, or the Hugging Face hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from dryfit.errors import Unreadable
from dryfit.text import Text

Kind = Literal["model", "dataset"]

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}(/[A-Za-z0-9][\w.-]{0,95})?", re.ASCII)  # the hub's own limit
HUB_TIMEOUT = 5  # seconds to wait for the hub's first answer
MAX_ENTRIES = 200_000  # in a data set's folder
LFS_POINTER = b"version https://git-lfs"
_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_offline = ContextVar("offline", default=False)
_LOCAL_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".pdparams", ".ckpt", ".json", ".jsonl", ".csv", ".parquet")


@dataclass(frozen=True)
class Files:
    """`folder` holds what is on this machine. With a `repo`, the rest is asked of the hub when it is needed."""

    label: str
    folder: Path | None
    repo: str | None = None
    revision: str | None = None
    kind: Kind = "model"
    only: str | None = None  # the job named this one file of the folder

    def names(self) -> list[str]:
        """Paths inside it, with forward slashes. A model's subfolders are other models, and are left out."""
        if self.only:
            return [self.only]
        if self.repo and not (self.kind == "model" and self.folder) and self.listing is not None:
            return self.listing
        if self.folder is None:
            return []
        names: list[str] = []
        for visited, (parent, _, files) in enumerate(os.walk(self.folder)):  # which passes over unreadable folders
            names += (Path(parent, name).relative_to(self.folder).as_posix() for name in files)
            if self.kind == "model":
                break
            if visited + len(names) > MAX_ENTRIES:
                raise Unreadable(
                    Text(
                        f"{self.label} holds over {MAX_ENTRIES:,} files and folders; name the data's own folder",
                        f"{self.label} 中的文件和目录超过 {MAX_ENTRIES:,} 个；请指定数据自己所在的目录",
                    )
                )
        return sorted(names)

    def local(self, name: str) -> Path | None:
        return self.folder / name if self.folder and (self.folder / name).is_file() else None

    def path(self, name: str) -> Path | None:
        """The file, downloaded if need be. Never call this for weights."""
        if (path := self.local(name)) or not self.repo or self._known_absent(name):
            return path
        if self.listing is None or name not in self.listing:
            return None
        from huggingface_hub import hf_hub_download

        with asking_hub(self.repo):
            return Path(hf_hub_download(self.repo, name, revision=self.revision, repo_type=self.kind))

    def download_size(self, names: Sequence[str]) -> int:
        wanted = set(names)
        files = _repo_files(self.repo or "", self.revision, self.kind, sizes=True)
        return sum(file.size or 0 for file in files if file.rfilename in wanted)

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.path(name)
        return None if path is None else read_json(path)

    @cached_property
    def listing(self) -> list[str] | None:
        """What the hub holds. None if it does not answer and the cache has to do."""
        try:
            return sorted(file.rfilename for file in _repo_files(self.repo or "", self.revision, self.kind))
        except Unreadable:
            if self.folder is None:
                raise
            return None

    def _known_absent(self, name: str) -> bool:
        """The cache records the files that the hub was asked for and does not have."""
        return self.folder is not None and (self.folder.parents[1] / ".no_exist" / self.folder.name / name).exists()


def open_files(
    name: str,
    cwd: Path,
    *,
    hub: str | None = "huggingface",
    revision: str | None = None,
    kind: Kind = "model",
    exported: Mapping[str, str] | None = None,
) -> Files:
    """Resolve a name as the frameworks do: a path if it exists, else a hub id.

    `exported` are the job's own variables. A cache that they name is tried before this machine's usual one.
    """
    path = cwd / os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return Files(name, path, kind=kind)
    if os.path.isfile(path):  # noqa: PTH113
        return Files(name, path.parent, kind=kind, only=path.name)
    missing = Text(f"{name} does not exist (looked in {cwd})", f"{name} 不存在（查找目录：{cwd}）")
    if hub is None or not HUB_ID.fullmatch(name) or name.lower().endswith(_LOCAL_SUFFIXES):
        raise Unreadable(missing, f"{kind}-not-found", name)
    environs = ({**os.environ, **(exported or {})}, os.environ)
    if folder := _first_folder(cwd, (path for env in environs for path in _other_caches(name, hub, kind, env))):
        return Files(name, folder, kind=kind)
    snapshot = _first_folder(cwd, (_snapshot(cwd / _hub_cache(env), name, revision, kind) for env in environs))
    files = Files(name, snapshot, name, revision, kind)
    if files.folder is None:
        try:
            files.names()
        except Unreadable as error:
            # With `data/` here, `data/train` was meant as a path, and the hub has not said otherwise.
            if "/" in name and (cwd / name).parent.is_dir():
                raise Unreadable(missing, f"{kind}-not-found", name) from error
            if hub == "huggingface":
                raise
            raise Unreadable(
                Text(
                    f"{name} is neither a folder nor in the {hub} cache; download it, or name its folder",
                    f"{name} 既不是目录，也不在 {hub} 缓存中；请先下载，或改用其目录",
                )
            ) from error
    return files


def read_source(path: Path) -> str:
    """A small text file, such as a program's source. Empty where it is not on this machine."""
    return path.read_text("utf-8", "replace") if os.path.isfile(path) else ""  # noqa: PTH113 (never raises)


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file, which its library reads with `json.load`."""
    refuse_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        message = Text(f"{path.name} is not valid JSON: {error}", f"{path.name} 不是有效的 JSON：{error}")
        raise Unreadable(message, "checkpoint-corrupt", str(path)) from error
    if not isinstance(content, dict):
        message = Text(f"{path.name} does not hold a JSON object", f"{path.name} 的内容不是 JSON 对象")
        raise Unreadable(message, "checkpoint-corrupt", str(path))
    return content


def refuse_pointer(path: Path, cause: str = "checkpoint-corrupt") -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            message = Text(
                f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                f"{path.name} 只是 Git LFS 指针，并非文件本身；请在其目录中运行 `git lfs pull`",
            )
            raise Unreadable(message, cause, str(path))


def _first_folder(cwd: Path, paths: Iterable[Path]) -> Path | None:
    return next((cwd / path for path in paths if os.path.isdir(cwd / path)), None)  # noqa: PTH112 (never raises)


def _hub_cache(env: Mapping[str, str]) -> str:
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return os.path.expanduser(cache)  # noqa: PTH111 (Path's raises for an unknown user)


def _snapshot(cache: Path, repo: str, revision: str | None, kind: Kind) -> Path:
    """The cache's documented layout, read directly: importing huggingface_hub costs a third of a small check."""
    root = cache / f"{kind}s--{repo.replace('/', '--')}"
    return root / "snapshots" / (read_source(root / "refs" / (revision or "main")).strip() or revision or "main")


def _other_caches(repo: str, hub: str, kind: Kind, env: Mapping[str, str]) -> Iterator[Path]:
    if hub == "paddle":
        yield Path(env.get("PPNLP_HOME") or Path.home() / ".paddlenlp") / "models" / repo
    elif hub == "modelscope":
        root = Path(env.get("MODELSCOPE_CACHE") or Path.home() / ".cache" / "modelscope")
        layouts = (f"hub/{kind}s", f"{kind}s", "hub", ".")  # it moved between releases
        yield from (root / layout / name for layout in layouts for name in (repo, repo.replace(".", "___")))


def _repo_files(repo: str, revision: str | None, kind: Kind, sizes: bool = False) -> list[Any]:
    if _offline.get() or any(os.environ.get(name, "").lower() in ("1", "on", "yes", "true") for name in _OFFLINE):
        raise Unreadable(
            Text(f"{repo} is not in the cache, and the hub is switched off", f"{repo} 不在缓存中，且已设为离线模式")
        )
    from huggingface_hub import HfApi

    with asking_hub(repo, kind):
        info = HfApi().repo_info(repo, revision=revision, repo_type=kind, timeout=HUB_TIMEOUT, files_metadata=sizes)
        return list(getattr(info, "siblings", None) or ())


@contextmanager
def offline() -> Iterator[None]:
    """Leave the hub alone, as for a command that was found in somebody else's report."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


@contextmanager
def asking_hub(repo: str, kind: Kind = "model") -> Iterator[None]:
    from huggingface_hub import utils

    utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        yield
    except Exception as error:  # its HTTP client, and so its errors, differ from release to release
        response = getattr(error, "response", None)
        # To a caller without a token the hub says the same of a private repository as of none.
        if type(error).__name__ == "RepositoryNotFoundError" and getattr(response, "status_code", None) == 404:
            message = Text(f"{repo} is neither a folder nor on the hub", f"{repo} 既不是目录，也不在 Hub 上")
            raise Unreadable(message, f"{kind}-not-found") from error
        raise Unreadable(
            Text(
                f"{repo} is not in the cache and the hub did not give it ({type(error).__name__}); "
                "check the name, log in, or download it",
                f"{repo} 不在缓存中，Hub 也未返回它（{type(error).__name__}）；请检查名称、登录或先行下载",
            )
        ) from error
