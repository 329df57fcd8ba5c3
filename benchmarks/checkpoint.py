"""How long the loop pauses for a checkpoint of the 124M model: written in the background, and waited for.

python -m benchmarks.checkpoint
"""

import tempfile
import time
from typing import Any
from unittest.mock import patch

from benchmarks.common import QUIET, Result, alternate, now, parser, ratio, show
from config_io import load_config
from flatlm.common.console import silence
from flatlm.training import checkpoints, fault_tolerance
from train import train


def measure(run: Any, state: Any) -> None:
    """Takes the place of the loop."""

    def pause(share: float) -> Result:
        with patch.object(checkpoints, "BACKGROUND_SHARE", share):
            began = now()
            checkpoints.save(run, state, ["checkpoint-0000000"])
        paused = time.perf_counter() - began
        run.wait_for_checkpoint()
        return {"pause": paused, "until_written": time.perf_counter() - began}

    sides = {"background": lambda _: pause(checkpoints.BACKGROUND_SHARE), "waiting": lambda _: pause(0)}
    results = alternate(sides, ARGS.repeats)
    show(results, "pause", "until_written")
    ratio(results, "background", "waiting", "pause")
    raise SystemExit


if __name__ == "__main__":
    ARGS = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as out, silence():
        settings = ["data.path=builtin:python", "data.val_fraction=0", f"log.out_dir={out}", *QUIET]
        with patch.object(fault_tolerance, "saving_on_errors_and_signals", measure):
            train(load_config("124m", settings))
