"""Finds a model's files in a folder or on the Hugging Face hub, where a name is `owner/name` or `owner/name@revision`.

One name is one commit. It is resolved once, and a run stores the result, so that a config, a tokenizer and weights
never come from different commits. A file is absent when that commit's list of files lacks it, never because a
request failed. A file that was fetched once needs no network.
"""

import contextlib
import fnmatch
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flatlm.common import network
from flatlm.common.errors import UserError, first_line

_commits: dict[str, str] = {}  # by names such as models/owner/name@main


def pinned() -> dict[str, str]:
    """The commit of each name that this process has used, for a run to store."""
    return dict(_commits)


def pin(commits: dict[str, str]) -> None:
    _commits.update(commits)


def limit_stalls(request: Any) -> None:
    """huggingface_hub's API calls have no timeout, and most take no argument for one."""
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: limit or 2 * network.TIMEOUT for phase, limit in limits.items()}


def ask(call: Callable[[], network.Result], name: str) -> network.Result:
    """A call to the hub, through rate limits, outages and stalls."""
    from huggingface_hub import get_session

    def attempt() -> network.Result:
        hooks = get_session().event_hooks["request"]  # the session is replaced after a failed connection
        if limit_stalls not in hooks:
            hooks.append(limit_stalls)
        return call()

    return network.retried(attempt, name)


def commit_of(repo: str, revision: str | None, kind: str = "model") -> str:
    """A model that is in the cache stays at its commit, so that opening it needs no request. A dataset is looked up."""
    from huggingface_hub import HfApi, errors

    def resolve(cached: bool) -> str:
        return HfApi().resolve_revision(repo, repo_type=kind, revision=revision, local_files_only=cached).resolved

    key = f"{kind}s/{repo}@{revision or 'main'}"
    if key not in _commits and kind == "model":
        with contextlib.suppress(errors.RevisionResolutionError):
            _commits[key] = resolve(cached=True)
    if key not in _commits:
        _commits[key] = ask(lambda: resolve(cached=False), repo)
    return _commits[key]


@contextlib.contextmanager
def advice(name: str | Path, wanted: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub, the HTTP client and the network each have their own
        raise UserError(
            f"{name} is not a folder, and the hub did not give its {wanted} ({first_line(error)}). "
            "Check the name, the network and your login. If the cache holds the whole model, set HF_HUB_OFFLINE=1"
        ) from None


def locate(name: str | Path) -> tuple[str, str | None]:
    """A repository and its commit, or a folder and None: the first argument and `revision` of `from_pretrained`."""
    if (path := Path(name).expanduser()).is_dir():
        return str(path), None
    repo, _, revision = str(name).partition("@")
    with advice(name, "commit"):
        return repo, commit_of(repo, revision or None)


def snapshot(repo: str, commit: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, revision=commit, local_files_only=True, allow_patterns=[]))


def files_in(path: Path) -> list[str]:
    return sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())


def list_files(name: str | Path) -> list[str]:
    repo, commit = locate(name)
    if commit is None:
        return files_in(Path(repo))
    from huggingface_hub import errors, get_cached_repo_tree, is_offline_mode, list_repo_files, snapshot_download

    def cached() -> list[str]:
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
        return []

    def fetch() -> list[str]:
        # A download stores the list. It hides a failure if the cache has any file, and then the plain call raises it.
        snapshot_download(repo, revision=commit, allow_patterns=["*config.json"], ignore_patterns=["*/*"])
        return cached() or list_repo_files(repo, revision=commit)

    with advice(name, "list of files"):
        return cached() or (files_in(snapshot(repo, commit)) if is_offline_mode() else ask(fetch, repo))


def find_file(name: str | Path, file: str) -> Path | None:
    repo, commit = locate(name)
    if commit is None:
        return Path(repo, file) if Path(repo, file).exists() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if known := try_to_load_from_cache(repo, file, revision=commit):
        return Path(known) if isinstance(known, str) else None  # the cache also remembers what is absent
    if file not in list_files(name):
        return None
    with advice(name, file):
        return Path(ask(lambda: hf_hub_download(repo, file, revision=commit), repo))


def folder(name: str | Path, patterns: list[str]) -> Path:
    """A local folder that holds at least the model's files that match these glob patterns."""
    repo, commit = locate(name)
    if commit is None:
        return Path(repo)
    for file in list_files(name):
        if any(fnmatch.fnmatch(file, pattern) for pattern in patterns):
            find_file(name, file)
    with advice(name, " or ".join(patterns)):
        return snapshot(repo, commit)


def read_json(name: str | Path, file: str) -> dict[str, Any]:
    """The file's content, or nothing if the model has no such file."""
    path = find_file(name, file)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fetch or write it again") from None
