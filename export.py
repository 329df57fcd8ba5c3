"""Export a model for Transformers, PEFT or llama.cpp.

python export.py runs/tiny exported/tiny             write a folder that Transformers loads
python export.py runs/a runs/b exported/soup         do the same with the average of two models' weights
python export.py runs/lora exported/lora --adapter   write only the LoRA adapters, for PeftModel.from_pretrained
python export.py runs/tiny tiny.gguf --gguf          write one GGUF file, for llama.cpp and Ollama

A folder for Transformers is written only if Transformers gives the same token ids and logits as the original.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from config import Config, ModelConfig
from config_io import add_trust_flag
from flatlm.common.console import command, say
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.common.hardware import DTYPES
from flatlm.hf import export_folder, gguf_file, stock
from flatlm.hf.opening import open_average
from flatlm.models.building import is_causal, require_causal, training_only
from flatlm.models.checkpoint import NOTES, SCORE_ROW
from flatlm.posttrain.lora import changes_more_than_tokens
from flatlm.tokenizer import Tokenizer
from pretrained import Pretrained

Names = str | list[str]  # One model, or several whose weights are averaged.


@contextlib.contextmanager
def staging_folder(out: Path, is_file: bool = False) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `out` if the `with` block succeeds.

    With `is_file`, the files go into the parent of `out`. They are moved one by one, because `out` may be `.` or a
    mount point, which a folder cannot be renamed to.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty. Choose another output path, or remove it")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as folder:
        yield Path(folder)
        (target := out.parent if is_file else out).mkdir(exist_ok=True)
        for file in Path(folder).iterdir():
            shutil.move(file, target)


def open_exportable(names: Names, weights: str | None, trust_code: bool) -> Pretrained:
    pretrained = open_average(names, weights, trust_code)
    require_causal(pretrained.config, "exporting for programs that decode token by token")
    return pretrained


def export(names: Names, out: Path, weights: str | None = None, dtype: str = "fp32", trust_code: bool = False) -> float:
    """Export a folder for Transformers, and return the largest relative difference between its logits and ours.

    The export uses a stock class, such as LlamaForCausalLM, if one computes this model. Otherwise it gets a modelling
    file, which runs the model with flatlm's code.
    """
    with staging_folder(out) as folder:
        pretrained = open_exportable(names, weights, trust_code)
        model = pretrained.load()
        if as_fork := bool(reason := export_folder.why_not_stock(pretrained, model)):
            say(f"{reason}, so loading the export needs trust_remote_code=True and an installed flatlm")
        export_folder.write_folder(folder, pretrained, model, dtype, as_fork)
        left_out = training_only(model)
        extras = {name: pretrained.read(name) for name in left_out if as_fork}
        as_classifier = pretrained.is_reward_model and not as_fork and bool(stock.classifier_name(model.config))
        if as_classifier:
            head = export_folder.make_classifier(folder, pretrained.tokenizer, dtype)
            if head is not None and pretrained.has_head:
                extras["head.weight"] = head
        elif pretrained.is_reward_model:
            write_text(folder / NOTES, json.dumps({"score_token_id": SCORE_ROW}))
            say(f"no classifier class fits this reward model, so the export's score is logits[:, -1, {SCORE_ROW}]")
        export_folder.write_extras(folder, pretrained, extras, as_fork)
        parameters = sum(p.numel() for name, p in model.named_parameters() if name not in left_out)
        write_text(folder / "README.md", export_folder.model_card(pretrained, parameters, as_fork, as_classifier))
        return export_folder.verify(folder, pretrained, model, dtype, as_fork)


def export_adapter(
    names: Names, out: Path, weights: str | None = None, dtype: str = "fp32", trust_code: bool = False
) -> float:
    """Export a LoRA run's adapters in PEFT's format, and return the largest relative difference in the logits."""
    with staging_folder(out) as folder:
        pretrained = open_exportable(names, weights, trust_code)
        if not pretrained.base:
            raise UserError(f"{pretrained.name} has no adapters, since it is not one LoRA run. Leave out --adapter")
        if changes_more_than_tokens(pretrained.base.config, pretrained.config):
            raise UserError("PEFT cannot express dropped weights of the base, or a rescaled RoPE. Leave out --adapter")
        if reason := export_folder.why_not_stock(pretrained, model := pretrained.load()):
            raise UserError(f"PEFT needs a stock Transformers class, but {reason}. Leave out --adapter")
        export_folder.write_adapter(folder, pretrained, dtype)
        return export_folder.verify(folder, pretrained, model, dtype)


def export_gguf(
    names: Names, out: Path, weights: str | None = None, dtype: str = "fp32", trust_code: bool = False
) -> None:
    """Write a GGUF file. If `out` does not end in .gguf, write a folder with model.gguf and an Ollama Modelfile."""
    with staging_folder(out, is_file := out.suffix == ".gguf") as folder:
        pretrained = open_exportable(names, weights, trust_code)
        gguf_file.write(folder / (out.name if is_file else "model.gguf"), pretrained, dtype)
        if not is_file:
            write_text(folder / "Modelfile", "FROM ./model.gguf\n")


def describe_export(config: Config, tokenizer: Tokenizer, base: ModelConfig | None) -> str:
    """Return the line of a run's plan that says which class it exports as, and which export flags will not work."""
    model, is_reward_model = config.model, config.form == "ranked"
    if not is_causal(model):
        return "none, since the model is not causal"
    reason = stock.why_no_stock_class(model)
    classifier = stock.classifier_name(model) if is_reward_model and not reason else None
    if reason:
        parts = [f"as FlatlmForCausalLM, for trust_remote_code=True: {reason}"]
    else:
        condition = "" if model.transformers else ", if that gives the same logits"
        parts = [f"as {classifier or stock.class_name(model)}{condition}"]
    if is_reward_model and not classifier:
        parts.append(f"its score is the logit of token {SCORE_ROW}")
    if reason or is_reward_model or not gguf_file.can_hold(model, tokenizer):
        parts.append("not with --gguf")
    if config.lora.rank and (reason or (base and changes_more_than_tokens(base, model))):
        parts.append("not with --adapter")
    return "; ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", metavar="MODEL", nargs="+", help="the weights of several models are averaged")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder, or a new .gguf file")
    parser.add_argument("--weights", choices=["raw", "average"], help="default: the weights in model.safetensors")
    parser.add_argument("--dtype", choices=list(DTYPES), default="fp32")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--adapter", action="store_true", help="write only a LoRA run's adapters, in PEFT's format")
    forms.add_argument("--gguf", action="store_true", help="write a file for llama.cpp and Ollama")
    add_trust_flag(parser)
    args = parser.parse_args()
    write = export_gguf if args.gguf else export_adapter if args.adapter else export
    difference = write(args.models, args.out, args.weights, args.dtype, args.trust_code)
    say(f"wrote {args.out}")
    if difference is not None:
        say(f"Transformers gives the same ids, and logits within {difference:.1e} of ours, relative to the largest")


if __name__ == "__main__":
    with command():
        main()
