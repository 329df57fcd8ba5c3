"""A model that no stock class computes: its weights under our names, its layers' files, and a modelling file."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from config import ModelConfig
from flatlm.common import named
from flatlm.common.errors import UserError
from flatlm.common.files import ROOT, write_text
from flatlm.models.building import STANDARD
from flatlm.models.probe_logits import probe_logits
from flatlm.models.sampling import decodes_exactly

IMPORT = re.compile(r"^(\s*)(?:from \.?(\w+) import|(?:from \. )?import (\w+)(?: as (\w+))?\b(?![.,]))", re.MULTILINE)
MODELLING = '''"""This model runs on flatlm, which must be installed."""

from flatlm.hf import fork
{imports}

class FlatlmConfig(fork.Config):
    model_type = "flatlm"


class FlatlmForCausalLM(fork.CausalLM):
    config_class = FlatlmConfig
'''


def copy_code(file: Path, folder: Path, copied: dict[str, Path]) -> None:
    """With the files beside it that it imports. Those imports turn relative, for Transformers loads a package."""
    if copied.setdefault(file.stem, file) != file or not file.stem.isidentifier():
        raise UserError(f"Transformers cannot import {file}, whose name is taken or is no Python name. Rename it")
    if (target := folder / file.name).exists():
        return
    target.touch()

    def relative(found: re.Match[str]) -> str:
        indent, source, module, alias = found.groups()
        beside = file.with_name(f"{source or module}.py")
        if not beside.exists() or (ROOT / beside.name).exists():  # model.py and its like come with flatlm
            return found[0]
        copy_code(beside, folder, copied)
        return f"{indent}from .{source} import" if source else f"{indent}from . import {module} as {alias or module}"

    write_text(target, IMPORT.sub(relative, file.read_text(encoding="utf-8-sig")))


def write_code(folder: Path, config: ModelConfig) -> dict[str, Any]:
    """Returns the settings for config.json."""
    settings = dataclasses.asdict(dataclasses.replace(config, init_from=None, activation_checkpointing=False))
    copied: dict[str, Path] = {"modeling_flatlm": folder}
    for slot in STANDARD:
        if file := named.file_of(getattr(config, slot)):
            copy_code(file, folder, copied)
            settings[slot] = f".{file.stem}:{getattr(config, slot).rpartition(':')[2]}"
    # Transformers finds the files that it must fetch by these lines.
    imports = "".join(f"from .{stem} import __name__ as _\n" for stem in list(copied)[1:])
    write_text(folder / "modeling_flatlm.py", MODELLING.format(imports=imports))
    return {
        "model_type": "flatlm",
        "architectures": ["FlatlmForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_flatlm.FlatlmConfig",
            "AutoModelForCausalLM": "modeling_flatlm.FlatlmForCausalLM",
        },
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layers,
        "max_position_embeddings": config.context,
        "tie_word_embeddings": False,  # a tied model has no head of its own here
        "use_cache": decodes_exactly(config, "padded"),  # a layer may see earlier tokens without attention
        "flatlm": settings,
        "probe_logits": probe_logits(config),
    }
