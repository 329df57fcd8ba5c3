from pathlib import Path

from _moved import moved

moved(__name__, "flatlm.common.hub")


def is_cached(name: str) -> bool:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").is_dir()
