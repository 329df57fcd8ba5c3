"""CORE's choice tasks with ten shots: eval.py's scorer, against a forward pass for each choice.

python -m benchmarks.few_shot eval_bundle --tasks copa openbook_qa

Both sides tokenize, run the same model, and compute logits only for the tokens that are scored.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.common import DEVICE, Result, alternate, now, parser, ratio, show
from flatlm.common.console import command
from flatlm.evaluation.core import Scorer, Task, load_bundle, prompts_of, scored_spans
from flatlm.layers.head import IGNORE
from pretrained import open_model


def shots_once(scorer: Scorer, task: Task) -> list[bool]:
    return list(scorer.are_right(task, range(len(task.items))))


@torch.no_grad()
def pass_for_each_choice(scorer: Scorer, task: Task) -> list[bool]:
    right = []
    for index, item in enumerate(task.items):
        means = []
        for ids, start in scored_spans(task.kind, scorer.encode(prompts_of(task, index))):
            row, count = torch.tensor([ids[-scorer.context :]], device=DEVICE), len(ids) - start
            targets = row[:, 1:].clone()
            targets[:, :-count] = IGNORE
            means.append(float(scorer.model(row[:, :-1], targets, count=count).sum()) / count)
        right.append(np.argmax(means) == item.gold)
    return right


def timed(way: Callable[[Scorer, Task], list[bool]], scorer: Scorer, tasks: list[Task], repeat: int) -> Result:
    result: Result = {"seconds": 0.0, "right": 0}
    for task in tasks:
        began = now()
        result["right"] += sum(way(scorer, task))
        result[f"{task.label} seconds"] = now() - began
        result["seconds"] += result[f"{task.label} seconds"]
    return result


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("bundle", help="the folder of CORE's tasks")
    flags.add_argument("--model", default="openai-community/gpt2")
    flags.add_argument("--tasks", nargs="+", help="default: every multiple-choice task of the bundle")
    flags.add_argument("--limit", type=int, default=24, help="items of each task (default: %(default)s)")
    args = flags.parse_args()
    chosen = [task for task in load_bundle(args.bundle, args.limit) if task.label in (args.tasks or [task.label])]
    tasks = [dataclasses.replace(task, shots=10) for task in chosen if task.kind == "multiple_choice"]
    opened = open_model(args.model)
    scorer = Scorer(opened.load_for_inference(DEVICE), opened.config, opened.tokenizer)
    ways = {"shots once": shots_once, "a pass for each choice": pass_for_each_choice}
    for way in ways.values():  # to warm up
        way(scorer, dataclasses.replace(tasks[0], items=tasks[0].items[:2]))
    results = alternate(
        {name: functools.partial(timed, way, scorer, tasks) for name, way in ways.items()}, args.repeats
    )
    times = [*(f"{task.label} seconds" for task in tasks), "seconds"]
    show(results, *times, "right")
    for key in times:
        ratio(results, "a pass for each choice", "shots once", key)


if __name__ == "__main__":
    with command():
        main()
