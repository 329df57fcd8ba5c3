"""A model as Transformers or PEFT stores it, in a folder or on the hub. No pickle or code of its is opened."""

import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flatlm.common.errors import UserError, first_line
from flatlm.common.hub import find_file, read_json
from flatlm.models.checkpoint import lazy_tensors
from flatlm.posttrain.lora import import_peft
from flatlm.tokenizer import Tokenizer, load_tokenizer

Readers = dict[str, Callable[[], Tensor]]
NAMES_CODE = ("auto_map", "implementation")  # the endings of settings that could fetch a class or a kernel


def weight_files(name: str) -> list[Path]:
    if single := find_file(name, "model.safetensors"):
        return [single]
    shards = sorted(set(read_json(name, "model.safetensors.index.json").get("weight_map", {}).values()))
    files = []
    for shard in shards or ["model.safetensors"]:
        if not (path := find_file(name, shard)):
            advice = "Only safetensors weights are opened, never pickles: fetch it, or convert it with Transformers"
            raise UserError(f"{name} lacks {shard}. {advice}")
        files.append(path)
    return files


def without_code(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not (key.endswith(NAMES_CODE) or key.startswith("_"))}
    return {
        key: without_code(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in kept.items()
    }


def their_config(settings: dict[str, Any]) -> Any:
    """A config.json as Transformers reads it, with its defaults filled in."""
    import transformers

    family = settings.get("model_type")
    if family == "mistral" and "layer_types" in settings:  # as AutoConfig does
        family = "ministral"
    if family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"Transformers has no {family} model, and a model's own code is never run. Upgrade Transformers"
        )
    if settings.get("quantization_config"):
        raise UserError("this model has a quantization_config, and cannot be trained. Use its unquantized weights")
    kind = transformers.CONFIG_MAPPING[family]
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or settings.get("is_encoder_decoder"):
        raise UserError(f"a {family} model is not a causal language model")
    try:
        return kind.from_dict(copy.deepcopy(without_code(settings)) | {"model_type": family})
    except Exception as error:  # each family validates in its own way
        raise UserError(f"Transformers refuses this config.json ({first_line(error.__cause__ or error)})") from None


class Stored:
    """Each part is fetched when it is first asked for."""

    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        if "model_type" not in (settings := read_json(self.name, "config.json")):
            raise UserError(f"{self.name} is not a run, a checkpoint or a Transformers model")
        return settings

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        their_config(self.settings)  # AutoTokenizer reads it too, and would be blamed for its faults
        return load_tokenizer(self.name)

    def readers(self) -> Readers:
        return {key: read for file in weight_files(self.name) for key, read in lazy_tensors(file).items()}

    @functools.cached_property
    def tensors(self) -> Readers:
        """Some files leave out the first part of each name."""
        found = self.readers()
        return {f"{prefix}{key}": read for prefix in ("transformer.", "model.", "") for key, read in found.items()}

    def load(self, dtype: torch.dtype | str = torch.float32) -> Any:
        """As Transformers' own class."""
        import transformers

        transformers.logging.disable_progress_bar()
        folder = weight_files(self.name)[0].parent
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        try:
            config = their_config(self.settings)
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=config, dtype=dtype, **options
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Transformers cannot load {self.name} ({first_line(error)}). Check that it is whole"
            ) from None
        if found["missing_keys"]:
            raise UserError(f"{self.name} has no tensor {min(found['missing_keys'])}. Is it a causal language model?")
        return model


class Adapted(Stored):
    """Adapters that `peft` saved, which it merges into their base."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        adapter = read_json(name, "adapter_config.json")
        weights = find_file(name, "adapter_model.safetensors")
        if not weights:
            raise UserError(
                f"{name} lacks adapter_model.safetensors. Pickles are never opened: save it again with peft"
            )
        if adapter.get("megatron_config") or adapter.get("peft_type") == "XLORA":  # these load what they name
            raise UserError(f"{name} names other code or adapters, which are never opened. Merge it with peft first")
        self.weights = weights
        self.base = Stored(base_name(name, weights.parent, adapter))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        has_own = find_file(self.name, "tokenizer_config.json") or find_file(self.name, "tokenizer.json")
        return load_tokenizer(self.name if has_own else self.base.name, model=self.base.name)

    @functools.cached_property
    def merged(self) -> Any:
        model = self.load()
        try:
            return model.merge_and_unload()
        except (AttributeError, NotImplementedError, RuntimeError, ValueError) as error:  # prompt tuning, for one
            raise UserError(f"peft cannot merge {self.name} into its base ({first_line(error)})") from None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.merged.config.to_json_string(use_diff=False))

    def readers(self) -> Readers:
        return {key: tensor.detach for key, tensor in self.merged.state_dict().items()}

    def load(self, dtype: torch.dtype | str = torch.float32) -> Any:
        model = self.base.load()
        if (size := self.vocabulary_size(model)) != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(size, mean_resizing=False)  # the adapters hold the new rows
        try:
            return import_peft().PeftModel.from_pretrained(model, self.weights.parent).eval()
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"peft cannot put {self.name} on {self.base.name} ({first_line(error)}). "
                "Check base_model_name_or_path in its adapter_config.json"
            ) from None

    def vocabulary_size(self, base: Any) -> int:
        """After `resize_token_embeddings`, peft saves whole tables. Without them, the tokenizer tells."""
        tables = (base.get_input_embeddings(), base.get_output_embeddings())
        names = [f"base_model.model.{name}" for name, module in base.named_modules() if module in tables]
        for key, read in lazy_tensors(self.weights).items():
            if key.removesuffix(".weight").removesuffix(".base_layer") in names:
                return len(read())
        return max(self.tokenizer.size, len(tables[0].weight))


def base_name(name: str, folder: Path, adapter: dict[str, Any]) -> str:
    base = adapter.get("base_model_name_or_path")
    if not base:
        raise UserError(f"{name} does not name its base. Set base_model_name_or_path in its adapter_config.json")
    if local := next((path for path in (folder / base, Path(base)) if path.is_dir()), None):
        return str(local.resolve())
    return f"{base}@{adapter['revision']}" if adapter.get("revision") else base


def open_stored(name: str) -> Stored:
    """As in peft, adapters count even beside a config.json, which Axolotl writes there."""
    if read_json(name, "config.json").get("model_type") == "flatlm":
        raise UserError(
            f"{name} is an export with a modelling file. Give the run that it came from, or open it in Transformers: "
            "pipeline('text-generation', NAME, trust_remote_code=True)"
        )
    return Adapted(name) if find_file(name, "adapter_config.json") else Stored(name)
