"""Does 25m-modern.yaml reach, in half the time, the validation loss of ten minutes of 25m.yaml? A repeat is a seed.

python -m benchmarks.modern novels.jsonl speeches.jsonl
"""

import functools
import json
from pathlib import Path

from benchmarks.common import QUIET, Result, alternate, existing_file, parser, ratio, show, train_py

SHARED = ["data.val_fraction=0.05", "train.batch_size=2", "eval.interval=0", "eval.max_batches=12"]
# The steps that two CPU cores take in ten minutes and in under five. docs/benchmarks.md says how the rest was tuned.
TUNED = {
    "25m": ["train.max_steps=240", "optim.lr=4e-3", "schedule.warmup_ratio=0.9"],
    "25m-modern": ["train.max_steps=96", "optim.lr=2e-3", "schedule.warmup_ratio=0.1"],
}


def run(recipe: str, files: list[Path], seed: int) -> Result:
    sources = json.dumps([{"path": str(file)} for file in files], ensure_ascii=False)
    settings = [f"data.sources={sources}", *SHARED, *QUIET, *TUNED[recipe], f"seed={seed}"]
    result = train_py(f"configs/{recipe}.yaml", *settings)
    return result | {"train_sec": result["rows"][-1]["train_sec"]}


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("files", nargs="+", type=existing_file, help="mixed in equal shares")
    args = flags.parse_args()
    results = alternate({recipe: functools.partial(run, recipe, args.files) for recipe in TUNED}, args.repeats)
    show(results, "train_sec", "seconds", "final_val_loss")
    for key in ("train_sec", "seconds", "final_val_loss"):
        ratio(results, "25m-modern", "25m", key)
