"""The first losses of every shipped recipe, in miniature: its own switches, at a small width, on format-3/data.

recipes.json is of commit 0c863b7. To record a release, run this inside its checkout: PYTHONPATH=. python THIS_FILE
"""

import contextlib
import csv
import json
import os
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
STORED = HERE / "format-3"
BASE = STORED / "stages" / "checkpoint-best"
COMMON = ["train.max_steps=4", "train.batch_size=4", "train.precision=fp32", "train.device=cpu", "data.seq_len=128"]
COMMON += ["schedule.warmup_steps=1", "data.val_fraction=0.2", "log.interval=1", "log.plot=false"]
COMMON += ["log.sample_interval=0", "eval.max_batches=2"]
SHAPE = ["model.parameters=null", "model.vocab_size=null", "model.depth=null", "data.tokenizer=byte"]
SHAPE += ["model.n_layers=4", "model.d_model=32", "model.n_heads=4", "model.head_dim=null", "model.d_mlp=64"]
ROLLOUTS = ["rollout.max_tokens=8"]
REWARDS = [*ROLLOUTS, "rollout.rewards=[{function: regex, args: {pattern: '[a-m]'}}]"]
TEACHER = [f"loss.teacher={STORED / 'kto'}"]
OWN = {
    "3b": ["model.n_kv_heads=2"],
    "distill": TEACHER,
    "online_distill": [*TEACHER, *ROLLOUTS],
    "online_dpo": REWARDS,
    "online_grpo": REWARDS,
    "shakespeare-record": ["schedule.short_steps=2"],
    "speedrun": ["model.window=16"],
}
DATA = {"pretrain": "text", "distill": "text", "sft": "chats"}  # the other objectives read the pairs


def data_for(objective):
    file = STORED / "data" / f"{DATA.get(objective, 'pairs')}.jsonl"
    if objective != "grpo":
        return file
    pairs = map(json.loads, file.read_text().splitlines())
    groups = [{"prompt": p["prompt"], "responses": [p["chosen"], p["rejected"]], "rewards": [1, 0]} for p in pairs]
    Path("groups.jsonl").write_text("".join(json.dumps(group) + "\n" for group in groups))
    return "groups.jsonl"


def first_losses(recipe):
    from config_io import load_config
    from train import train

    shipped = load_config(recipe)
    start = [f"model.init_from={BASE}"] if shipped.model.init_from else SHAPE
    data = f"data.path={data_for(shipped.objective)}"
    folder = train(load_config(recipe, [*COMMON, *start, data, *OWN.get(recipe, [])]), recipe)["folder"]
    rows = list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))
    return {name: [float(row[name]) for row in rows if row[name]] for name in ("loss", "grad_norm", "val_loss")}


if __name__ == "__main__":
    names = sorted(file.stem for file in Path("configs").glob("*.yaml"))
    with tempfile.TemporaryDirectory() as os.environ["FLATLM_CACHE"], contextlib.chdir(os.environ["FLATLM_CACHE"]):
        recorded = {name: first_losses(name) for name in names}
    lines = [f" {json.dumps(name)}: {json.dumps(losses)}" for name, losses in recorded.items()]
    (HERE / "recipes.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
