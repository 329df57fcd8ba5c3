"""Builds the model that a config describes, and answers questions about its tensors."""

import dataclasses
import fnmatch
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from config import Config, ModelConfig
from flatlm import extensions
from flatlm.common import named
from flatlm.common.errors import UserError, suggest
from flatlm.layers import seams
from model import MLP, Attention, Block, Transformer

if TYPE_CHECKING:
    from flatlm.models.checkpoint import Checkpoint
    from flatlm.tokenizer import Tokenizer
    from pretrained import Pretrained

Place = Callable[[Any], nn.Module]  # moves a block to its device, or shards it
STANDARD = {"architecture": Transformer, "block": Block, "attention": Attention, "mlp": MLP}


def model_config(settings: dict[str, Any]) -> ModelConfig:
    """Build a ModelConfig from the settings that are stored in an export."""
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(ModelConfig)}:
        raise UserError(
            f"this export sets model.{min(unknown)}, which the installed flatlm does not have. "
            "Install the version or fork of flatlm that exported it"
        )
    return ModelConfig(**settings)


def layer_class(config: ModelConfig, slot: str) -> type[Any]:
    """Return the class that model.architecture, model.block, model.attention or model.mlp names."""
    return seams.find(config, slot, STANDARD[slot])


@dataclasses.dataclass
class Builder:
    """Builds model.py's Transformer, with any custom layers. flatlm/hf overrides this for Transformers' own classes."""

    config: ModelConfig

    name = "model.py"
    is_resizable = True  # Keys such as d_model set the sizes, so that probes can run on a miniature of the model.
    infers_in_fp16 = True  # The residual stream stays in fp32, so it cannot overflow.
    library_bytes = 0  # the host memory taken by libraries that only this kind of model imports

    def build(self, place: Place) -> Transformer:
        return seams.build(self.config, "architecture", Transformer, place)

    def is_causal(self) -> bool:
        layers = outline(self.config).modules()
        return all(getattr(x, "causal", True) for x in layers if isinstance(x, Transformer | Block | Attention))

    def reopened(self, start: "Pretrained") -> "Pretrained":
        """Return the trained model `start`, with its weights under the names that this builder's models use."""
        return start

    def shape(self, start: ModelConfig | None) -> ModelConfig | None:
        """Return the shape that the config must adopt, given that of the model it starts from. None keeps its own."""
        return start

    def shrunken(self) -> ModelConfig:
        """Return the config for check.py to test. It goes on to shrink a resizable model by itself."""
        return self.config

    def activation_bytes(self, estimate: float, run: Config) -> float:
        """Return the activation memory for each token, given the `estimate` for model.py's blocks."""
        return estimate

    def chunks_logits(self) -> bool:
        return True


@dataclasses.dataclass
class Transform:
    """Decides which weights a run trains and saves. By default that is all of them. LoRA overrides this."""

    config: Config

    is_identity = True  # If False, the model has been altered, and the starting model can be recovered from it.

    def build(self, place: Place) -> Transformer:
        return new_model(self.config.model, place)

    def settle(self, tokenizer: "Tokenizer", init_model: "Pretrained", saved: "Checkpoint | None") -> None:
        """Fill in the settings that depend on the tokenizer and on the starting model."""

    def part_of(self, name: str) -> str:
        """Return the part of the model under which the plan counts this parameter."""
        return name.partition(".")[0]

    def packed_weights(self, model: nn.Module) -> tuple[int, float]:
        """Return the number of quantized weights, which are not parameters, and the bytes that they take."""
        return 0, 0

    def saved_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds."""
        return stored_tensors(model)

    def loaded_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the tensors that model.init_from fills, by the names that they have there."""
        return stored_tensors(model)

    def finish_loading(self, model: nn.Module, init_model: "Pretrained", read: Any, device: torch.device) -> None:
        """Load whatever `loaded_tensors` leaves out. `read(name, shape)` returns a weight of the starting model."""

    def reference(self, model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any] | None:
        """Return a function that runs `model` as it was before training, or None if that needs a second copy."""
        return None

    def base_of(self, saved: "Checkpoint", trust_code: Any) -> "Pretrained | None":
        """Open the model that holds the weights which the checkpoint leaves out, if it leaves out any."""
        return None

    def completed(self, model: "Pretrained", trust_code: Any) -> "Pretrained":
        """Return the whole model, given one that reads only the tensors of its checkpoint."""
        return model


def builder_of(config: ModelConfig) -> Builder:
    return (extensions.builder(config) or Builder)(config)


def transform_of(config: Config) -> Transform:
    return (extensions.transform(config) or Transform)(config)


def new_model(config: ModelConfig, place: Place = lambda block: block) -> Transformer:
    """Build a model with freshly initialised weights. `place` is applied to each block as soon as it is built."""
    return builder_of(config).build(place)


def make_model(config: Config, place: Place = lambda block: block) -> Transformer:
    """Build the model to train, with any LoRA adapters, and apply model.freeze."""
    model = transform_of(config).build(place)
    freeze(model, config.model.freeze)
    return model


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Freeze the parameters that match the glob patterns. A pattern names a parameter, or a module that holds it."""
    named = dict(model.named_parameters())
    for pattern in patterns:
        matched = fnmatch.filter(named, pattern) + fnmatch.filter(named, f"{pattern}.*")
        if not matched:
            raise UserError(f"model.freeze has {pattern}, which matches no parameter. {suggest(pattern, named)}")
        for name in matched:
            named[name].requires_grad_(False)
    if not any(p.requires_grad for p in named.values()):
        raise UserError("every parameter is frozen. Remove patterns from model.freeze, or add some to lora.targets")


def outline(config: ModelConfig) -> Transformer:
    """Build the model on the meta device, where its tensors have shapes but take no memory."""
    with torch.device("meta"):
        return new_model(config)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by name. A tied tensor appears only under its first name."""
    stored: dict[str, Tensor] = dict(model.named_parameters())
    for name, buffer in model.named_buffers():
        owner, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(owner)._non_persistent_buffers_set:  # state_dict() is costly if sharded
            stored[name] = buffer
    return stored


def stored_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in stored_tensors(outline(config)).items()}


def training_only(model: nn.Module) -> set[str]:
    """Return the names of the tensors that an export leaves out, which modules list in their `training_only`."""
    stored, found = stored_tensors(model), set()
    for path, module in model.named_modules():
        for own in getattr(module, "training_only", []):
            prefix = f"{path}.{own}.".lstrip(".")
            if not (names := {name for name in stored if f"{name}.".startswith(prefix)}):
                raise UserError(
                    f"the training_only of {type(module).__name__} names {own}, which is not one of its weights or "
                    "a child module with weights. Correct the name, or remove it"
                )
            found |= names
    return found


def check_layer_arguments(config: ModelConfig) -> None:
    named.check_arguments(config.args, "model.args", *(layer_class(config, slot) for slot in STANDARD))


def taken_arguments(config: ModelConfig, args: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `args` that the constructor of at least one of the config's layer classes accepts."""
    return {k: v for k, v in args.items() if any(named.takes(layer_class(config, slot), k) for slot in STANDARD)}


def refuse_unfit_arguments(stored_in: object, model: ModelConfig, args: dict[str, Any]) -> None:
    """Raise an error if using `args` as a trained model's model.args would change the name or shape of a weight."""
    if args == model.args:
        return
    changed = dataclasses.replace(model, args=args)
    check_layer_arguments(changed)
    before, after = stored_shapes(model), stored_shapes(changed)
    if name := next((name for name in before | after if before.get(name) != after.get(name)), None):
        was, now = (list(shapes[name]) if name in shapes else "absent" for shapes in (before, after))
        raise UserError(
            f"model.args={args} does not fit the weights of {stored_in}: {name} is {was} there, and would be {now}. "
            f"Keep model.args={model.args}, or train from those weights with model.init_from and model.strict=false"
        )


def is_causal(config: ModelConfig) -> bool:
    """Return False if the architecture, a block or an attention layer sets `causal = False`."""
    return builder_of(config).is_causal()


def require_causal(config: ModelConfig, use: str) -> None:
    if not is_causal(config):
        raise UserError(
            f"{use} needs a causal model, but this model sets `causal = False`. Use another model. A non-causal model "
            "can be trained, scored and sampled only by an objective that has its own `validate` and `generate`"
        )


def refuse_untrusted(stored_in: object, model: ModelConfig, trust_code: bool | list[str]) -> None:
    """Raise an error for a custom layer that is not trusted. `trust_code` is True for all layers, or lists some."""
    for name in model.layer_names:
        if not (trust_code is True or name in (trust_code or [])):
            named.require_trust(name, f"{stored_in} names the layer")


def idle_parameters(model: nn.Module) -> int:
    """Count the parameters that a single token does not use, as each layer's `idle_parameters()` reports them."""
    return sum(getattr(layer, "idle_parameters", int)() for layer in model.modules())


def non_embedding_parameters(model: ModelConfig) -> int:
    """Return the N of scaling laws: the active weights in the blocks' matrices, plus those of the head."""
    blocks = outline(model).blocks
    tables = [layer.weight for layer in blocks.modules() if isinstance(layer, nn.Embedding)]
    matrices = sum(p.numel() for p in blocks.parameters() if p.ndim >= 2) - sum(p.numel() for p in tables)
    return matrices - idle_parameters(blocks) + (model.vocab_size or 0) * model.d_model


def token_budget(config: Config) -> float | None:
    """Return the run's budget in tokens, or None if it is in steps, epochs or minutes."""
    ratio = config.train.tokens_per_parameter
    return config.train.max_tokens or (ratio and ratio * non_embedding_parameters(config.model))
