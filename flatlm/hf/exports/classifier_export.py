"""A reward model as a Transformers sequence classifier with one output."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flatlm.hf.exports.folder_export import compare, probe_ids, save_pretrained
from flatlm.hf.hf_folder import Stored
from flatlm.models.checkpoint import SCORE_ROW
from flatlm.posttrain.chat.template import QUESTION, REPLY, try_render
from flatlm.tokenizer import Tokenizer
from model import Transformer
from pretrained import DTYPES


def padding_id(tokenizer: Tokenizer) -> int | None:
    """Transformers scores the last token that is not padding, so padding must not be what ends a chat."""
    pad = tokenizer.backend.token_to_id(tokenizer.special.get("pad_token", ""))
    return None if pad in (tokenizer.eos, *tokenizer.encode(try_render(tokenizer, [QUESTION, REPLY]))[-2:]) else pad


@torch.no_grad()
def make_classifier(folder: Path, tokenizer: Tokenizer, model: Transformer, dtype: str) -> tuple[float, Tensor | None]:
    """Turn the language model in `folder` into a classifier.

    Returns the difference between its scores and ours, and the head that it has lost, unless that is the embedding.
    """
    import transformers

    classifiers: Any = transformers.AutoModelForSequenceClassification
    body = Stored(str(folder)).load()
    config, head = body.config, body.get_output_embeddings().weight
    lost = None if head is body.get_input_embeddings().weight else head.to(DTYPES[dtype])
    config.num_labels, config.get_text_config().pad_token_id = 1, padding_id(tokenizer)
    with torch.device("meta"):
        classifier = classifiers.from_config(config)
    setattr(classifier, classifier.base_model_prefix, body.base_model)
    classifier.score.weight = torch.nn.Parameter(head[SCORE_ROW, None].clone())
    for file in [*folder.glob("model*.safetensors*"), folder / "generation_config.json"]:
        file.unlink()
    save_pretrained(folder, classifier, dtype)

    ids = probe_ids(tokenizer, model)
    if (pad := padding_id(tokenizer)) is not None:
        ids = ids[ids != pad][None]
    reopened = classifiers.from_pretrained(folder, dtype=torch.float32)
    ends = range(1, ids.shape[1] + 1, 8)
    found = torch.cat([reopened(ids[:, :end]).logits[0] for end in ends])
    return compare(found, model(ids)[0, ::8, SCORE_ROW], dtype), lost
