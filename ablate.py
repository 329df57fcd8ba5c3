"""Did it help? Trains each variant on the same seeds and batches, and compares each with the first.

    python ablate.py --vary optim.name=adamw,muon --tune optim.lr=0.003,0.01,0.03 --seeds 3
    python ablate.py --vary config=configs/25m.yaml,configs/25m-modern.yaml --equal time --seconds 600

Run the same command again to resume it. A finished run is reused only if its config and the code are unchanged.
"""

import argparse
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

from config import Config
from config_io import config_parser, load_config, to_yaml, updated
from flatlm.common import provenance
from flatlm.common.console import DivergedError, RunError, UserError, command, say, silence, warn, write_text
from flatlm.text.sources import digest
from flatlm.tools.comparison import Outcome, Variant, choose_metric, report
from flatlm.training.resolving import trusted
from pretrained import open_model
from train import train

TUNING_SEED = 1_000_000  # added to the config's, so that no variant is tuned on a seed that it is judged on
PROBE_STEPS = 20
UNFINISHED = ("interrupted", "out of time")


def parse_axis(text: str) -> list[str]:
    """key=a,b as [key=a, key=b]. Commas inside brackets belong to a value."""
    key, _, values = text.partition("=")
    if not values:
        raise UserError(f"{text}: write key=a,b, such as optim.name=adamw,muon")
    return [f"{key}={value}" for value in re.split(r",(?![^\[\]{}]*[\]}])", values)]


def plan_of(config: Config) -> dict[str, Any]:
    with silence():
        return train(config, dry_run=True)


def outside_inputs(config: Config) -> list[Any]:
    """What decides a run besides its config and its data: the starting weights and the code."""
    start = config.model.init_from
    weights = start and open_model(start, trust_code=trusted(config)).fingerprint()
    return [weights, provenance.CODE, provenance.code_files(config.named_code)]


def read_summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_bytes()) if (run / "summary.json").exists() else {}


def why_again(run: Path, config: Config) -> str | None:
    """What has changed since this variant and seed were last trained, if they were."""
    stem = run.name.rpartition("-")[0]
    earlier = [path.parent for path in run.parent.glob(f"{stem}-*/summary.json")]
    if run.exists() or not earlier:
        return None
    files = read_summary(max(earlier, key=lambda path: path.stat().st_mtime)).get("files")
    if files and (changed := provenance.changed_files(files, provenance.code_files(config.named_code))):
        return f"{', '.join(changed)} changed"
    return "its settings, data or starting weights changed"


def run_once(config: Config, name: str, folder: Path) -> Outcome:
    config = updated(config, {"log": {"out_dir": str(folder / "runs"), "plot": False, "sample_interval": 0}})
    key = digest(to_yaml(config), plan_of(config)["data"], outside_inputs(config))[:8]
    run = folder / "runs" / f"{re.sub(r'[^A-Za-z0-9_.=-]+', '_', name)[:100]}-seed{config.seed}-{key}"
    summary = read_summary(run)
    was_done = summary.get("status") not in (None, *UNFINISHED)
    if reason := why_again(run, config):
        say(f"{name}, seed {config.seed}: training again, because {reason}")
    if not was_done:
        try:
            with silence():
                summary = train(config, run.name, resume=True)
        except DivergedError:
            summary = {"status": "diverged"}
            write_text(run / "summary.json", json.dumps(summary))
    if summary["status"] in UNFINISHED:
        raise RunError(f"{summary['status']}. Run the same command again to continue")
    loss = summary.get("final_val_loss")
    result = summary["status"] + (f", val_loss {loss:.4f}" if loss else "") + (" (reused)" if was_done else "")
    say(f"{name}, seed {config.seed}: {result}")
    return Outcome(run, summary)


def equalize(variants: list[Variant], args: argparse.Namespace, folder: Path) -> None:
    """Give each the first's tokens, or the steps that it takes in the same time, so that every schedule completes."""
    plans = [plan_of(variant.config) for variant in variants]
    for variant, plan in zip(variants, plans, strict=True):
        if not any(part["use"] == "validation" for part in plan["data"]):
            raise UserError(f"{variant.name} has no validation data to be compared on. Set data.val_fraction")
    if args.equal == "tokens":
        for variant, plan in zip(variants, plans, strict=True):
            steps = round(plan["steps"] * plans[0]["tokens"] / plan["tokens"])
            variant.config = updated(variant.config, {"train.max_steps": max(1, steps)})
    elif args.equal == "time":
        seconds = args.seconds
        for variant, plan in zip(variants, plans, strict=True):
            probe = {"train.max_steps": PROBE_STEPS, "optim": {"lr": 0, "matrix_lr": 0}, "eval.max_batches": 1}
            timed = run_once(updated(variant.config, probe), f"{variant.name} timing", folder).summary
            per_step = timed["tokens"] / timed["steps"] / timed["tokens_per_sec"]
            seconds = seconds or per_step * plan["steps"]
            variant.config = updated(variant.config, {"train.max_steps": max(1, round(seconds / per_step))})


def tune(variant: Variant, axes: list[list[str]], folder: Path) -> None:
    scores = {}
    for choice in itertools.product(*axes):
        config = updated(variant.config, {"seed": variant.config.seed + TUNING_SEED}, choice)
        loss = run_once(config, " ".join([variant.name, *choice]), folder).score("val_loss")
        scores[choice] = loss if math.isfinite(loss) else math.inf
    variant.tuned = min(scores, key=scores.__getitem__)
    variant.config = updated(variant.config, {}, variant.tuned)
    for axis, chosen in zip(axes, variant.tuned, strict=True):
        try:
            ordered = sorted(axis, key=lambda setting: float(setting.partition("=")[2]))
        except ValueError:  # not numbers, so there is no edge
            continue
        if chosen in (ordered[0], ordered[-1]):
            variant.caveats.append(
                f"{variant.name}: the best value, {chosen}, is at the edge of the grid. Widen --tune"
            )
            warn(variant.caveats[-1])


def main() -> None:
    parser = config_parser(__doc__)
    parser.add_argument(
        "--vary", action="append", required=True, metavar="KEY=A,B", help="or config=F,G; several cross"
    )
    parser.add_argument("--tune", action="append", default=[], metavar="KEY=A,B,C", help="for each variant, first")
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--equal", choices=["tokens", "time", "nothing"], default="tokens")
    parser.add_argument("--seconds", type=float, help="of training for --equal time (default: what the first takes)")
    parser.add_argument("--name", help="of the folder in log.out_dir (default: from the keys that vary)")
    args = parser.parse_args()
    if args.seeds < 1:
        raise UserError("--seeds must be at least 1")
    keys = [axis.partition("=")[0] for axis in args.vary]
    if args.equal != "nothing" and {"train.max_steps", "train.max_tokens", "train.epochs"} & set(keys):
        raise UserError(f"--equal {args.equal} would undo a budget that varies. Add --equal nothing")

    variants: list[Variant] = []
    for choice in itertools.product(*map(parse_axis, args.vary)):
        file = next((c.removeprefix("config=") for c in choice if c.startswith("config=")), args.config)
        config = load_config(file, args.set + [c for c in choice if not c.startswith("config=")])
        config.trust_code = args.trust_code
        name = " ".join(choice)
        repeats = sum(variant.choice == choice for variant in variants)
        variants.append(Variant(f"{name} ({repeats + 1})" if repeats else name, choice, config))
    axes, first = [parse_axis(axis) for axis in args.tune], variants[0].config
    for setting in itertools.chain(*axes):
        updated(first, {}, [setting])  # a mistake should not wait until its turn
    folder = Path(first.log.out_dir, args.name or "-".join(["ablate", *keys])).expanduser()

    equalize(variants, args, folder)
    for variant in variants if axes else []:
        tune(variant, axes, folder)
    for seed, variant in itertools.product(range(first.seed, first.seed + args.seeds), variants):
        variant.outcomes[seed] = run_once(updated(variant.config, {"seed": seed}), variant.name, folder)
    say("\n" + report(variants, choose_metric(variants), folder))
    say(f"saved in {folder}: table.md, results.csv, curves.csv and plots")


if __name__ == "__main__":
    with command():
        main()
