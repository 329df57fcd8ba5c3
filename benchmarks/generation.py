"""Greedy generation with SmolLM2-135M in fp32, beside Transformers' `generate`.

python -m benchmarks.generation
"""

import functools
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import DEVICE, Result, alternate, now, parser, ratio, show
from flatlm.models.sampling import Sampler
from pretrained import open_model

NAME, PROMPT, NEW = "HuggingFaceTB/SmolLM2-135M", 16, 48


def timed(generate: Callable[[], object], tokens: int, _: int) -> Result:
    began = now()
    generate()
    return {"tokens_per_sec": tokens / (now() - began)}


if __name__ == "__main__":
    args, pretrained = parser(__doc__).parse_args(), open_model(NAME)
    pretrained.tokenizer.stop_ids = set()  # both sides make every token
    sampler = Sampler(pretrained.load(DEVICE), pretrained.config, pretrained.tokenizer, DEVICE, temperature=0)
    peer = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    for batch in (1, 16):
        ids = torch.randint(100, 40_000, (batch, PROMPT), device=DEVICE)
        options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
        calls = {
            "flatlm": functools.partial(sampler.complete, ids.tolist(), NEW, range(batch)),
            "Transformers": functools.partial(peer.generate, ids, attention_mask=torch.ones_like(ids), **options),
        }
        sides = {name: functools.partial(timed, call, batch * NEW) for name, call in calls.items()}
        alternate(sides, 1)  # to warm up
        print(f"\nbatch {batch}", end="")
        show(results := alternate(sides, args.repeats), "tokens_per_sec")
        ratio(results, "flatlm", "Transformers", "tokens_per_sec")
