"""Records runs of a release, stopped part-way, and the losses that the release goes on to give.

Run it inside a checkout of that release: PYTHONPATH=. python THIS_FILE OUT
format-3/ is of commit 0c863b7. format-2/ (feb71a7) and format-1/ (df3d044) were each recorded by this file as it stood
in the release after them.
"""

import csv
import json
import os
import random
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

STOP = 5
SHAPE = ["model.n_layers=2", "model.d_model=16", "model.n_heads=2", "model.d_mlp=32"]
COMMON = ["data.seq_len=32", "train.max_steps=10", "train.batch_size=4", "train.precision=fp32", "train.device=cpu"]
COMMON += ["log.out_dir=.", "log.interval=1", "log.plot=false", "log.sample_tokens=4"]
COMMON += ["eval.interval=4", "eval.max_batches=2"]
BASE = "stages/checkpoint-best"
ADAMW = ["optim.name=adamw", "optim.lr=3e-3"]
STREAM = "{name: web, path: 'data/*.parquet', streaming: true, weight: [[0, 3], [0.7, 1]]}"
SPEEDRUN = "experiments/speedrun.py"
RUNS = {
    "stages": [
        *SHAPE,
        f"data.sources=[{STREAM}, data/text.jsonl]",
        "data.block_rows=8",
        "data.val_fraction=0.2",
        "optim.ema_decay=0.9",
    ],
    "architecture": [
        *SHAPE,
        "data.path=data/text.jsonl",
        f"model.architecture={SPEEDRUN}:NormedEmbedding",
        f"model.block={SPEEDRUN}:ScaledBlock",
        f"model.attention={SPEEDRUN}:ValueAttention",
        "model.mlp=experiments/gated_mlp.py:GatedMLP",
        "model.window=8",
        "optim.name=experiments/normuon.py:NorMuon",
        "optim.matrices_only=true",
    ],
    "qlora": [
        *ADAMW,
        f"model.init_from={BASE}",
        "objective=sft",
        "data.path=data/chats.jsonl",
        "data.seq_len=128",
        "lora.rank=2",
        "lora.quantize=nf4",
    ],
    "kto": [*ADAMW, f"model.init_from={BASE}", "objective=kto", "data.path=data/pairs.jsonl", "data.seq_len=64"],
    "tool-grpo": [
        *ADAMW,
        "model.init_from=tool-sft",
        "objective=online_grpo",
        "data.path=data/questions.jsonl",
        "data.seq_len=128",
        "rollout.tools=[experiments/tool_use/vault.py:lookup]",
        "rollout.max_tokens=64",
        "rollout.max_turns=2",
        "rollout.interval=2",
        "rollout.temperature=1",
        "rollout.rewards=[{function: regex, args: {pattern: '[0-4]$'}}]",
        "optim.lr=3e-4",
    ],
}
# The model that tool-grpo starts from has to know how to call the tool. It is not kept.
TOOL_SFT = ["model.n_layers=2", "model.d_model=32", "model.n_heads=2", "model.d_mlp=64", "objective=sft"]
TOOL_SFT += ["data.path=demonstrations.jsonl", "data.seq_len=128", "train.max_steps=400", "train.batch_size=16"]
TOOL_SFT += ["eval.interval=0"]


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data():
    import pyarrow as pa
    import pyarrow.parquet as pq

    from experiments.tool_use.walk import demonstration, question

    rng = random.Random(0)

    def text(longest):
        return " ".join(rng.choices(["the", "cat", "sat", "on", "a", "mat", "near", "café"], k=rng.randint(1, longest)))

    def document():
        return {"text": text(20)}

    def chat():
        return {"messages": [{"role": role, "content": text(3)} for role in ["user", "assistant"] * rng.randint(1, 2)]}

    def pair():
        return {"prompt": text(3), "chosen": f" {text(3)}.", "rejected": f" {text(3)}?"}

    Path("data").mkdir()
    rows = {f"data/{name}.jsonl": row for name, row in {"text": document, "chats": chat, "pairs": pair}.items()}
    for file, row in rows.items():
        write_rows(file, [row() for _ in range(40)])
    write_rows("data/questions.jsonl", [question(locker) for locker in range(1000, 1040)])
    write_rows("demonstrations.jsonl", [demonstration(locker, rng) for locker in range(2000, 3000)])
    for shard in range(2):
        pq.write_table(pa.table({"text": [text(9) for _ in range(20)]}), f"data/{shard}.parquet", row_group_size=6)


def launch(name, file, settings):
    from config_io import load_config
    from train import train

    train(load_config(file, settings), name, resume=True)


def record_runs(checkout):
    shutil.copy(checkout / "experiments/tool_use/template.jinja", ".")
    launch("tool-sft", "tiny.yaml", [*COMMON, *TOOL_SFT, "data.chat_template=template.jinja"])
    followed = {}
    for name, settings in RUNS.items():
        launch(name, "tiny.yaml", [*COMMON, *settings, f"train.stop_after_step={STOP}"])
        shutil.copytree(name, "going-on")
        launch("going-on", f"{name}/config.yaml", [])
        rows = list(csv.DictReader(Path("going-on/metrics.csv").read_text().splitlines()))[STOP:]
        followed[name] = {k: [float(row[k]) for row in rows if row[k]] for k in ("loss", "grad_norm", "val_loss")}
        shutil.rmtree("going-on")
        if name != "stages":
            shutil.rmtree(f"{name}/checkpoint-best")  # which keeps the fixture small
        Path(name, ".lock").unlink(missing_ok=True)
    shutil.rmtree("tool-sft")
    for file in ("template.jinja", "demonstrations.jsonl"):
        Path(file).unlink()
    Path("followed.json").write_text(json.dumps(followed, indent=1) + "\n")


def make_paths_relative():
    """LoRA names its base by an absolute path. A state holds its own checksum, so that is made again."""
    for file in Path().rglob("state.json"):
        state = json.loads(file.read_text().replace(f"{Path.cwd()}/", ""))
        del state["checksum"]
        file.write_text(json.dumps(state | {"checksum": zlib.crc32(json.dumps(state).encode())}))


if __name__ == "__main__":
    checkout = Path.cwd()
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as os.environ["FLATLM_CACHE"]:
        write_data()
        record_runs(checkout)
        make_paths_relative()
