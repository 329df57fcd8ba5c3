"""Go from text to a chat model: train a tokenizer, pretrain, fine-tune on chats, evaluate, and write report.md.

accelerate launch pipeline.py --depth 12                                  train on public data, using every GPU
python pipeline.py --depth 2 --minutes 2 --text a.txt --chats b.jsonl     train on your own data, on a laptop

Run the same command again to resume after an interruption. This script is meant to be read and edited.
"""

import argparse
import dataclasses
import json
import math
import os
import shlex
import textwrap
import timeit
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

import flatlm
from config import OF_ONE_LAUNCH, OWN_RATES, Config
from config_io import load_config, updated
from flatlm.common import hardware
from flatlm.common.console import command, invocation, printable, say, silence, table, warn
from flatlm.common.errors import RunError, UnreachableError, UserError, redact
from flatlm.common.files import write_text
from flatlm.distributed.engine import exiting_at_once_on_failure
from flatlm.evaluation.core import Task, load_bundle, score_core
from flatlm.evaluation.scores import save_scores
from pretrained import open_model

PUBLIC_CHATS = "HuggingFaceTB/smol-smoltalk"  # The default pretraining text is named in configs/depth.yaml.
PRETRAINING_SHARE = 0.7  # Pretraining's share of --minutes. The rest is for the tokenizer, fine-tuning and evaluation.
# Fine-tuning ends after CHAT_SHARE of pretraining's tokens, or after CHAT_EPOCHS epochs of --chats if that is sooner.
CHAT_SHARE, CHAT_EPOCHS = 0.125, 3
CHAT_BATCH = 32  # The largest batch for --chats, so that a small file still gets many steps.
# --set applies these keys to both stages. They do not change what is learned, so they may differ between launches.
HARDWARE = [f"train.{key}" for key in ("device", "precision", "threads", "compile", "micro_batch_size", "memory_gb")]
HARDWARE += ["model.activation_checkpointing", "data.cache_dir"]
FINISHED = "pipeline.json"  # When a stage finishes, its settings are written to this file in its folder.
IS_MAIN = os.environ.get("RANK", "0") == "0"
QUESTIONS = ["Hello! Who are you?", "Why is the sky blue?", "Give three tips for staying healthy.", "Tell me a story."]


def pretraining_config(args: argparse.Namespace) -> Config:
    """Return the pretraining config. Its batch size, learning rates and weight decay are derived from the depth."""
    settings = {"model.depth": args.depth, "log.out_dir": str(args.out)}
    if args.text:
        settings["data.path"] = args.text
    if args.minutes is not None:
        settings |= {"train.minutes": PRETRAINING_SHARE * args.minutes, "schedule.warmup_ratio": 0.02}
    recipe = "configs/depth.yaml" if args.depth >= 6 else "configs/depth-small.yaml"
    return updated(load_config(recipe), settings, args.set)


def chat_config(pretraining: Config, args: argparse.Namespace) -> Config:
    """Return the SFT config: pretraining's optimizer, with half the learning rates and no weight decay.

    If the batch is smaller than pretraining's, the learning rates also fall with its square root.
    """
    before = pretraining.train.largest_batch
    batch_size = min(before, CHAT_BATCH) if args.chats else before
    optim = dataclasses.asdict(pretraining.optim) | {"weight_decay": 0, "matrix_weight_decay": 0}
    optim |= {lr: optim[lr] / 2 * math.sqrt(batch_size / before) for lr in ("lr", *OWN_RATES) if optim[lr]}
    source = {"path": args.chats or PUBLIC_CHATS, "streaming": not args.chats, "too_long": "cut", "max_dropped": 1}
    settings = {
        "model.init_from": str(args.out / "pretrain"),
        "data": {"sources": [source], "seq_len": pretraining.data.seq_len},
        "train.batch_size": batch_size,
        "optim": optim,
        "log.out_dir": str(args.out),
    }
    hardware_settings = [setting for setting in args.set if setting.partition("=")[0] in HARDWARE]
    return updated(load_config("configs/sft.yaml"), settings, hardware_settings)


def check_chats(pretraining: Config, args: argparse.Namespace) -> None:
    """Do a dry run of SFT with the byte tokenizer, so that a mistake in the first chats is found before pretraining."""
    data = {"sources": [{"path": args.chats or PUBLIC_CHATS, "streaming": True}], "seq_len": 2**20}
    settings = {"model.init_from": None, "data": data, "train.max_steps": 1}
    with silence():
        flatlm.train(updated(chat_config(pretraining, args), settings), dry_run=True)


def forecast(config: Config, plan: dict[str, Any], device: torch.device) -> str:
    """Estimate the pipeline's tokens, memory and hours from pretraining's plan, by timing a matrix product."""
    size, share = (1024, 0.25) if device.type == "cpu" else (4096, 0.55)  # Training reaches this share of its FLOP/s.
    matrix = torch.randn(size, size, device=device).to(hardware.DTYPES[hardware.precision(hardware.features(device))])
    seconds = min(timeit.repeat(lambda: (matrix @ matrix @ matrix @ matrix)[0, 0].item(), number=1, repeat=5))
    flops_per_second = share * 6 * size**3 / seconds * int(os.environ.get("WORLD_SIZE", "1"))
    speed = flops_per_second * plan["tokens"] / plan["flops"]  # in tokens a second
    tokens = 60 * config.train.minutes * speed if config.train.minutes else plan["tokens"]
    return (
        f"The pipeline will pretrain on about {tokens:,.0f} tokens, and fine-tune on up to {CHAT_SHARE * tokens:,.0f}."
        f"\nIt needs about {plan['memory'] / 2**30:.1f} GB of memory for each process, and roughly "
        f"{(1 + CHAT_SHARE) * tokens / speed / 3600:.2f} hours on {hardware.device_name(device)}."
    )


def train(config: Config, folder: Path) -> dict[str, Any]:
    """Start or resume a stage, and return its summary. A finished stage is never trained again."""
    unrecorded = {*OF_ONE_LAUNCH, *HARDWARE, "model.init_from"}
    settings = {key: redact(str(value)) for key, value in config.given.items() if key not in unrecorded}
    if (record := folder / FINISHED).exists():
        if changed := ", ".join(sorted({key for key, _ in settings.items() ^ json.loads(record.read_bytes()).items()})):
            raise UserError(f"{folder} was trained with another {changed}. Choose another --out, or move that folder")
        say(f"{folder} is finished already")
        return json.loads((folder / "summary.json").read_bytes())
    summary = flatlm.train(config, folder.name, resume=True)
    if summary["status"] in ("interrupted", "out of time"):
        raise RunError(f"{folder} stopped at step {summary['steps']}. Run the same command again to resume it")
    if IS_MAIN:
        write_text(record, json.dumps(settings, indent=1))
    return summary


def core_tasks(args: argparse.Namespace, on_cpu: bool) -> list[Task]:
    """Return CORE's tasks, or none if the download fails. A CPU or --minutes under 60 gets 50 items of each task."""
    try:
        return load_bundle(args.core, limit=50 if on_cpu or (args.minutes or math.inf) < 60 else None)
    except UserError as error:
        if args.core:
            raise
        warn(f"the report will have no CORE score: {error}")
        return []


def verbatim(text: str) -> str:
    """Return a Markdown code block. It is made by indenting, which nothing in the text can undo."""
    return textwrap.indent(printable(text), "    ", lambda line: True)


def core_section(run: Path, tasks: list[Task], device: torch.device) -> str:
    """Score the pretrained model on CORE's tasks, save the scores in its run, and return them as Markdown."""
    whole = f"To measure CORE:\n\n{verbatim(invocation('eval') + ' ' + shlex.join([str(run), '--core']))}"
    if not tasks:
        return f"The tasks could not be loaded. {whole}"
    opened = open_model(str(run))
    save_scores(opened, scores := score_core(opened.load_for_inference(device), opened.config, opened.tokenizer, tasks))
    mean = "{:.4f} (95% interval: {:.4f} to {:.4f})".format(scores["centered_mean"], *scores["centered_mean_interval"])
    rows = [[name, f"{task['accuracy']:.3f}", f"{task['centered']:.3f}"] for name, task in scores["tasks"].items()]
    text = f"The pretrained model scores {mean}.\n\n{verbatim(table([['task', 'accuracy', 'centered'], *rows]))}\n\n"
    if scores["core"] is None:
        return f"{text}That is not a CORE score, since it covers only a part of the tasks or items. {whole}"
    return f"{text}For comparison, GPT-2 small scores 0.1139, and GPT-2 XL 0.2565."


def stage_row(stage: str, summary: dict[str, Any]) -> str:
    scores = (f"{x:.4f}" if (x := summary.get(f"best_val_{name}")) else "" for name in ("loss", "bits_per_byte"))
    seconds = round(summary["wall_clock_sec"])
    return f"| {stage} | {timedelta(seconds=seconds)} | {summary['tokens']:,} | {' | '.join(scores)} |"


def write_report(out: Path, pretrained: dict[str, Any], tuned: dict[str, Any], core: str, replies: list[str]) -> None:
    chat_command = f"{invocation('generate')} {shlex.quote(str(out / 'sft'))} --chat"
    chats = "\n\n".join(f"User: {asked}\nModel: {reply}" for asked, reply in zip(QUESTIONS, replies, strict=True))
    sections = [
        f"# A chat model of {pretrained['parameters']:,} parameters",
        f"It was trained on {pretrained['world_size']} x {pretrained['hardware']}, in {pretrained['precision']}.",
        f"To talk to it:\n\n{verbatim(chat_command)}",
        "| Stage | Time | Tokens | Validation loss | Bits per byte |\n|---|---|---|---|---|\n"
        f"{stage_row('Pretraining', pretrained)}\n{stage_row('Fine-tuning on chats', tuned)}",
        "## Curves\n\n![Pretraining's loss](pretrain/loss.png)\n![Fine-tuning's loss](sft/loss.png)",
        f"## CORE\n\n{core}",
        f"## Conversations\n\n{verbatim(chats)}\n",
    ]
    write_text(out / "report.md", "\n\n".join(sections))
    say(f"wrote {out / 'report.md'}. To talk to the model: {chat_command}")


def main(args: argparse.Namespace) -> None:
    config = pretraining_config(args)
    device = hardware.choose_device(config.train.device)
    if not (args.out / "sft").exists():
        check_chats(config, args)
    elif not (args.out / "pretrain" / FINISHED).exists():
        raise UserError(f"{args.out / 'sft'} began from a run that is gone. Move it away too, or choose another --out")
    if args.dry_run:
        plan = flatlm.train(config, "pretrain", resume=(args.out / "pretrain").exists(), dry_run=True)
        return say(forecast(config, plan, device))
    tasks = core_tasks(args, on_cpu=device.type == "cpu") if IS_MAIN else []

    pretrained = train(config, args.out / "pretrain")  # This first trains the tokenizer.

    config = chat_config(load_config(args.out / "pretrain" / "config.yaml"), args)
    tokens = math.ceil(CHAT_SHARE * pretrained["tokens"])
    if args.chats:
        with silence():
            tokens = min(tokens, flatlm.train(updated(config, {"train.epochs": CHAT_EPOCHS}), dry_run=True)["tokens"])
    tuned = train(updated(config, {"train.max_tokens": tokens}), args.out / "sft")

    if IS_MAIN:
        core = core_section(args.out / "pretrain", tasks, device)
        replies = flatlm.load(args.out / "sft", device=config.train.device).chat(QUESTIONS, 100, temperature=0.6)
        write_report(args.out, pretrained, tuned, core, replies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--depth", metavar="N", type=int, required=True, help="number of layers: 2 suits a CPU, and GPT-2 small has 12")
    add("--minutes", metavar="M", type=float, help="fit all the stages into about this time")
    add("--text", metavar="PATH", help="pretraining text: a file, folder, URL or hub id (default: FineWeb-Edu)")
    add("--chats", metavar="PATH", help="chats or instructions for SFT (default: smol-smoltalk)")
    add("--core", metavar="FOLDER", help="a folder of CORE's tasks (default: download them once)")
    add("--out", metavar="DIR", type=Path, help="the folder for all output (default: runs/depth-N)")
    meaning = "override keys of the pretraining config; hardware settings also apply to SFT"
    add("--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help=meaning)
    add("--dry-run", action="store_true", help="only print the estimated tokens, memory and hours")
    add("--resume", action="store_true", help="accepted as in train.py; the pipeline also resumes without it")
    arguments = parser.parse_args()
    arguments.out = (arguments.out or Path("runs", f"depth-{arguments.depth}")).expanduser()
    with exiting_at_once_on_failure(), command():
        try:
            main(arguments)
        except UnreachableError as error:
            raise UserError(f"{error}. To train on local files, give both --text FILE and --chats FILE") from None
