"""Each fast path, on and off: the time of a forward and backward pass, and how far the two gradients differ.

python -m benchmarks.gpu_paths [NAME ...]

The model is two blocks of the 124M's width with GPT-2's vocabulary, or on a CPU a tiny one.
"""

import argparse
import contextlib
import copy
import dataclasses
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import model as model_py
from benchmarks.common import DEVICE, now
from config import ModelConfig
from flatlm.common import hardware
from flatlm.common.console import table
from flatlm.common.hardware import DTYPES
from flatlm.layers import fast, head
from flatlm.layers.compiling import compile_model
from flatlm.layers.kernels.trials import TOLERANCE

Switch = Callable[[Any], contextlib.AbstractContextManager[Any]]  # from the model, to the model that is to run
PRECISION = hardware.precision(hardware.features(DEVICE))


def during(context: Callable[[], Any]) -> Switch:
    @contextlib.contextmanager
    def switch(model: Any) -> Iterator[Any]:
        with context():
            yield model

    return switch


def without(kernel: str) -> Switch:
    off: dict[str, Any] = {kernel: False}
    return during(lambda: patch.dict(hardware._features, {DEVICE.type: hardware.features(DEVICE)._replace(**off)}))


def compiled(model: Any) -> contextlib.AbstractContextManager[Any]:
    compile_model(twin := copy.deepcopy(model), "default", fixed_shapes=True)
    return contextlib.nullcontext(twin)


def compiled_softmax(model: Any) -> contextlib.AbstractContextManager[Any]:
    (twin := copy.deepcopy(model)).compiled = True
    return contextlib.nullcontext(twin)


def compiled_plain_head() -> Any:
    """Inductor's kernel for the whole logits and their cross-entropy, in place of our chunked head."""

    def log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, how: Any) -> Any:
        return head.log_probs_of((hidden @ weight.T).float(), targets, weights, how.smoothing, how.entropy)

    return patch.object(head, "log_probs", torch.compile(log_probs))


@dataclasses.dataclass
class Path:
    on: Switch = contextlib.nullcontext
    off: Switch = contextlib.nullcontext
    needs: str | None = None  # a field of hardware.Features, or "compiler"
    switches: dict[str, Any] = dataclasses.field(default_factory=dict)
    documents: bool = False


PATHS = {
    "all, against torch's operators": Path(off=during(fast.plain)),
    "cuDNN attention": Path(off=without("cudnn"), needs="cudnn"),
    "varlen, documents": Path(off=without("varlen"), needs="varlen", documents=True),
    "varlen, a window": Path(off=without("varlen"), needs="varlen", switches={"window": 256}),
    "grouped_mm": Path(off=without("grouped_mm"), needs="grouped_mm", switches={"experts": 8}),
    "compiled softmax": Path(on=compiled_softmax, needs="compiler"),
    "our head, against Inductor's": Path(compiled_softmax, during(compiled_plain_head), needs="compiler"),
    "torch.compile": Path(on=compiled, needs="compiler"),
}


def measure(model: Any, ids: Tensor, lengths: tuple[int, ...] | None) -> tuple[float, Tensor]:
    """The median seconds of a pass, after two that may compile, and its gradient."""
    times = []
    for _ in range(5 if DEVICE.type == "cpu" else 12):
        model.zero_grad()
        began = now()
        with torch.autocast(DEVICE.type, DTYPES[PRECISION], enabled=PRECISION != "fp32"):
            loss = model(ids, ids.roll(1), torch.ones(ids.shape, device=DEVICE), lengths=lengths)
        (loss / ids.shape[1]).backward()
        times.append(now() - began)
    return statistics.median(times[2:]), torch.cat([p.grad.flatten() for p in model.parameters()])


def compare(path: Path, is_full: bool) -> tuple[float, float, float]:
    width, vocab, length = (320 if DEVICE.type == "cpu" else 768, 50257, 1024) if is_full else (64, 512, 64)
    shape = ModelConfig(n_layers=2, d_model=width, n_heads=width // 64, vocab_size=vocab, max_positions=length)
    torch.manual_seed(0)
    model = model_py.Transformer(dataclasses.replace(shape, **path.switches)).to(DEVICE)
    rows = 1 if DEVICE.type == "cpu" else 8
    ids = torch.randint(vocab, (rows, length), device=DEVICE)
    lengths = (length // 8, 3 * length // 8, length // 2) * rows if path.documents else None
    results = []
    for switch in (path.on, path.off):
        with switch(model) as switched:
            results.append(measure(switched, ids, lengths))
    (on, found), (off, expected) = results
    return on, off, float((found - expected).norm() / expected.norm())


def main(names: list[str], is_full: bool) -> int:
    hardware.choose_device("auto")
    hardware.keep_freed_memory()
    available = hardware.features(DEVICE)._asdict() | {"compiler": is_full and not hardware.missing_for_compile(DEVICE)}
    rows, failed = [["path", "ms on", "ms off", "off / on", "gradients differ by"]], False
    for name, path in PATHS.items():
        if names and not any(part in name for part in names):
            continue
        if path.needs and not available[path.needs]:
            rows.append([name, "not on this device", "", "", ""])
            continue
        try:
            on, off, difference = compare(path, is_full)
        except Exception as error:  # the report should have the other paths too
            rows.append([name, "FAILED", "", "", repr(error)[:300]])
        else:
            verdict = f"{difference:.1e}" + ("" if difference <= TOLERANCE else " FAILED")
            rows.append([name, f"{1e3 * on:.1f}", f"{1e3 * off:.1f}", f"{off / on:.2f}", verdict])
        failed |= any("FAILED" in cell for cell in rows[-1])
    print(table(rows))
    return int(failed)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("names", nargs="*", help="only the paths whose names hold one of these")
    flags.add_argument(
        "--full", action="store_true", help="on a CPU: the 25M's width and vocabulary, and torch.compile"
    )
    args = flags.parse_args()
    sys.exit(main(args.names, args.full or DEVICE.type != "cpu"))
