"""The hub as an offline rehearsal sees it: what is missing is recorded for dryfit to fetch, and nothing is sent."""

from __future__ import annotations

import os
from typing import Any

from .. import hooks, records
from .notes import around, substituted


def offline_models(hub: Any) -> None:
    def find(original: Any, path_or_repo_id: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(path_or_repo_id)
        if not os.path.exists(name):
            _want("model", name, kwargs.get("revision"))
            # What dryfit fetches goes to the usual cache, never to a folder of the job's.
            if not os.path.isdir(os.path.join(str(kwargs.get("cache_dir")), "models--" + name.replace("/", "--"))):
                kwargs["cache_dir"] = None
        return original(path_or_repo_id, *args, **kwargs)

    around(hub, "cached_files" if hasattr(hub, "cached_files") else "cached_file")(find)
    hooks.patch(hub.PushToHubMixin, "push_to_hub", lambda *args, **kwargs: substituted("upload"))


def offline_datasets(load: Any) -> None:
    @around(load, "load_dataset")
    def load_dataset(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        from huggingface_hub import snapshot_download

        try:
            return original(path, *args, **kwargs)
        except ConnectionError:  # offline, it finds only what it has prepared before, not the hub's own files
            revision = kwargs.pop("revision", None)
            _want("dataset", path, revision)
            folder = snapshot_download(path, repo_type="dataset", revision=revision, local_files_only=True)
        return original(folder, *args, **kwargs)


_wanted: set[tuple[str, str, Any]] = set()


def _want(kind: str, name: str, revision: Any) -> None:
    if (kind, name, revision) not in _wanted:
        _wanted.add((kind, name, revision))
        records.write("wanted", repo_type=kind, name=name, revision=revision)


def skip_login(module: Any) -> None:
    for name in ("login", "notebook_login", "interpreter_login"):
        hooks.patch(module, name, lambda *args, **kwargs: substituted("upload"))


def skip_git_push(module: Any) -> None:
    """Before huggingface_hub 1.0, a script could upload through a clone of its repository."""
    for name in ("push_to_hub", "git_push"):
        hooks.patch(module.Repository, name, lambda *args, **kwargs: substituted("upload"))


def skip_modelscope_check(module: Any) -> None:
    """A framework may ask ModelScope about a local model too, and retry for minutes."""
    hooks.patch(module, "check_local_model_is_latest", lambda *args, **kwargs: None)
