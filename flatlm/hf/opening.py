"""Opens a Transformers folder, a hub id, PEFT's adapters or an export of a fork."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from flatlm.common import hub
from flatlm.common.errors import UserError
from flatlm.hf import from_hf, to_hf, wrapper
from flatlm.hf.hf_folder import Stored, open_stored
from flatlm.models.building import model_config, refuse_untrusted
from flatlm.models.probe_logits import refuse_changed_export
from flatlm.tokenizer import load_tokenizer
from pretrained import Pretrained, Trust


def open_transformers(stored: Stored, as_theirs: bool = False) -> Pretrained:
    """As our own model where model.py expresses it, or else as Transformers' class."""
    tokenizer, read = stored.tokenizer, None
    if not as_theirs:
        with contextlib.suppress(from_hf.InexpressibleError):
            config, family = from_hf.read_config(stored)
            read = from_hf.read_weight(stored, family, config)
    if not read:
        config = dataclasses.replace(wrapper.describe(wrapper.settings_of(stored)), init_from=stored.name)
        read = wrapper.read_weight(stored, config)
        if stored.is_classifier and not to_hf.classifier_name(config):
            raise UserError(
                f"{stored.name} cannot be opened: its family biases, scales or caps its logits, so no row of the "
                "head gives its score. The reward `classifier` can still use it"
            )
    model = Pretrained(stored.name, config, tokenizer, read, stored=stored)
    model.adapters = functools.cache(lambda: to_hf.import_adapters(stored.adapters(), config))
    model.is_reward_model, model.has_head = stored.is_reward_model, stored.has_head
    return model


def open_fork(stored: Stored, trust_code: Trust) -> Pretrained:
    """Open an export with a modelling file, which holds our own config and weights, and the files of custom layers."""
    config = model_config(stored.config_json["flatlm"])
    for slot, name in config.named_layers.items():
        if name.startswith("."):  # a file in the export
            if not Path(stored.name).is_dir():
                raise UserError(f"{stored.name} has code of its own. Download it to a folder, and give that folder")
            setattr(config, slot, str(Path(stored.name, name[1:].replace(":", ".py:"))))
    refuse_untrusted(stored.name, config, trust_code)
    refuse_changed_export(stored.config_json["probe_logits"], config)
    tensors = stored.extras | {key.removeprefix("model."): read for key, read in stored.readers().items()}
    model = Pretrained(stored.name, config, load_tokenizer(stored.name), lambda name: tensors[name]())
    model.adapters, model.is_reward_model = functools.cache(stored.adapters), stored.is_reward_model
    return model


def open_folder(name: str, trust_code: Trust) -> Pretrained:
    stored = open_stored(name)
    is_fork = "flatlm" in hub.read_json(stored.name, "config.json")
    return open_fork(stored, trust_code) if is_fork else open_transformers(stored)
