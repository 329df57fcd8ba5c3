"""Tiny Shakespeare by characters, from launch to exit, beside the peer on nanoGPT's CPU recipe. A repeat is a seed.

python -m benchmarks.shakespeare tinyshakespeare.txt
"""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import Result, alternate, parser, python, ratio, show, train_py


def plot(results: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="tight")
    axes = figure.subplots()
    for name, (run, *_) in results.items():
        [line] = axes.plot(
            *zip(*((row["train_sec"], row["loss"]) for row in run["rows"]), strict=True), label=name, lw=1
        )
        axes.plot(run["seconds"], run["final_val_loss"], "o", color=line.get_color())
    axes.axhline(1.88, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="seconds", ylabel="loss", ylim=(1.2, 3))
    axes.set_title("Lines: training loss by training time. Dots: validation loss at exit", fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("text", type=lambda name: Path(name).resolve())
    flags.add_argument("--compile", type=int, default=0, help="1 compiles the peer")
    flags.add_argument("--best", action="store_true", help="run shakespeare-best.yaml too")
    flags.add_argument("--plot", type=Path)
    args = flags.parse_args()
    sides = {
        "flatlm": lambda seed: train_py("configs/shakespeare.yaml", f"data.path={args.text}", f"seed={seed}"),
        "peer": lambda seed: python(
            "-m", "benchmarks.peer", "--text", args.text, "--seed", seed, "--compile", args.compile
        ),
    }
    if args.best:
        sides["flatlm, best"] = lambda seed: train_py(
            "configs/shakespeare-best.yaml", f"data.path={args.text}", f"seed={seed}"
        )
    show(results := alternate(sides, args.repeats), "seconds", "final_val_loss")
    ratio(results, "peer", "flatlm", "seconds")
    if args.plot:
        plot(results, args.plot)
