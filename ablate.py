"""Test whether a change helps: train each variant on the same seeds and batches, and compare the validation losses.

    python ablate.py --vary optim.name=adamw,muon --tune optim.lr=0.003,0.01,0.03 --seeds 3
    python ablate.py --vary config=configs/25m.yaml,configs/25m-modern.yaml --equal time --seconds 600
    python ablate.py --against HEAD                   compare the working tree with a commit, adding seeds as needed
    python ablate.py --from runs/base --cooldown 500 --vary data.path=a.jsonl,b.jsonl --set data.val_path=val.jsonl
    python ablate.py runs/before runs/after           compare existing runs, and list the settings that differ
    python ablate.py runs/*                           list existing runs, with their parents and scores

Each comparison ends in a verdict: better, worse, unclear or broken. docs/experiments.md has the method.
Run the same command again to resume a sweep. A finished run is reused only if its config and the code are unchanged.
"""

import argparse
from pathlib import Path

from flatlm.common.console import command
from flatlm.common.errors import UserError
from flatlm.lab.reports import write_json
from flatlm.lab.verdicts import DEFAULT_MAX_SEEDS, MOST_SEEDS


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flag = parser.add_argument
    flag("runs", nargs="*", type=Path, metavar="RUN", help="list and compare these existing runs, without training")
    flag("--config", metavar="F", help="the YAML config file (default: configs/tiny.yaml)")
    flag("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override keys in all variants")
    flag("--vary", action="append", default=[], metavar="KEY=A,B", help="or config=F,G; repeat the flag for a grid")
    flag("--tune", action="append", default=[], metavar="KEY=A,B,C", help="first pick each variant's best value")
    flag("--against", metavar="REV", help="compare the working tree with this git revision")
    flag("--candidate", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="for the working tree only")
    flag("--from", dest="branch", metavar="CHECKPOINT", help="start every run from this checkpoint and its settings")
    flag("--cooldown", type=int, metavar="N", help="with --from: decay the learning rate over N steps")
    flag("--seeds", type=int, default=3, metavar="N", help="seeds to train before the first verdict (default: 3)")
    flag("--max-seeds", type=int, metavar="N", help="add seeds while unclear (default: 6 with --against)")
    costs = ["tokens", "flops", "time", "nothing"]
    flag("--equal", choices=costs, default="tokens", help="the cost that all variants share (default: tokens)")
    flag("--seconds", type=float, help="training time for --equal time (default: what the first variant takes)")
    flag("--timeout", type=float, metavar="SECONDS", help="stop a run that takes longer, and report it as broken")
    flag("--jobs", type=int, metavar="N", help="runs to train at once (default: one per GPU, or one per CPU core)")
    flag("--name", help="the sweep's folder in log.out_dir; with --against, the trial's name in ledger.jsonl")
    flag("--json", type=Path, metavar="OUT", help="also write the verdicts to this file")
    flag("--trust-code", action="store_true", help="allow running the code that a checkpoint's config names")
    return parser


def check_flags(args: argparse.Namespace) -> None:
    if [bool(args.runs), bool(args.vary or args.tune), bool(args.against)].count(True) != 1:
        raise UserError("choose one way to compare: --vary and --tune, --against REV, or the folders of existing runs")
    if args.seeds < (0 if args.tune else 1):
        raise UserError("--seeds must be at least 1, or 0 to stop after --tune")
    if args.max_seeds is not None and not 1 <= args.max_seeds <= MOST_SEEDS:
        raise UserError(f"--max-seeds must be from 1 to {MOST_SEEDS}")
    if args.timeout is not None and not args.timeout > 0:
        raise UserError("--timeout must be above 0")
    if args.seconds is not None and not (args.equal == "time" and args.seconds > 0):
        raise UserError("--seconds must be above 0, and needs --equal time")
    if args.candidate and not args.against:
        raise UserError("--candidate needs --against REV. To compare settings of the same code, use --vary")
    if args.cooldown is not None and not args.branch:
        raise UserError("--cooldown needs --from CHECKPOINT")
    if args.branch and not (args.vary or args.tune):
        raise UserError("--from needs --vary KEY=A,B or --tune KEY=A,B,C")


def main(jobs: int | None = 1) -> None:
    """Run the command. `jobs` is the default of --jobs, so a program that calls main() trains one run at a time."""
    parser = make_parser()
    parser.set_defaults(jobs=jobs)
    args = parser.parse_args()
    check_flags(args)
    if args.json:
        # If this comparison fails, a script must not read the previous verdict as the new one.
        args.json.unlink(missing_ok=True)
    if args.seconds:
        args.set.append(f"train.minutes={args.seconds / 60}")
    if args.cooldown is not None:
        args.set.append(f"schedule.cooldown={args.cooldown}")
    most = args.max_seeds or max(args.seeds, DEFAULT_MAX_SEEDS if args.against else 0)
    args.looks = range(min(args.seeds, most), most + 1)  # the numbers of seeds at which the test may stop
    # This import is late because --against must give its verdict even if an edit has broken config.py or model.py.
    if args.against:
        from flatlm.lab.against import compare
    elif args.runs:
        from flatlm.lab.listing import compare
    else:
        from flatlm.lab.ablation import compare
    result = compare(args)
    if args.json:
        write_json(args.json, result)


if __name__ == "__main__":
    with command():
        main(jobs=None)
