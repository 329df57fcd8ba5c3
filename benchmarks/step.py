"""The 25M model's step of 8 x 1,024 tokens: beside the peer, the best matmul rate, dropout, and a second process.

python -m benchmarks.step [peer] [dropout] [processes] [onednn]
"""

from collections.abc import Callable

import torch

from benchmarks.common import (
    DEVICE,
    QUIET,
    Result,
    add_parts,
    alternate,
    now,
    parser,
    python,
    ratio,
    show,
    spread,
    train_py,
)
from flatlm.common import hardware
from flatlm.common.hardware import DTYPES
from flatlm.layers.kernels import cpu

SETTINGS = [
    "data.path=builtin:python",
    "data.val_fraction=0",
    "train.batch_size=8",
    *QUIET,
]
TWO_PROCESSES = ("-m", "accelerate.commands.launch", "--config_file", "accelerate_configs/cpu_ddp.yaml")


def matmul_rate(precision: str) -> float:
    """The best FLOP/s seen at any of several shapes, from torch's default library or the one that cpu.py picks."""
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")
    hardware.keep_freed_memory()  # or page faults would lower it
    rates, side = [], 2048 if DEVICE.type == "cpu" else 8192
    for rows, inner, columns in [(side, side, side), (2 * side, 1280, 320), (2 * side, 320, 1280)]:
        x, weight = (torch.randn(n, inner, device=DEVICE, dtype=DTYPES[precision]) for n in (rows, columns))
        for multiply in [torch.nn.functional.linear, cpu.linear] * 8:
            began = now()
            multiply(x, weight)
            rates.append(2 * rows * inner * columns / (now() - began))
    return max(rates)


def ours(*settings: str, launcher: tuple[str, ...] = ()) -> Result:
    return train_py(
        "configs/25m.yaml", *SETTINGS, "model.dropout=0", f"train.max_steps={ARGS.steps}", *settings, launcher=launcher
    )


def beside_peer(precision: str) -> None:
    def peer(*flags: object) -> Result:
        return python("-m", "benchmarks.peer", "--steps", ARGS.steps, "--precision", precision, *flags)

    sides: dict[str, Callable[[int], Result]] = {
        "peer": lambda _: peer(),
        "peer, compiled": lambda _: peer("--compile", 1),
        "flatlm": lambda _: ours(f"train.precision={precision}"),
        "flatlm, compiled": lambda _: ours(f"train.precision={precision}", "train.compile=true"),
    }
    if DEVICE.type == "cpu":  # where train.py splits the step into four micro-batches
        sides["peer, compiled, accumulating"] = lambda _: peer("--compile", 1, "--accumulate", 4)
    rate, results = matmul_rate(precision), alternate(sides, ARGS.repeats)
    rate = max(rate, matmul_rate(precision))
    show(results, "tokens_per_sec", "peak_memory_mb")
    for side in ("flatlm", "flatlm, compiled"):
        for rival in (name for name in sides if name.startswith("peer")):
            ratio(results, side, rival, "tokens_per_sec")
            ratio(results, side, rival, "peak_memory_mb")
        flops = [run["tokens_per_sec"] * run["flops_per_token"] for run in results[side]]
        share = spread([f / rate for f in flops])
        print(f"{precision}, {side}, share of the best matmul ({rate / 1e9:,.0f} GFLOP/s): {share}")
        if ARGS.peak_tflops:
            print(f"model FLOPs utilisation: {spread([f / ARGS.peak_tflops / 1e12 for f in flops])}")


def with_dropout(precision: str) -> None:
    chosen = f"train.precision={precision}"
    sides = {"no dropout": lambda _: ours(chosen), "dropout": lambda _: ours(chosen, "model.dropout=0.1")}
    show(results := alternate(sides, ARGS.repeats), "tokens_per_sec")
    ratio(results, "dropout", "no dropout", "tokens_per_sec")


def second_process() -> None:
    settings = ("train.device=cpu", "train.threads=1")
    sides = {"one": lambda _: ours(*settings), "two": lambda _: ours(*settings, launcher=TWO_PROCESSES)}
    show(results := alternate(sides, ARGS.repeats), "tokens_per_sec")
    ratio(results, "two", "one", "tokens_per_sec")


def with_onednn() -> None:
    """Only AMD processors with AVX-512 take that path."""
    run_next = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    without = ("-c", f"from flatlm.layers.kernels import cpu; cpu.ONEDNN = False; {run_next}")
    settings = ("train.device=cpu", "train.precision=fp32")
    sides = {"oneDNN": lambda _: ours(*settings), "MKL": lambda _: ours(*settings, launcher=without)}
    show(results := alternate(sides, ARGS.repeats), "tokens_per_sec")
    ratio(results, "oneDNN", "MKL", "tokens_per_sec")


if __name__ == "__main__":
    flags = parser(__doc__)
    add_parts(flags, ["peer", "dropout", "processes", "onednn"])
    flags.add_argument("--steps", type=int, default=3 if DEVICE.type == "cpu" else 50, help="the first is not timed")
    flags.add_argument("--peak-tflops", type=float, help="the GPU's rated peak, for model FLOPs utilisation")
    flags.add_argument("--precision", nargs="+", choices=list(DTYPES), help="default: fp32, and bf16 if it is native")
    ARGS = flags.parse_args()
    for name in ARGS.precision or ["fp32"] + ["bf16"] * hardware.has_bf16(DEVICE):
        if "peer" in ARGS.parts:
            beside_peer(name)
        if "dropout" in ARGS.parts:
            with_dropout(name)
    if "processes" in ARGS.parts:
        second_process()
    if "onednn" in ARGS.parts and cpu.ONEDNN:
        with_onednn()
