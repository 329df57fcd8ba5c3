"""Tiny Shakespeare by characters, from launch to exit, beside the peer on nanoGPT's CPU recipe. A repeat is a seed.

python -m benchmarks.shakespeare input.txt
python -m benchmarks.shakespeare input.txt --record --compile 0 --repeats 5 --precision auto
"""

import statistics
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import Result, alternate, existing_file, parser, python, ratio, show, train_py

TARGET, RECORD = 1.88, 1.4697  # what nanoGPT publishes for a CPU, and for a GPU


def plot(results: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="tight")
    axes = figure.subplots()
    for name, (run, *_) in results.items():
        [line] = axes.plot(
            *zip(*((row["train_sec"], row["loss"]) for row in run["rows"]), strict=True), label=name, lw=1
        )
        axes.plot(run["seconds"], run["final_val_loss"], "o", color=line.get_color())
    for loss in (TARGET, RECORD):
        axes.axhline(loss, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="seconds", ylabel="loss", ylim=(1.1, 3))
    axes.set_title("Lines: training loss by training time. Dots: validation loss at exit", fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)


def report_record(results: dict[str, list[Result]], peers: list[str]) -> None:
    runs = results["flatlm, record"]
    losses = [run["final_val_loss"] for run in runs]
    print(f"record: mean {statistics.mean(losses):.4f} against {RECORD}, of", *(f"{loss:.4f}" for loss in losses))
    print(f"record: {runs[0]['tokens'] * runs[0]['flops_per_token']:.3g} FLOPs")
    for name in peers:
        ratio(results, "flatlm, record", name, "seconds")


def ours(recipe: str, seed: int) -> Result:
    settings = (f"data.path={ARGS.text}", f"train.precision={ARGS.precision}", f"seed={seed}")
    return train_py(f"configs/{recipe}.yaml", *settings)


def peer(compiled: int, seed: int) -> Result:
    precision = "fp32" if ARGS.precision == "auto" else ARGS.precision
    options = ("--text", ARGS.text, "--precision", precision, "--seed", seed, "--compile", compiled)
    return python("-m", "benchmarks.peer", *options)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=existing_file, help="a copy of the text that configs/shakespeare.yaml fetches")
    flags.add_argument("--compile", type=int, choices=[0, 1], help="only the eager peer, or only the compiled one")
    flags.add_argument("--precision", choices=["fp32", "bf16", "auto"], default="fp32", help="auto: each as it comes")
    flags.add_argument("--best", action="store_true", help="run shakespeare-best.yaml too")
    flags.add_argument("--record", action="store_true", help="run shakespeare-record.yaml too")
    flags.add_argument("--plot", type=Path, help="where to draw loss against time")
    ARGS = flags.parse_args()
    peers = {name: partial(peer, n) for n, name in enumerate(["peer", "peer, compiled"]) if ARGS.compile in (None, n)}
    sides = {"flatlm": partial(ours, "shakespeare"), **peers}
    if ARGS.best:
        sides["flatlm, best"] = partial(ours, "shakespeare-best")
    if ARGS.record:
        sides["flatlm, record"] = partial(ours, "shakespeare-record")
    show(results := alternate(sides, ARGS.repeats), "seconds", "final_val_loss")
    for name in peers:
        ratio(results, name, "flatlm", "seconds")
    for name, runs in results.items():
        print(f"{name}: {sum(run['final_val_loss'] <= TARGET for run in runs)} of {len(runs)} seeds reach {TARGET}")
    if ARGS.record:
        report_record(results, list(peers))
    if ARGS.plot:
        plot(results, ARGS.plot)
