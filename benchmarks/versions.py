"""train.py beside that of another checkout, each with its own copy of the config: did a change make it faster?

git worktree add ../before HEAD~1
python -m benchmarks.versions ../before --config configs/tiny.yaml
"""

from pathlib import Path

from benchmarks.common import ROOT, alternate, parser, ratio, show, train_py

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("other", type=Path, help="the other checkout")
    flags.add_argument("--config", default="configs/tiny.yaml")
    flags.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for both; give paths in full")
    args = flags.parse_args()
    if not (args.other / "train.py").is_file():
        flags.error(f"there is no train.py in {args.other}")
    sides = {
        "this": lambda seed: train_py(args.config, f"seed={seed}", *args.set, root=ROOT),
        "other": lambda seed: train_py(args.config, f"seed={seed}", *args.set, root=args.other),
    }
    show(results := alternate(sides, args.repeats), "tokens_per_sec", "seconds", "final_val_loss")
    ratio(results, "this", "other", "tokens_per_sec")
    ratio(results, "this", "other", "seconds")
