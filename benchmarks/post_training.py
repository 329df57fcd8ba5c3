"""A step of SFT, DPO, online GRPO or distillation with SmolLM2-135M-Instruct in fp32, beside TRL.

    python -m benchmarks.post_training gsm8k_test.jsonl --only online_grpo --group-size 8 --new-tokens 64
    python -m benchmarks.post_training gsm8k_test.jsonl --only tools --new-tokens 256
    python -m benchmarks.post_training preferences_sharegpt.json --only dpo distill

Every step of both sides trains on the same rows, spread evenly over the file. `tools` is online GRPO with three tool
turns. This model cannot call a tool, so both sides get a response template that reads every turn as a call.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import (
    DEVICE,
    QUIET,
    Result,
    alternate,
    existing_file,
    now,
    parser,
    python,
    ratio,
    show,
    train_py,
)
from flatlm.common import hardware

NAME, STEPS, NEW_TOKENS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 24, 1024
BATCH = {"sft": 8, "dpo": 4, "online_grpo": 2, "tools": 2, "distill": 8}
ONLINE = ("online_grpo", "tools")
STUDENT = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def as_messages(row: dict[str, Any]) -> dict[str, Any]:
    """From ShareGPT's, Alpaca's or GSM8K's form."""
    if "conversations" in row:
        prompt = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]
    else:
        prompt = [{"role": "user", "content": row.get("question") or f"{row['instruction']}\n\n{row['input']}".strip()}]
    answers = {
        key: row[key] if isinstance(row[key], str) else row[key]["value"] for key in row.keys() & {"chosen", "rejected"}
    }
    return {"prompt": prompt} | {key: [{"role": "assistant", "content": text}] for key, text in answers.items()}


def rows_for(objective: str, file: Path) -> list[dict[str, Any]]:
    """Of those that both sides cut alike: they fit, or have a prompt of at most half the length."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)

    def length(messages: list[Any]) -> int:
        return len(tokenizer.apply_chat_template(messages)["input_ids"])  # type: ignore[call-overload]

    def is_usable(row: dict[str, Any]) -> bool:
        fits = all(length(row["prompt"] + row.get(key, [])) <= LENGTH for key in ("chosen", "rejected"))
        if objective == "dpo":
            return fits or length(row["prompt"]) < LENGTH // 2 - 8
        return fits and len(row["prompt"]) == 1

    lines = file.read_bytes().splitlines()
    records = map(json.loads, lines) if file.suffix == ".jsonl" else json.loads(file.read_bytes())
    rows = list(filter(is_usable, map(as_messages, records)))
    rows = rows[:: len(rows) // BATCH[objective]][: BATCH[objective]]
    if objective == "distill":
        return [{"messages": row["prompt"] + row["chosen"]} for row in rows]
    if objective == "tools":  # a turn must be short enough to stop
        return [{"prompt": [{"role": "user", "content": f"What is {i}+{i}? Answer in one word."}]} for i in (2, 3)]
    if objective == "sft":
        return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    return rows if objective == "dpo" else [{"prompt": row["prompt"]} for row in rows]


def check() -> str:
    """Checks the answer."""
    return "Say it again, in one word."


def write_caller(folder: str, for_flatlm: bool = False) -> None:
    """The model under Qwen2.5's template, which has its tokens and can hold tools."""
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    tokenizer.chat_template = qwen2_5_chat_template
    if for_flatlm:  # which uses a response template only where calls are not JSON. An episode's ids stay the same
        tokenizer.chat_template = qwen2_5_chat_template.replace("arguments | tojson", "arguments | list")
    call = {"type": "function", "function": {"name": "check", "arguments": {}}}
    tokenizer.response_template = {
        "defaults": {"role": "assistant", "tool_calls": [call]},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"content": {"close": "<|im_end|>", "content": "text"}},
    }
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(folder)


def write_student(folder: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(NAME, **STUDENT)
    AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)


def with_trl(objective: str, file: Path) -> Result:
    import datasets
    import transformers
    import trl
    from trl.experimental import gkd

    hardware.keep_freed_memory()  # as train.py does. TRL does not, and is slower without it
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(now())

    with tempfile.TemporaryDirectory() as out:
        size = BATCH[objective] * (ARGS.group_size if objective in ONLINE else 1)
        micro = min(size, ARGS.trl_micro_batch or size)
        options = {"output_dir": out, "max_steps": ARGS.steps, "learning_rate": 1e-6, "report_to": "none"}
        options |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro}
        options |= {"use_cpu": DEVICE.type == "cpu", "bf16": False, "gradient_checkpointing": False}
        options |= {"optim": "adamw_torch_fused", "model_init_kwargs": {"dtype": "float32"}, "save_strategy": "no"}
        given = {"train_dataset": datasets.Dataset.from_list(rows_for(objective, file)), "callbacks": [Clock()]}
        if objective in ONLINE:
            options |= {"num_generations": ARGS.group_size, "max_completion_length": ARGS.new_tokens}
            if objective == "tools":
                write_caller(out)
                options["max_tool_calling_iterations"], given["tools"] = 3, [check]
            config = trl.GRPOConfig(beta=0.01, temperature=0.7, **options)
            model = out if objective == "tools" else NAME
            trainer = trl.GRPOTrainer(
                model, lambda completion_ids, **_: [-len(i) for i in completion_ids], config, **given
            )
        elif objective == "distill":
            write_student(out)
            config = gkd.GKDConfig(
                lmbda=0, beta=0, max_length=LENGTH, teacher_model_init_kwargs={"dtype": "float32"}, **options
            )
            trainer = gkd.GKDTrainer(
                out, NAME, config, processing_class=transformers.AutoTokenizer.from_pretrained(NAME), **given
            )
        elif objective == "dpo":
            trainer = trl.DPOTrainer(NAME, args=trl.DPOConfig(max_length=LENGTH, **options), **given)
        else:
            trainer = trl.SFTTrainer(NAME, args=trl.SFTConfig(max_length=LENGTH, **options), **given)
        trainer.train()
    return {
        "step_seconds": (times[-1] - times[0]) / (ARGS.steps - 1),
        "peak_memory_mb": hardware.peak_memory_mb(DEVICE),
    }


def with_flatlm(objective: str, file: Path, _: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.json").write_text(json.dumps(rows_for(objective, file)), encoding="utf-8")
        settings = [f"model.init_from={NAME}", f"data.path={folder}/rows.json", "data.val_fraction=0", "optim.lr=1e-6"]
        settings += [f"train.max_steps={ARGS.steps}", f"train.batch_size={BATCH[objective]}", "train.precision=fp32"]
        settings += ["data.too_long=cut"]  # as TRL does
        if objective in ONLINE:
            settings += ["rollout.rewards=length", f"rollout.max_tokens={ARGS.new_tokens}"]
            settings += [f"rollout.group_size={ARGS.group_size}"]
        if objective == "tools":
            write_caller(folder, for_flatlm=True)
            settings += [f"model.init_from={folder}", "rollout.tools=[benchmarks.post_training:check]"]
            settings += ["rollout.max_turns=4"]
        if objective == "distill":
            write_student(folder)
            settings += ["objective=distill", f"model.init_from={folder}", f"loss.teacher={NAME}"]
        recipe = {"distill": "sft", "tools": "online_grpo"}.get(objective, objective)
        run = train_py(f"configs/{recipe}.yaml", *settings, *QUIET, "log.interval=1")
    return run | {"step_seconds": (run["rows"][-1]["train_sec"] - run["rows"][0]["train_sec"]) / (ARGS.steps - 1)}


def in_own_process(objective: str, file: Path, _: int) -> Result:
    flags = [
        f"--{name.replace('_', '-')}={getattr(ARGS, name)}"
        for name in ("steps", "group_size", "new_tokens", "trl_micro_batch")
    ]
    return python("-m", "benchmarks.post_training", file, *flags, "--trl", objective)


ARGS = argparse.Namespace(steps=STEPS, group_size=4, new_tokens=NEW_TOKENS, trl_micro_batch=0)

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument(
        "file", type=existing_file, help="pairs in ShareGPT's or Alpaca's form; for GRPO, also questions"
    )
    flags.add_argument("--only", nargs="+", choices=list(BATCH), default=list(BATCH))
    flags.add_argument("--steps", type=int, help="the first is not timed")
    flags.add_argument("--group-size", type=int)
    flags.add_argument("--new-tokens", type=int)
    flags.add_argument("--trl-micro-batch", type=int, help="rows that TRL takes at once (default: all)")
    flags.add_argument("--trl", choices=list(BATCH), help="run just TRL's side, once")
    flags.parse_args(namespace=ARGS)
    if ARGS.trl:
        print("\n" + json.dumps(with_trl(ARGS.trl, ARGS.file)))
    for name in [] if ARGS.trl else ARGS.only:
        sides = {
            "flatlm": functools.partial(with_flatlm, name, ARGS.file),
            "TRL": functools.partial(in_own_process, name, ARGS.file),
        }
        print(f"\n{name}", end="")
        show(results := alternate(sides, ARGS.repeats), "step_seconds", "peak_memory_mb")
        ratio(results, "TRL", "flatlm", "step_seconds")
        ratio(results, "flatlm", "TRL", "peak_memory_mb")
