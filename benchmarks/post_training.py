"""An SFT, a DPO and an online GRPO step with SmolLM2-135M-Instruct in fp32, beside TRL.

    python -m benchmarks.post_training preferences_alpaca.json

Every step of both sides trains on the same rows: the file's first, as many as make one batch.
"""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import DEVICE, Result, alternate, existing_file, now, parser, python, ratio, show, train_py
from flatlm.common import hardware

NAME, STEPS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 24
BATCH = {"sft": 8, "dpo": 4, "online_grpo": 2}  # eight sequences each


def rows_for(objective: str, file: Path) -> list[dict[str, Any]]:
    columns = {"sft": {"completion": "chosen"}, "dpo": {"chosen": "chosen", "rejected": "rejected"}}.get(objective, {})
    return [
        {"prompt": [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]}
        | {ours: [{"role": "assistant", "content": row[theirs]}] for ours, theirs in columns.items()}
        for row in json.loads(file.read_bytes())[: BATCH[objective]]
    ]


def with_trl(objective: str, file: Path) -> Result:
    import datasets
    import transformers
    import trl

    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(now())

    with tempfile.TemporaryDirectory() as out:
        options = {
            "output_dir": out,
            "max_steps": STEPS,
            "learning_rate": 1e-6,
            "report_to": "none",
            "save_strategy": "no",
        }
        options |= {"use_cpu": DEVICE.type == "cpu", "bf16": False, "gradient_checkpointing": False}
        options |= {"optim": "adamw_torch_fused", "model_init_kwargs": {"dtype": "float32"}}
        given = {"train_dataset": datasets.Dataset.from_list(rows_for(objective, file)), "callbacks": [Clock()]}
        if objective == "online_grpo":
            options |= {"num_generations": 4, "max_completion_length": NEW_TOKENS, "temperature": 0.7, "top_p": 0.9}
            config = trl.GRPOConfig(per_device_train_batch_size=8, beta=0.01, **options)
            trl.GRPOTrainer(
                NAME, lambda completion_ids, **_: [-len(i) for i in completion_ids], config, **given
            ).train()
        else:
            trainer, settings = (
                (trl.SFTTrainer, trl.SFTConfig) if objective == "sft" else (trl.DPOTrainer, trl.DPOConfig)
            )
            trainer(NAME, args=settings(per_device_train_batch_size=BATCH[objective], **options), **given).train()
    return {"step_seconds": (times[-1] - times[0]) / (STEPS - 1), "peak_memory_mb": hardware.peak_memory_mb(DEVICE)}


def with_flatlm(objective: str, file: Path, _: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.json").write_text(json.dumps(rows_for(objective, file)), encoding="utf-8")
        settings = [f"model.init_from={NAME}", f"data.path={folder}/rows.json", "data.val_fraction=0", "optim.lr=1e-6"]
        settings += [f"train.max_steps={STEPS}", f"train.batch_size={BATCH[objective]}", "train.precision=fp32"]
        settings += [
            "rollout.rewards=length",
            f"rollout.max_tokens={NEW_TOKENS}",
            "log.sample_interval=0",
            "log.interval=1",
        ]
        run = train_py(f"configs/{objective}.yaml", *settings, "log.plot=false")
    return run | {"step_seconds": (run["rows"][-1]["train_sec"] - run["rows"][0]["train_sec"]) / (STEPS - 1)}


def in_own_process(objective: str, file: Path, _: int) -> Result:
    return python("-m", "benchmarks.post_training", file, "--trl", objective)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("file", type=existing_file, help="rows of instruction, input, chosen, rejected")
    flags.add_argument("--only", nargs="+", choices=list(BATCH), default=list(BATCH))
    flags.add_argument("--trl", choices=list(BATCH), help="run just TRL's side, once")
    args = flags.parse_args()
    if args.trl:
        print("\n" + json.dumps(with_trl(args.trl, args.file)))
    for name in [] if args.trl else args.only:
        sides = {
            "flatlm": functools.partial(with_flatlm, name, args.file),
            "TRL": functools.partial(in_own_process, name, args.file),
        }
        print(f"\n{name}", end="")
        show(results := alternate(sides, args.repeats), "step_seconds", "peak_memory_mb")
        ratio(results, "TRL", "flatlm", "step_seconds")
        ratio(results, "flatlm", "TRL", "peak_memory_mb")
