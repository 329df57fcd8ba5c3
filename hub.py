"""Finds a model's files in a folder or on the Hugging Face hub. A file that was fetched once needs no network."""

import json
from pathlib import Path
from typing import Any

from console import UserError, first_line


def find_file(name: str | Path, file: str) -> Path | None:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).exists() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if known := try_to_load_from_cache(str(name), file):
            return Path(known) if isinstance(known, str) else None  # the cache also remembers what is absent
        return Path(hf_hub_download(str(name), file))
    except Exception as error:  # the hub, the HTTP client and the network each have their own
        is_absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError)
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", 0)
        is_offline = is_cached(str(name)) and status != 429 and status < 500  # then what was fetched is all there is
        if is_absent or (is_offline and not file.endswith(".safetensors")):
            return None
        raise UserError(
            f"{name} is not a folder, and the hub did not give it ({first_line(error)}). "
            "Check the name, the network and your login"
        ) from None


def is_cached(name: str) -> bool:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").is_dir()


def read_json(name: str | Path, file: str) -> dict[str, Any]:
    """The file's content, or nothing if the model has no such file."""
    path = find_file(name, file)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fetch or write it again") from None
