"""Write a model for other programs. Transformers must give the same ids and logits, or nothing is written.

python export.py runs/tiny exported/tiny             a folder that Transformers loads
python export.py runs/a runs/b exported/soup         the same, with the average of their weights
python export.py runs/lora exported/lora --adapter   only the adapters, for PeftModel.from_pretrained
python export.py runs/tiny tiny.gguf --gguf          one file, for llama.cpp and Ollama
"""

import argparse
import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from config_io import add_trust_flag
from flatlm.common.console import command, say
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.hf import to_hf
from flatlm.hf.exports.adapter_export import write_adapter
from flatlm.hf.exports.averaging import open_average
from flatlm.hf.exports.classifier_export import make_classifier
from flatlm.hf.exports.folder_export import verify, why_not_stock, write_extras, write_folder, write_tokenizer
from flatlm.hf.exports.model_card import merged_into, model_card
from flatlm.models.building import training_only
from flatlm.models.checkpoint import NOTES, SCORE_ROW
from pretrained import DTYPES, Pretrained, open_model


def refuse_taken(out: Path) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty. Choose another folder")


@contextlib.contextmanager
def aside(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` if all goes well. `out` is not replaced: it may be `.` or a mount point."""
    refuse_taken(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as folder:
        yield Path(folder)
        out.mkdir(exist_ok=True)
        for file in Path(folder).iterdir():
            shutil.move(file, out)


def open_models(names: str | list[str], weights: str | None, trust_code: bool) -> Pretrained:
    return open_average([names] if isinstance(names, str) else names, weights, trust_code)


def export(
    names: str | list[str], out: Path, weights: str | None = None, dtype: str = "fp32", trust_code: bool = False
) -> float:
    """As a stock class, or else with a modelling file. Returns how far Transformers' logits are from ours."""
    refuse_taken(out)
    pretrained = open_models(names, weights, trust_code)
    model = pretrained.load()
    reason = why_not_stock(pretrained, model)
    as_fork = bool(reason)
    as_classifier = pretrained.is_reward_model and not as_fork and bool(to_hf.classifier_name(pretrained.config))
    left_out = training_only(model)
    extras = {name: pretrained.read(name) for name in left_out} if as_fork else {}
    with aside(out) as folder:
        write_folder(folder, pretrained, model, dtype, as_fork)
        difference = verify(folder, pretrained, model, dtype, as_fork)
        if as_classifier:
            difference, head = make_classifier(folder, pretrained.tokenizer, model, dtype)
            if head is not None and pretrained.has_head:
                extras["head.weight"] = head
        elif pretrained.is_reward_model:
            write_text(folder / NOTES, json.dumps({"score_token_id": SCORE_ROW}))
            say(f"no classifier of Transformers scores as this model does. Its score is logits[:, -1, {SCORE_ROW}]")
        write_extras(folder, pretrained, extras, as_fork)
        parameters = sum(p.numel() for name, p in model.named_parameters() if name not in left_out)
        write_text(folder / "README.md", model_card(pretrained, parameters, weights, as_fork, as_classifier))
    if note := merged_into(pretrained):
        say(note.strip())
    if as_fork:
        how = "Open it with trust_remote_code=True, with flatlm installed"
        say(f"{reason}, so the export has a modelling file. {how}")
    return difference


def export_adapter(
    name: str, out: Path, weights: str | None = None, dtype: str = "fp32", trust_code: bool = False
) -> float:
    with aside(out) as folder:
        pretrained = open_model(name, weights, trust_code)
        if not pretrained.base:
            raise UserError(f"{name} has no adapters: it was not trained with lora.rank. Leave out --adapter")
        model = pretrained.load()
        if reason := why_not_stock(pretrained, model):
            raise UserError(f"peft needs a stock class, and {reason}. Leave out --adapter")
        write_adapter(folder, pretrained, DTYPES[dtype])
        write_tokenizer(folder, pretrained.tokenizer, pretrained.config.vocab_size or 0)
        return verify(folder, pretrained, model, dtype)


def export_gguf(
    names: str | list[str], out: Path, weights: str | None = None, dtype: str = "fp32", trust_code: bool = False
) -> Path:
    """`out` is a .gguf file, or else a folder, which also gets a Modelfile for Ollama."""
    if not find_spec("gguf"):
        raise UserError("--gguf needs `gguf`: pip install gguf")
    from flatlm.hf.exports.gguf_export import write_gguf

    pretrained = open_models(names, weights, trust_code)
    if pretrained.is_reward_model:
        raise UserError("a reward model is exported for Transformers. Leave out --gguf")
    if note := merged_into(pretrained):
        say(note.strip())
    if out.suffix == ".gguf":
        write_gguf(out, pretrained, dtype)
        return out
    with aside(out) as folder:
        write_gguf(folder / "model.gguf", pretrained, dtype)
        write_text(folder / "Modelfile", "FROM ./model.gguf\n")
    return out / "model.gguf"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", metavar="MODEL", nargs="+", help="several are averaged")
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument("--weights", choices=["raw", "average"], help="default: those in its model.safetensors")
    parser.add_argument("--dtype", choices=list(DTYPES), default="fp32")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--adapter", action="store_true", help="write only a LoRA run's adapters, as PEFT does")
    forms.add_argument("--gguf", action="store_true", help="write a file for llama.cpp and Ollama")
    add_trust_flag(parser)
    args = parser.parse_args()
    given = (args.out, args.weights, args.dtype, args.trust_code)
    if args.gguf:
        say(f"wrote {export_gguf(args.models, *given)}")
        return
    if args.adapter and len(args.models) > 1:
        raise UserError("an average of LoRA runs has no adapters of their rank. Leave out --adapter")
    difference = export_adapter(args.models[0], *given) if args.adapter else export(args.models, *given)
    say(f"wrote {args.out}. Transformers gives the same ids, and logits within {difference:.1e} of their scale")


if __name__ == "__main__":
    with command():
        main()
