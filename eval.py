"""Score a run, a checkpoint, a Transformers folder or a hub model.

python eval.py runs/tiny --data held_out.txt         loss, perplexity and bits per byte
python eval.py runs/tiny --tasks piqa,my_task.yaml   lm-evaluation-harness
"""

import argparse
import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from config import Config, DataConfig
from config_io import add_trust_flag
from data import stack
from flatlm.common.console import UserError, command, say, table, warn, write_text
from flatlm.common.hardware import choose_device, keep_freed_memory
from flatlm.text import sources
from flatlm.text.corpora import load_corpus
from flatlm.text.layouts import Windows
from flatlm.text.tokenizer import Tokenizer
from model import Transformer
from objectives import Metrics, NextToken, add
from pretrained import open_model


@torch.no_grad()
def score_text(model: Transformer, tokenizer: Tokenizer, data: DataConfig) -> dict[str, float]:
    """Every token after the first, once. With a stride, each but the first few has seq_len - stride before it."""
    config, length = Config(data=data), data.row_length
    corpus = load_corpus(sources.training_sources(data)[0], config, tokenizer, shuffle=False)
    for note in corpus.facts["notes"]:
        warn(note)
    rows, size = Windows(corpus, length, data.stride or length, score_once=True), max(1, 4096 // length)
    objective = NextToken(config, tokenizer, model, model, model.embedding.weight.device)
    totals: Metrics = {}
    for start in tqdm(range(0, len(rows), size), "scoring", disable=None, leave=False):
        batch = stack([rows[i] for i in range(start, min(start + size, len(rows)))], rows.tokens(start))
        totals = add(totals, objective.validate([batch], start))
    scores = {name: float(total) / max(count, 1) for name, (total, count) in totals.items()}
    return scores | {"perplexity": math.exp(scores["loss"]), "tokens": totals["loss"][1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--data", metavar="PATH", help="text, in any form that training takes")
    parser.add_argument("--text-field", default="text")
    parser.add_argument("--seq-len", type=int, help="default: the length it was trained on, or its window up to 1024")
    parser.add_argument("--stride", type=int, help="tokens between windows (default: they do not overlap)")
    parser.add_argument("--tasks", metavar="A,B", help="the harness's task names, or its YAML task files")
    parser.add_argument("--shots", type=int, help="examples before each question (default: the task's)")
    parser.add_argument("--limit", type=int, help="questions from each task (default: all)")
    parser.add_argument("--weights", choices=["raw", "average"], help="default: those in its model.safetensors")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", metavar="OUT", type=Path, help="write the scores here too")
    add_trust_flag(parser)
    args = parser.parse_args()
    if not (args.data or args.tasks):
        raise UserError("there is nothing to score: give --data, --tasks or both")
    if args.tasks and not find_spec("lm_eval"):
        raise UserError("--tasks needs lm-evaluation-harness: pip install lm-eval")
    if args.json and args.json.is_dir():
        raise UserError(f"--json {args.json} is a folder. Name a file")
    if args.data:
        sources.kind_of(args.data)
    pretrained = open_model(args.model, args.weights, args.trust_code)
    context = pretrained.config.context
    length = args.seq_len or (pretrained.saved.config.data.row_length if pretrained.saved else min(context, 1024))
    if not 0 < length <= context:
        raise UserError(f"--seq-len must be between 1 and the model's window ({context})")
    if args.stride is not None and not 0 < args.stride <= length:
        raise UserError(f"--stride must be between 1 and --seq-len ({length})")
    keep_freed_memory()
    model = pretrained.load(choose_device(args.device))

    results: dict[str, Any] = {}
    if args.data:
        data = DataConfig(path=args.data, text_field=args.text_field, seq_len=length, stride=args.stride)
        results |= score_text(model, pretrained.tokenizer, data)
        say(table((name, f"{value:,}" if name == "tokens" else f"{value:.4f}") for name, value in results.items()))
    if args.tasks:
        from flatlm.models.harness import run_tasks

        results["tasks"] = tasks = run_tasks(model, pretrained.tokenizer, args.tasks.split(","), args.shots, args.limit)
        say(table((task, name, f"{value:.4f}") for task, scores in tasks.items() for name, value in scores.items()))
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        write_text(args.json, json.dumps(results, indent=2))


if __name__ == "__main__":
    with command():
        main()
