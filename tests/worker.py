"""train.py as a launcher starts it, with two additions that belong in tests only.

Without a GPU, Accelerate is told that CPUs are GPUs, or it would not set up FSDP, and DeepSpeed that they have fp16.
And FAULTS makes things go wrong on rank 1 alone:
"nan@3,signal@5" spoils its loss at step 3 and sends it SIGUSR1 at step 5. "error@4" raises in its forward pass.
Given a JSON file of {run name: settings} in place of flags, it trains each in turn, and writes down how each ended.
"""

import functools
import json
import math
import os
import runpy
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))


def train_each(jobs):
    import torch

    from config_io import load_config
    from flatlm.common.errors import UserError
    from flatlm.distributed.engine import PeerError
    from train import train

    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # all but the generating of kernels
    for name, settings in jobs.items():
        try:
            ending = train(load_config(None, settings), name)["status"]
        except (UserError, PeerError) as error:
            ending = f"refused: {error}"
        if os.environ["RANK"] == "0":
            Path(f"{name}.txt").write_text(ending)


if __name__ == "__main__":
    from accelerate import DistributedType, PartialState

    from flatlm.distributed.engine import Engine
    from loss import NextToken

    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)

    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        import deepspeed
        from deepspeed.accelerator import get_accelerator

        get_accelerator().is_fp16_supported = lambda: True
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which takes a minute to compile

    faults = os.environ.get("FAULTS", "").replace(",", " ").split() if os.environ.get("RANK") == "1" else []
    real_begin_step, real_loss, step = Engine.begin_step, NextToken.loss, [0]

    def begin_step(self, now):
        step[0] = now
        for name, number in (("signal", signal.SIGUSR1), ("kill", signal.SIGKILL)):
            if f"{name}@{step[0]}" in faults:
                os.kill(os.getpid(), number)
        real_begin_step(self, now)
        if os.environ.get("REPORT") and step[0] == 2:
            import torch
            from safetensors.torch import save_file

            from flatlm.optimizers.tensors import is_sharded, local

            weights = sum(local(getattr(p, "ds_tensor", p)).numel() for p in self.model.parameters())
            state = sum(
                local(t).numel() for s in self.optimizer.state.values() for t in s.values() if getattr(t, "ndim", 0)
            )
            whole = {name: p.detach() for name, p in self.model.named_parameters() if not is_sharded(p)}
            save_file(whole, f"rank{self.rank}.safetensors")
            Path(f"rank{self.rank}.txt").write_text(f"{weights} {state} {torch.initial_seed()}")

    Engine.begin_step = begin_step
    if faults:

        def loss(self, batch):
            assert f"error@{step[0]}" not in faults
            return real_loss(self, batch)[0] * (math.nan if f"nan@{step[0]}" in faults else 1), {}

        NextToken.loss = loss
    if sys.argv[1].endswith(".json"):
        train_each(json.loads(Path(sys.argv[1]).read_text()))
    else:
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
