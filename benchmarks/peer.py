"""The peer: Transformers' GPT-2 in a plain PyTorch loop with fused AdamW. Run by the other benchmarks."""

import argparse
import functools
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from flatlm.common import hardware

DEVICE = hardware.default_device()
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
SHAPE_25M = {"n_layer": 6, "n_embd": 320, "n_head": 10, "n_positions": 4748}


@functools.cache
def loss_scaler(precision: str) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(DEVICE.type, enabled=precision == "fp16")


def build(args: argparse.Namespace, **shape: Any) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(args.seed)
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")
    config = GPT2Config(embd_pdrop=0, resid_pdrop=0, attn_pdrop=0, activation_function="gelu", use_cache=False, **shape)
    model = GPT2LMHeadModel(config).to(DEVICE).train()
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    return model, torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True)


def step(model: Any, optimizer: torch.optim.Optimizer, rows: torch.Tensor, precision: str, parts: int = 1) -> float:
    scaler = loss_scaler(precision)
    for part in rows.chunk(parts):
        with torch.autocast(DEVICE.type, HALF.get(precision), enabled=precision in HALF):
            loss = model(part[:, :-1], labels=part[:, :-1], shift_labels=part[:, 1:].contiguous()).loss
        scaler.scale(loss / parts).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss.item()


def time_steps(args: argparse.Namespace) -> dict[str, Any]:
    model, optimizer = build(args, **args.shape)
    model, times = torch.compile(model) if args.compile else model, []
    for _ in range(args.steps):
        rows = torch.randint(50257, (args.rows, args.length + 1), device=DEVICE)
        step(model, optimizer, rows, args.precision, args.accumulate)
        times.append(time.perf_counter())
    speed = args.rows * args.length * (args.steps - 1) / (times[-1] - times[0])
    return {"tokens_per_sec": speed, "peak_memory_mb": hardware.peak_memory_mb(DEVICE)}


def shakespeare(args: argparse.Namespace) -> dict[str, Any]:
    """nanoGPT's CPU recipe: 4 layers of 128, batches of 12 x 64, 2,000 steps at 1e-3 falling to 1e-4."""
    text = Path(args.text).read_text(encoding="utf-8")
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([index[character] for character in text], device=DEVICE), int(0.9 * len(text))
    eager, optimizer = build(args, vocab_size=len(index), n_layer=4, n_embd=128, n_head=4, n_positions=64)
    model, began, curve = torch.compile(eager) if args.compile else eager, time.perf_counter(), []
    for t in range(2000):
        for group in optimizer.param_groups:
            group["lr"] = (
                1e-3 * (t + 1) / 100 if t < 100 else 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (t - 100) / 1900))
            )
        rows = ids[torch.randint(cut - 64, (12, 1)) + torch.arange(65)]
        curve.append({"loss": step(model, optimizer, rows, args.precision), "train_sec": time.perf_counter() - began})
    inputs, targets = (
        F.pad(x, (0, -len(x) % 64), value=v).view(-1, 64) for x, v in ((ids[cut:-1], 0), (ids[cut + 1 :], -100))
    )
    with torch.no_grad():
        logits = torch.cat([eager(part).logits for part in inputs.split(64)])
    return {"final_val_loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten()).item(), "rows": curve[9::10]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="train on this by characters, instead of timing the 25M step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["fp32", *HALF], default="fp32")
    parser.add_argument("--compile", type=int, choices=[0, 1], default=0)
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in the 25M step")
    parser.add_argument("--shape", type=json.loads, default=SHAPE_25M, help="GPT2Config's arguments, as JSON")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    arguments = parser.parse_args()
    print(json.dumps((shakespeare if arguments.text else time_steps)(arguments)))
