"""Tests and times flatlm on this machine's GPU, and writes one report to send us. Run it with scripts/gpu.

It runs tests/test_gpu.py, times each fast path on and off, and times the 124M and 25M steps beside compiled
Transformers, on random tokens. Without a GPU it does the same on the CPU, with one shrunken model and nothing compiled.
A part that fails or runs out of time is reported, and the rest run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tokenizers

from benchmarks.common import DEVICE, QUIET, ROOT, Result
from config_io import load_config
from flatlm.common import hardware, provenance
from flatlm.common.console import table

SECONDS, VOCABULARY = 900, 50257
IS_SMALL = DEVICE.type == "cpu"
SMALL = ["model.n_layers=1", "model.d_model=64", "model.n_heads=2", "model.parameters=null", "data.seq_len=64"]
STEPS, ROWS = (4, 4) if IS_SMALL else (20, 64)


class PartError(Exception):
    pass


def run(*arguments: object, seconds: float) -> str:
    command = [os.environ.get("PYTHON_EXEC", sys.executable), *map(str, arguments)]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=max(seconds, 1))
    except subprocess.TimeoutExpired:
        raise PartError(f"stopped after {seconds:.0f} s") from None
    if done.returncode:
        raise PartError((done.stdout + done.stderr)[-6000:])
    return done.stdout


def run_tests(folder: Path, seconds: float) -> str:
    results = folder / "tests.xml"
    run(
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--noconftest",
        f"--junitxml={results}",
        "tests/test_gpu.py",
        "tests/test_decoder.py::test_cuda_graphs_give_the_plain_tokens",
        seconds=seconds,
    )
    cases = ElementTree.parse(results).iter("testcase")
    return table(("passed" if case.find("skipped") is None else "skipped", case.get("name")) for case in cases)


def write_data(folder: Path) -> list[str]:
    """Random ids, and a stand-in for GPT-2's tokenizer that has its size."""
    words = {str(i): i for i in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")).save(str(folder / "tokenizer.json"))
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(VOCABULARY, size=2_000_000))
    return [f"data.tokenizer={folder}", f"data.path={folder / 'ids.npy'}", "data.val_fraction=0"]


def time_ours(recipe: str, settings: list[str], folder: Path, seconds: float) -> Result:
    run(
        "train.py",
        "--config",
        recipe,
        "--run-name",
        recipe,
        "--set",
        *settings,
        f"log.out_dir={folder}",
        seconds=seconds,
    )
    return json.loads((folder / recipe / "summary.json").read_bytes())


def time_peer(recipe: str, settings: list[str], seconds: float) -> Result:
    config = load_config(recipe, settings)
    model, length = config.model, config.data.row_length
    shape = {"n_layer": model.n_layers, "n_embd": model.d_model, "n_head": model.n_heads}
    shape |= {"n_positions": model.max_positions or length, "vocab_size": model.vocab_size or VOCABULARY}
    rows_at_once = 2 ** int(np.log2(max(1, hardware.total_memory(DEVICE) / 2**31)))  # its logits take most of that
    flags = [
        "--shape",
        json.dumps(shape),
        "--rows",
        ROWS,
        "--length",
        length,
        "--steps",
        STEPS,
        "--compile",
        int(not IS_SMALL),
    ]
    flags += [
        "--accumulate",
        max(1, ROWS // rows_at_once),
        "--precision",
        hardware.precision(hardware.features(DEVICE)),
    ]
    return json.loads(run("-m", "benchmarks.peer", *flags, seconds=seconds).splitlines()[-1])


def describe_step(ours: Result) -> str:
    flops, peak = ours["tokens_per_sec"] * ours["flops_per_token"], hardware.peak_flops(DEVICE)
    share = f"{flops / peak:.1%} of {peak / 1e12:.0f} TFLOP/s" if peak else "this device's peak is not known"
    lines = {
        "settings": ", ".join(
            f"{key} {ours[key]}" for key in ("parameters", "precision", "compile", "micro_batch_size")
        ),
        "tokens/s": f"{ours['tokens_per_sec']:,.0f}",
        "MFU": f"{flops / 1e12:.3g} TFLOP/s; {share}",
        "memory": f"peak {ours['peak_memory_mb']:,.0f} MB; the plan estimated {ours['planned_memory_mb']:,.0f} MB",
    }
    return table(lines.items())


def describe_peer(peer: Result, ours: Result | None) -> str:
    text = f"tokens/s {peer['tokens_per_sec']:,.0f}, peak memory {peer['peak_memory_mb']:,.0f} MB"
    return text + (f"; flatlm is {ours['tokens_per_sec'] / peer['tokens_per_sec']:.2f} times as fast" if ours else "")


def describe_graphed(graphed: Result, plain: Result | None) -> str:
    text = f"tokens/s {graphed['tokens_per_sec']:,.0f}, last loss {graphed['final_loss']:.4f}"
    return text + (f"; without the graph {plain['tokens_per_sec']:,.0f} and {plain['final_loss']:.4f}" if plain else "")


def main(report: Path, folder: Path) -> int:
    deadline, failed, timed = time.monotonic() + SECONDS, [], {}
    os.environ["FLATLM_CACHE"] = str(folder / "cache")
    settings = [*write_data(folder), *QUIET, *(SMALL if IS_SMALL else []), "model.dropout=0"]
    settings += [f"train.max_steps={STEPS}", f"train.batch_size={ROWS}", "schedule.warmup_steps=0", "optim.ema_decay=0"]
    settings += [f"train.compile={not (IS_SMALL or hardware.missing_for_compile(DEVICE))}"]  # as `auto` would

    def part(name: str, side: str, seconds: float) -> str:
        if side == "tests":
            return run_tests(folder, seconds)
        if side == "fast paths":
            return run("-m", "benchmarks.gpu_paths", seconds=seconds).strip()
        if side == "flatlm":
            timed[name] = time_ours(name, settings, folder / "plain", seconds)
            return describe_step(timed[name])
        if side == "as one CUDA graph":
            graphed = time_ours(name, [*settings, "train.compile_mode=reduce-overhead"], folder / "graphed", seconds)
            return describe_graphed(graphed, timed.get(name))
        return describe_peer(time_peer(name, settings, seconds), timed.get(name))

    text = f"# flatlm on {hardware.device_name(DEVICE)}{', at a small size' if IS_SMALL else ''}\n\n"
    text += f"commit {provenance.commit()}, {provenance.versions()}\n{hardware.features(DEVICE)}\n"
    recipes = ["25m"] if IS_SMALL else ["124m", "25m"]
    parts = [("GPU", "tests"), *((recipe, "flatlm") for recipe in recipes), ("GPU", "fast paths")]
    parts += [("25m", "as one CUDA graph")] * (not IS_SMALL) + [(recipe, "compiled Transformers") for recipe in recipes]
    for name, side in parts:
        print(f"{name}, {side} ...", flush=True)
        try:
            result = part(name, side, min(deadline - time.monotonic(), SECONDS / 3))
        except PartError as error:
            result = f"FAILED: {error}"
            failed.append(f"{name}, {side}")
        text += f"\n## {name}, {side}\n\n```\n{result}\n```\n"
        report.write_text(text, encoding="utf-8")
    print(f"{text}\nwrote {report}" + (f"; failed: {'; '.join(failed)}" if failed else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("report", nargs="?", type=Path, default=Path("gpu-report.md"))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(flags.parse_args().report, Path(scratch)))
