"""Find a model's files in a local folder or on the Hugging Face hub, as `owner/name` or `owner/name@revision`.

Each name is resolved to a commit once, and the run stores that commit, so the config, tokenizer and weights never come
from different commits. A file counts as absent only if the commit's file list lacks it, never because a request failed.
A file that has been downloaded once needs no network.
"""

import contextlib
import fnmatch
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flatlm.common import files
from flatlm.common.errors import UnreachableError, UserError, first_line

_commits: dict[str, str] = {}  # commit hashes, under keys such as models/owner/name@main


def pinned() -> dict[str, str]:
    """Return the commit of each name that this process has used, for a run to store."""
    return dict(_commits)


def pin(commits: dict[str, str]) -> None:
    _commits.update(commits)


def ask(call: Callable[[], Any], name: str | Path, kind: str = "model") -> Any:
    """Run a hub request about a model or a dataset, retrying after rate limits, outages and stalled connections."""
    from huggingface_hub import get_session

    from flatlm.common import network  # imported late, because a run on local files does not need it

    def attempt() -> Any:
        hooks = get_session().event_hooks["request"]  # the session is replaced after a failed connection
        if network.limit_stalls not in hooks:
            hooks.append(network.limit_stalls)
        return call()

    try:
        return network.retried(attempt, str(name))
    except Exception as error:  # `datasets`, the hub client and the HTTP client each raise their own types
        if kind == "dataset":
            raise UnreachableError(str(name), error) from error
        raise UserError(
            f"{name} is not a folder, and it could not be downloaded from the hub ({first_line(error)}). Check the "
            "name, the network and your login. If the whole model is already cached, set HF_HUB_OFFLINE=1"
        ) from None


def commit_of(repo: str, revision: str | None, kind: str = "model") -> str:
    """Resolve a revision to a commit. A cached model keeps its commit with no request; a dataset asks the hub."""
    from huggingface_hub import HfApi, errors

    def resolve(cached: bool) -> str:
        return HfApi().resolve_revision(repo, repo_type=kind, revision=revision, local_files_only=cached).resolved

    key = f"{kind}s/{repo}@{revision or 'main'}"
    if key not in _commits and kind == "model":
        with contextlib.suppress(errors.RevisionResolutionError, errors.HFValidationError):
            _commits[key] = resolve(cached=True)
    if key not in _commits:
        _commits[key] = ask(lambda: resolve(cached=False), repo, kind)
    return _commits[key]


def locate(name: str | Path) -> tuple[str, str | None]:
    """Return a repository and its commit, or a folder and None, as `from_pretrained` takes them."""
    if (path := Path(name).expanduser()).is_dir():
        return str(path), None
    repo, _, revision = str(name).partition("@")
    return repo, commit_of(repo, revision or None)


def list_files(repo: str, commit: str) -> list[str]:
    from huggingface_hub import errors, get_cached_repo_tree, is_offline_mode, list_repo_files, snapshot_download

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    # snapshot_download caches the file list. It hides a failure if any file is cached; list_repo_files then raises it.
    root = Path(snapshot_download(repo, revision=commit, allow_patterns=["*config.json"], ignore_patterns=["*/*"]))
    if is_offline_mode():
        return [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
    return list_repo_files(repo, revision=commit)


def find_file(name: str | Path, file: str) -> Path | None:
    repo, commit = locate(name)
    if commit is None:
        return Path(repo, file) if Path(repo, file).exists() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if known := try_to_load_from_cache(repo, file, revision=commit):
        return Path(known) if isinstance(known, str) else None  # the cache also remembers what is absent
    if file not in ask(lambda: list_files(repo, commit), name):
        return None
    return Path(ask(lambda: hf_hub_download(repo, file, revision=commit), name))


def folder(name: str | Path, patterns: list[str]) -> Path:
    """Return a local folder that holds at least the model's files that match these glob patterns."""
    repo, commit = locate(name)
    if commit is None:
        return Path(repo)
    from huggingface_hub import snapshot_download

    for file in ask(lambda: list_files(repo, commit), name):
        if any(fnmatch.fnmatch(file, pattern) for pattern in patterns):
            find_file(name, file)
    return Path(ask(lambda: snapshot_download(repo, revision=commit, local_files_only=True, allow_patterns=[]), name))


def read_json(name: str | Path, file: str) -> dict[str, Any]:
    """Return the parsed contents of one of the model's JSON files, or {} if the model has no such file."""
    return files.read_json(find_file(name, file), "Download or save it again")
