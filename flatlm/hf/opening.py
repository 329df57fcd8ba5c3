"""Opens a Transformers folder, a hub id, PEFT's adapters, an export with a modelling file, or an average of models."""

import dataclasses
import functools
from pathlib import Path

from torch import Tensor

from flatlm.common import hub
from flatlm.common.errors import UserError
from flatlm.hf import stock, wrapper
from flatlm.hf.hf_folder import Stored, open_stored
from flatlm.models.building import model_config, refuse_untrusted, stored_shapes
from flatlm.models.checkpoint import NOTES
from flatlm.models.probe import refuse_changed_export
from flatlm.posttrain import lora
from flatlm.tokenizer import load_tokenizer
from pretrained import Pretrained, Trust, open_model


def open_folder(name: str, trust_code: Trust = False, as_theirs: bool = False) -> Pretrained:
    """Open a model as model.py's Transformer if possible. Otherwise, or with `as_theirs`, use Transformers' class."""
    stored = open_stored(name)
    is_reward_model = stored.is_classifier or "score_token_id" in hub.read_json(name, NOTES)
    if stored.is_whole and "flatlm" in stored.config_json:
        return dataclasses.replace(open_fork(stored, trust_code), is_reward_model=is_reward_model)
    tokenizer, ours = stored.tokenizer, None if as_theirs else stock.read_config(stored)
    config = ours or dataclasses.replace(wrapper.to_model_config(stored.settings), init_from=name)
    if stored.is_classifier and not ours and not stock.classifier_name(config):
        cause = "its architecture biases, scales or caps the logits"  # So no row of the head can hold the score.
        raise UserError(f"{name} cannot be opened as a reward model, as {cause}. Use it as the reward `classifier`")
    read = functools.partial(stock.read_weight, stored, config) if ours else wrapper.read_weight(stored, config)
    model = Pretrained(name, config, tokenizer, read, stored=stored, is_reward_model=is_reward_model)
    model.adapters = functools.cache(lambda: stock.import_adapters(stored.adapters(), config))
    model.has_head = stored.has_head
    return model


def open_fork(stored: Stored, trust_code: Trust) -> Pretrained:
    """Open an export with a modelling file, which holds our own config and weights, and the files of custom layers."""
    config = model_config(stored.config_json["flatlm"])
    for slot, name in config.named_layers.items():
        if name.startswith("."):  # a file in the export
            if not Path(stored.name).is_dir():
                raise UserError(f"{stored.name} includes code, which is never run from the hub. Download it first")
            setattr(config, slot, str(Path(stored.name, name[1:].replace(":", ".py:"))))
    refuse_untrusted(stored.name, config, trust_code)
    refuse_changed_export(stored.config_json["probe_logits"], config)
    tensors = stored.extras | {key.removeprefix("model."): read for key, read in stored.readers().items()}
    tokenizer, adapters = load_tokenizer(stored.name), functools.cache(stored.adapters)
    return Pretrained(stored.name, config, tokenizer, lambda name: tensors[name](), adapters=adapters)


def open_average(names: str | list[str], weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    """Open one model, or the uniform average of several, with the config and tokenizer of the last.

    Weights are read a tensor at a time, so any number of models fit in memory.
    """
    names = [names] if isinstance(names, str) else names
    *others, last = models = [open_model(name, weights, trust_code) for name in names]
    for name, model in zip(names, others, strict=False):
        found, expected = stored_shapes(model.config), stored_shapes(last.config)
        if key := next((key for key in expected | found if found.get(key) != expected.get(key)), None):
            shapes = f"{found.get(key, 'absent')} in {name}, but {expected.get(key, 'absent')} in {names[-1]}"
            raise UserError(f"only models with the same tensors can be averaged, and {key} is {shapes}")
        if model.tokenizer.backend.get_vocab() != last.tokenizer.backend.get_vocab():
            raise UserError(f"{name} and {names[-1]} have different vocabularies, so they cannot be averaged")

    def read(name: str) -> Tensor:
        if not (value := last.read(name)).is_floating_point():  # An integer buffer, such as a counter, is kept.
            return value
        return sum((model.weight(name, value.shape).float() for model in others), value.float()) / len(models)

    def adapters() -> lora.Adapters:
        total = lora.summed(*(model.adapters() for model in models))
        return {name: (down, up / len(models)) for name, (down, up) in total.items()}

    average = dataclasses.replace(last, name=" + ".join(names), read=read, adapters=adapters, stored=None, base=None)
    return dataclasses.replace(average, averaged=len(models)) if others else last
