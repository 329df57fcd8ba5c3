"""Reads a model saved by Transformers or PEFT, from a folder or the hub. Its pickles and code are never loaded."""

import copy
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flatlm.common.errors import UserError, first_line
from flatlm.common.hub import find_file, read_json
from flatlm.models.checkpoint import NOTES, SCORE_ROW, lazy_tensors
from flatlm.posttrain import lora, nf4
from flatlm.tokenizer import Tokenizer, load_tokenizer

Readers = dict[str, Callable[[], Tensor]]
# An export keeps here what only training needs: merged adapters, a classifier's old head, and training-only weights.
EXTRAS = "extras/tensors.safetensors"
NAMES_CODE = ("auto_map", "implementation")  # A setting that ends like this could fetch a class or a kernel.


def weight_file(name: str, file: str) -> Path:
    if not (path := find_file(name, file)):
        raise UserError(f"{name} has no {file}. Save the model as safetensors, since pickle files are never opened")
    return path


def without_code(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not (key.endswith(NAMES_CODE) or key.startswith("_"))}
    return {
        key: without_code(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in kept.items()
    }


def their_config(settings: dict[str, Any]) -> Any:
    """Return a config.json as Transformers reads it, with its defaults filled in."""
    import transformers

    family = settings.get("model_type")
    if family == "mistral" and "layer_types" in settings:  # AutoConfig makes the same substitution.
        family = "ministral"
    if family not in transformers.CONFIG_MAPPING:
        advice = "Try `pip install -U transformers`"
        raise UserError(f"Transformers has no {family} model, and a model's own code is never run. {advice}")
    if settings.get("quantization_config"):
        raise UserError("of the quantized formats, only bitsandbytes' 4-bit can be read. Use the unquantized weights")
    kind = transformers.CONFIG_MAPPING[family]
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or settings.get("is_encoder_decoder"):
        raise UserError(f"a {family} model is not a causal language model. Choose a decoder-only model")
    try:
        return kind.from_dict(copy.deepcopy(without_code(settings)) | {"model_type": family})
    except Exception as error:  # Each family validates its config with errors of its own.
        raise UserError(f"correct this model's config.json: {first_line(error.__cause__ or error)}") from None


def with_score(head: Tensor, score: Tensor) -> Tensor:
    """Return a language model's head in which the score token's logit is a classifier's output."""
    if len(score) != 1:
        raise UserError(f"this classifier has {len(score)} outputs. Only a reward model, which has one, can be opened")
    return head.detach().index_copy(0, torch.tensor([SCORE_ROW]), score.detach().type_as(head))


class Stored:
    """A model's files, each of which is fetched when it is first needed.

    The model is always read as a causal language model in full precision: four-bit weights are unpacked, and a sequence
    classifier's score becomes a row of the head, which is how our own reward models hold it.
    """

    is_whole = True  # False if it holds only adapters

    def __init__(self, name: str) -> None:
        self.name, self.config_json = name, read_json(name, "config.json")
        if "model_type" not in self.config_json:
            raise UserError(f"{name} is not a run, a checkpoint or a Transformers model. Check the path or the hub id")
        self.is_classifier = "ForSequenceClassification" in str(self.config_json.get("architectures"))
        self.is_four_bit = bool((self.config_json.get("quantization_config") or {}).get("load_in_4bit"))
        self.plain_settings = dict(self.config_json)
        if self.is_four_bit:
            del self.plain_settings["quantization_config"]

    @functools.cached_property
    def has_head(self) -> bool:
        """False for a classifier that was saved without the head of the language model that it was made from."""
        return not self.is_classifier or "head.weight" in self.extras or self.says_tied

    @property
    def says_tied(self) -> bool:
        return getattr(their_config(self.plain_settings), "tie_word_embeddings", False)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """As in Transformers, a stored head that differs from the embedding is untied, whatever config.json says."""
        head = self.tables[1] if self.is_classifier else "lm_head.weight"
        if (self.is_classifier or self.says_tied) and head in self.tensors:
            embeddings = (name for name in self.tensors if re.search("embed|wte", name) and not name.endswith(head))
            if not any(self.read(head).equal(self.read(name)) for name in embeddings):
                return self.plain_settings | {"tie_word_embeddings": False}
        return self.plain_settings

    @functools.cached_property
    def tables(self) -> list[str]:
        """The names of the embedding's weight and the head's, in the family's language model."""
        import transformers

        config = their_config(self.plain_settings)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        return [names[table] for table in (model.get_input_embeddings(), model.get_output_embeddings())]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        their_config(self.plain_settings)  # This reports a faulty config.json, which AutoTokenizer reads too.
        return load_tokenizer(self.name)

    @functools.cached_property
    def extras(self) -> Readers:
        return lazy_tensors(path) if (path := find_file(self.name, EXTRAS)) else {}

    def adapters(self) -> lora.Adapters:
        """Read the LoRA adapters that are merged into the weights, by Transformers' names for those."""
        return lora.stored_adapters(self.extras)

    def files(self) -> list[Path]:
        is_single = find_file(self.name, "model.safetensors")
        index = {} if is_single else read_json(self.name, "model.safetensors.index.json").get("weight_map", {})
        return [weight_file(self.name, file) for file in sorted({*index.values()}) or ["model.safetensors"]]

    def readers(self) -> Readers:
        found = {key: read for file in self.files() for key, read in lazy_tensors(file).items()}
        if self.is_four_bit:
            packed = {key.partition(".quant_state.")[0] for key in found if ".quant_state." in key}
            unpacked = {name: functools.partial(self.unpack, name, found) for name in packed}
            found = {key: read for key, read in found.items() if ".weight." not in key} | unpacked
        if self.is_classifier:
            if "score.bias" in found or not {"score.weight", self.tables[0]} <= found.keys():
                raise UserError(f"{self.name} is no reward model: its head must be a layer `score` without a bias")
            score, head = found.pop("score.weight"), self.extras.get("head.weight", found[self.tables[0]])
            found[self.tables[1]] = lambda: with_score(head(), score())
        return found

    def unpack(self, name: str, packed: Readers) -> Tensor:
        weight = nf4.unpack_saved(name, packed)
        return weight.t() if self.config_json["model_type"] == "gpt2" else weight  # GPT-2 stores it transposed.

    @functools.cached_property
    def tensors(self) -> Readers:
        """Return a reader for each tensor, also under the `model.` or `transformer.` prefix that some files omit."""
        found = self.readers()
        return {f"{prefix}{key}": read for prefix in ("transformer.", "model.", "") for key, read in found.items()}

    def read(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UserError(f"{self.name} has no tensor {name}. Check that it is a causal language model")
        return self.tensors[name]()

    def load(self, dtype: torch.dtype | str = torch.float32) -> Any:
        """Load the model as Transformers' own class."""
        import transformers

        transformers.logging.disable_progress_bar()
        config = their_config(self.settings)
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        options = {"config": config, "dtype": dtype, "output_loading_info": True}
        try:
            if self.is_four_bit or self.is_classifier:
                tensors = {key: read() for key, read in self.readers().items()}
                model, found = kind.from_pretrained(None, state_dict=tensors, **options | {"dtype": torch.float32})
            else:
                model, found = transformers.AutoModelForCausalLM.from_pretrained(
                    self.files()[0].parent, use_safetensors=True, trust_remote_code=False, **options
                )
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"cannot load {self.name} ({first_line(error)}). Check that its files are whole") from None
        if missing := found["missing_keys"]:
            raise UserError(f"{self.name} has no tensor {min(missing)}. Check that it is a causal language model")
        return model


class Adapted(Stored):
    """Reads adapters that `peft` saved, and merges them into their base model."""

    is_whole = False

    def __init__(self, name: str) -> None:
        self.name, adapter = name, read_json(name, "adapter_config.json")
        self.weights = weight_file(name, "adapter_model.safetensors")
        self.is_classifier = adapter.get("task_type") == "SEQ_CLS"
        if adapter.get("megatron_config") or adapter.get("peft_type") == "XLORA":  # peft would load what these name.
            raise UserError(f"{name} names other code or adapters, which are never loaded. Merge it with peft first")
        if not (base := adapter.get("base_model_name_or_path")):
            raise UserError(f"{name} names no base model. Set base_model_name_or_path in its adapter_config.json")
        local = next((str(path.resolve()) for path in (self.weights.parent / base, Path(base)) if path.is_dir()), None)
        self.base = Stored(local or (f"{base}@{adapter['revision']}" if adapter.get("revision") else base))
        has_tokenizer = find_file(name, "tokenizer_config.json") or find_file(name, "tokenizer.json")
        self.tokenizer = load_tokenizer(name if has_tokenizer else self.base.name, model=self.base.name)
        self.has_head, self.merged = self.base.has_head, self.merge()
        self.plain_settings = json.loads(self.merged[0].config.to_json_string(use_diff=False))

    def adapters(self) -> lora.Adapters:
        return lora.summed(self.base.adapters(), self.merged[1])

    def readers(self) -> Readers:
        return {key: tensor.detach for key, tensor in self.merged[0].state_dict().items()}

    def load(self, dtype: torch.dtype | str = torch.float32) -> Any:
        return self.merge()[0]

    def merge(self) -> tuple[Any, lora.Adapters]:
        """Return the merged language model, and the LoRA adapters that went into its linear layers."""
        peft, model = nf4.required("peft"), self.load_base()
        try:
            adapted = peft.PeftModel.from_pretrained(model, self.weights.parent).eval().requires_grad_(False)
            adapters = {
                f"{name}.weight": (layer.lora_A.default.weight, layer.scaling["default"] * layer.lora_B.default.weight)
                for name, layer in model.named_modules()
                if isinstance(layer, peft.tuners.lora.Linear)
            }
            model = adapted.merge_and_unload()  # Prompt tuning, for one, cannot be merged.
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"peft cannot merge {self.name} into {self.base.name}: {first_line(error)}") from None
        if self.is_classifier:
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(with_score(head.weight, model.score.weight))
            del model.score
        return model, adapters

    @torch.no_grad()
    def load_base(self) -> Any:
        """Load the base as it was when the adapters were trained on it."""
        model = self.base.load()
        for name in read_json(self.name, NOTES).get("nf4_weights", []):
            parts = [model.get_parameter(name)]
            if model.config.model_type == "gpt2":  # GPT-2 is transposed, and its c_attn holds three of our layers.
                parts = parts[0].t().chunk(3 if "c_attn" in name else 1)
            for part in parts:
                part.copy_(nf4.rounded(part))
        if (size := self.vocabulary_size(model)) != (before := len(model.get_input_embeddings().weight)):
            model.resize_token_embeddings(size, mean_resizing=False)  # The adapters hold the new rows that they use.
            model.get_output_embeddings().weight[before:] = model.get_output_embeddings().weight[:before].mean(0)
        if self.is_classifier:  # peft loads the weight of this layer.
            model.score = nn.Linear(model.get_output_embeddings().in_features, 1, bias=False)
        return model

    def vocabulary_size(self, base: Any) -> int:
        """Return the size of the embedding that peft saves after a resize, or else enough for the tokenizer."""
        tables = (base.get_input_embeddings(), base.get_output_embeddings())
        names = [f"base_model.model.{name}" for name, module in base.named_modules() if module in tables]
        for key, read in lazy_tensors(self.weights).items():
            if key.removesuffix(".weight").removesuffix(".base_layer") in names:
                return len(read())
        return max(self.tokenizer.size, len(tables[0].weight))


def open_stored(name: str) -> Stored:
    """Open a folder or hub id. As in peft, adapter_config.json wins over a config.json, since Axolotl writes both."""
    return Adapted(name) if find_file(name, "adapter_config.json") else Stored(name)
