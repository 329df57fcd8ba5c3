"""Generation with SmolLM2-135M in fp32, beside Transformers' `generate`.

python -m benchmarks.generation
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import DEVICE, Result, alternate, now, parser, ratio, show
from flatlm.models.sampling import Sampler
from pretrained import open_model

NAME, NEW = "HuggingFaceTB/SmolLM2-135M", 48
CASES = [(1, 16, 1), (16, 16, 1), (1, 200, 8)]  # prompts, their length, and samples of each. A single one is greedy


def timed(generate: Callable[[], object], tokens: int, _: int) -> Result:
    began = now()
    generate()
    return {"tokens_per_sec": tokens / (now() - began)}


if __name__ == "__main__":
    args, pretrained = parser(__doc__).parse_args(), open_model(NAME)
    pretrained.tokenizer.stop_ids = set()  # both sides make every token
    sampler = Sampler(pretrained.load(DEVICE), pretrained.config, pretrained.tokenizer, DEVICE)
    peer = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    for prompts, length, samples in CASES:
        ids, rows = torch.randint(100, 40_000, (prompts, length), device=DEVICE), prompts * samples
        sampler.temperature = float(samples > 1)
        options: dict[str, Any] = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
        if samples > 1:
            options |= {"do_sample": True, "top_k": 0, "num_return_sequences": samples}
        calls = {
            "flatlm": functools.partial(sampler.complete, ids.tolist() * samples, NEW, range(rows)),
            "Transformers": functools.partial(peer.generate, ids, attention_mask=torch.ones_like(ids), **options),
        }
        sides = {name: functools.partial(timed, call, rows * NEW) for name, call in calls.items()}
        alternate(sides, 1)  # to warm up
        print(f"\n{prompts} prompts of {length} tokens, {samples} samples each", end="")
        show(results := alternate(sides, args.repeats), "tokens_per_sec")
        ratio(results, "flatlm", "Transformers", "tokens_per_sec")
