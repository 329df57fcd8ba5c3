"""What a run's plan says about Transformers: the class that is trained, and what export.py will make of it."""

from config import Config, ModelConfig
from flatlm.common.errors import UserError
from flatlm.hf import to_hf, wrapper
from flatlm.hf.exports import gguf_limits
from flatlm.models import surgery
from flatlm.models.checkpoint import SCORE_ROW
from flatlm.tokenizer import Tokenizer


def describe_model(model: ModelConfig) -> str:
    head = "our chunked head" if wrapper.has_plain_head(model) else "its own head, so whole logits"
    return f"Transformers' own {to_hf.class_name(model)}, with {head}"


def fits_gguf(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    try:
        gguf_limits.architecture(model)
        gguf_limits.spelled_in_bytes(tokenizer)
        gguf_limits.stop_ids(tokenizer)
    except UserError:
        return False
    return True


def describe_export(config: Config, tokenizer: Tokenizer, base: ModelConfig | None) -> str:
    """Name the class that the run is exported as, and the flags that export.py will refuse for it."""
    model, is_reward_model = config.model, config.form == "ranked"
    reason = to_hf.why_no_stock_class(model)
    classifier = to_hf.classifier_name(model) if is_reward_model and not reason else None
    if reason:
        parts = [f"as FlatlmForCausalLM, for trust_remote_code=True: {reason}"]
    else:
        condition = "" if model.transformers else ", if that gives the same logits"
        parts = [f"as {classifier or to_hf.class_name(model)}{condition}"]
    if is_reward_model and not classifier:
        parts.append(f"its score is the logit of token {SCORE_ROW}")
    if reason or is_reward_model or not fits_gguf(model, tokenizer):
        parts.append("not with --gguf")
    if config.lora.rank and (reason or (base and surgery.changes_more_than_tokens(base, model))):
        parts.append("not with --adapter")
    return "; ".join(parts)
