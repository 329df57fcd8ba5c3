"""A training step with 8 experts and 2 a token, at the 25M model's width: beside the dense model, and Qwen3-MoE.

python -m benchmarks.experts

With GPT-2's vocabulary the head is most of a step, so each is also timed on bytes, where the blocks are all of it.
"""

import functools
import json

import torch

from benchmarks.common import DEVICE, QUIET, Result, alternate, now, parser, python, ratio, show, train_py
from benchmarks.peer import step
from config_io import load_config
from flatlm.hf.hf_folder import their_config
from flatlm.hf.stock import export_config
from flatlm.setup.resolve_config import resolve

ROWS = 2 if DEVICE.type == "cpu" else 32
SETTINGS = ["data.path=builtin:python", "data.val_fraction=0", f"train.batch_size={ROWS}", "optim.name=adamw", *QUIET]
VOCABULARIES = {"gpt2": [], "bytes": ["data.tokenizer=byte", "model.vocab_size=null"]}


def ours(settings: list[str], _: int) -> Result:
    return train_py("configs/moe.yaml", *settings, f"train.max_steps={ARGS.steps}")


def theirs(vocabulary: str) -> Result:
    from transformers import AutoModelForCausalLM

    config = resolve(load_config("moe", SETTINGS + VOCABULARIES[vocabulary]))[0].model
    settings = export_config(config) | {"output_router_logits": True, "use_cache": False}
    model = AutoModelForCausalLM.from_config(their_config(settings)).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    times = []
    for _ in range(ARGS.steps):
        step(model, optimizer, torch.randint(256, (ROWS, 1025), device=DEVICE), ARGS.precision)
        times.append(now())
    return {"tokens_per_sec": ROWS * 1024 * (ARGS.steps - 1) / (times[-1] - times[0])}


def in_own_process(vocabulary: str, _: int) -> Result:
    return python(
        "-m", "benchmarks.experts", "--peer", vocabulary, "--steps", ARGS.steps, "--precision", ARGS.precision
    )


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--steps", type=int, default=4 if DEVICE.type == "cpu" else 50, help="the first is not timed")
    flags.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    flags.add_argument("--peer", choices=list(VOCABULARIES), help="run just Transformers' side, once")
    ARGS = flags.parse_args()
    if ARGS.peer:
        print(json.dumps(theirs(ARGS.peer)))
    for name in [] if ARGS.peer else VOCABULARIES:
        given = [*SETTINGS, *VOCABULARIES[name], f"train.precision={ARGS.precision}"]
        sides = {
            "dense": functools.partial(ours, [*given, "model.experts=null"]),
            "experts": functools.partial(ours, given),
            "Qwen3-MoE": functools.partial(in_own_process, name),
        }
        print(f"\n{name}", end="")
        show(results := alternate(sides, ARGS.repeats), "tokens_per_sec")
        ratio(results, "dense", "experts", "tokens_per_sec")
        ratio(results, "experts", "Qwen3-MoE", "tokens_per_sec")
