"""Tiny Shakespeare by characters, from launch to exit, beside the peer on nanoGPT's CPU recipe. A repeat is a seed.

python -m benchmarks.shakespeare input.txt
"""

from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import Result, alternate, existing_file, parser, python, ratio, show, train_py

TARGET = 1.88


def plot(results: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="tight")
    axes = figure.subplots()
    for name, (run, *_) in results.items():
        [line] = axes.plot(
            *zip(*((row["train_sec"], row["loss"]) for row in run["rows"]), strict=True), label=name, lw=1
        )
        axes.plot(run["seconds"], run["final_val_loss"], "o", color=line.get_color())
    axes.axhline(TARGET, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="seconds", ylabel="loss", ylim=(1.2, 3))
    axes.set_title("Lines: training loss by training time. Dots: validation loss at exit", fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)


def ours(recipe: str, seed: int) -> Result:
    settings = (f"data.path={ARGS.text}", f"train.precision={ARGS.precision}", f"seed={seed}")
    return train_py(f"configs/{recipe}.yaml", *settings)


def peer(compiled: int, seed: int) -> Result:
    options = ("--text", ARGS.text, "--precision", ARGS.precision, "--seed", seed, "--compile", compiled)
    return python("-m", "benchmarks.peer", *options)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=existing_file, help="a copy of the text that configs/shakespeare.yaml fetches")
    flags.add_argument("--compile", type=int, choices=[0, 1], help="only the eager peer, or only the compiled one")
    flags.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of every side")
    flags.add_argument("--best", action="store_true", help="run shakespeare-best.yaml too")
    flags.add_argument("--plot", type=Path, help="where to draw loss against time")
    ARGS = flags.parse_args()
    peers = {name: partial(peer, n) for n, name in enumerate(["peer", "peer, compiled"]) if ARGS.compile in (None, n)}
    sides = {"flatlm": partial(ours, "shakespeare"), **peers}
    if ARGS.best:
        sides["flatlm, best"] = partial(ours, "shakespeare-best")
    show(results := alternate(sides, ARGS.repeats), "seconds", "final_val_loss")
    for name in peers:
        ratio(results, name, "flatlm", "seconds")
    for name, runs in results.items():
        print(f"{name}: {sum(run['final_val_loss'] <= TARGET for run in runs)} of {len(runs)} seeds reach {TARGET}")
    if ARGS.plot:
        plot(results, ARGS.plot)
