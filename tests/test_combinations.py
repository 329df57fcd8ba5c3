"""What goes with what: every feature under every layout of real processes, against one process.

`python tests/test_combinations.py` prints the table in docs/distributed.md.
"""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, SHORT, SMALL, column, history, jsonl, python, sentences, small
from test_engines import launcher

from config_io import load_config
from flatlm.common.errors import UserError
from flatlm.distributed import split_probe
from train import train

LAYOUTS = {  # a launch file, the processes, and settings
    "DDP": ("ddp", 2, ""),
    "FSDP2": ("fsdp2", 2, ""),
    "ZeRO-1": ("zero1", 2, ""),
    "ZeRO-2": ("zero2", 2, ""),
    "ZeRO-3": ("zero3", 2, ""),
    "TP": ("ddp", 2, "train.tensor_parallel=2"),
    "TP, DDP": ("ddp", 4, "train.tensor_parallel=2"),
    "TP, FSDP2": ("tensor_parallel", 4, "train.tensor_parallel=2"),
    "CP": ("ddp", 2, "train.context_parallel=2"),
    "CP, DDP": ("ddp", 4, "train.context_parallel=2"),
    "CP, FSDP2": ("fsdp2", 4, "train.context_parallel=2"),
    "CP, TP": ("ddp", 4, "train.context_parallel=2 train.tensor_parallel=2"),
}
NEW = " ".join([*SMALL, "model.n_heads=4", "model.n_kv_heads=2", "data.path=rows.jsonl", "data.val_fraction=0.1"])
RECOMPUTED = f"{NEW} model.activation_checkpointing=true"
TUNED = "model.init_from=runs/base data.path=builtin:arithmetic"
ONLINE = f"{TUNED} rollout.max_tokens=6 rollout.temperature=1.5"
REWARDED = f"{ONLINE} rollout.rewards=[{{function:_regex,args:_{{pattern:_e}}}}]"
FEATURES = {
    "Pretraining, with an average": f"{NEW} optim.ema_decay=0.9 model.tie_embeddings=true",
    "Packed documents, windows": f"{RECOMPUTED} data.document_attention=true model.window=5",
    "bf16": f"{NEW} train.precision=bf16 model.norm=layernorm model.bias=true",
    "fp16": f"{NEW} train.precision=fp16 model.norm=layernorm model.bias=true",
    "Muon": f"{NEW} optim.name=muon",
    "Nora with NAdamW": f"{NEW} optim.name=nora_nadamw",
    "Experts": f"{NEW} model.experts=4",
    "`train.compile`": f"{NEW} train.compile=true",
    "SFT, with NAdamW": f"{TUNED} objective=sft optim.name=nadamw loss.neftune_alpha=1e-9",
    "SFT with LoRA": f"{TUNED} objective=sft lora.rank=8",
    "SFT with QLoRA": f"{TUNED} objective=sft lora.rank=8 lora.quantize=nf4",
    "DPO": f"{TUNED} objective=dpo loss.sft_weight=0.5",
    "DPO with LoRA": f"{TUNED} objective=dpo lora.rank=8",
    "SimPO, one row a step": f"{TUNED} objective=dpo loss.pairs=simpo train.batch_size=1",
    "GRPO": f"{TUNED} objective=grpo",
    "Distillation": f"{TUNED} objective=distill loss.teacher=runs/teacher",
    "Online GRPO": f"{REWARDED} objective=online_grpo rollout.interval=2 rollout.chunk_size=3",
    "Online DPO": f"{REWARDED} objective=online_dpo",
    "Online distillation": f"{ONLINE} objective=online_distill loss.teacher=runs/teacher",
    "A Transformers model": "model.init_from=phi data.path=rows.jsonl data.val_fraction=0.1",
    "The same, compiled": "model.init_from=phi data.path=rows.jsonl data.val_fraction=0.1 train.compile=true",
}
COMMON = [SMALL[-1], *SHORT, "train.max_steps=3", "train.batch_size=5", "optim.name=adamw", "optim.lr=1e-3"]
TOLERANCE = {"bf16": 0.05, "fp16": 0.05}
FEWER = ["Pretraining, with an average", "Packed documents, windows", "Muon", "SFT, with NAdamW", "SFT with LoRA"]
FEWER += ["DPO", "Online GRPO"]  # are run on four processes


def expected(layout, feature):
    """yes, eager (it runs, but not compiled), refused, or None if this is not run."""
    settings = FEATURES[feature]
    if LAYOUTS[layout][1] > 2 and feature not in FEWER:
        return None
    refused = {
        "ZeRO": ["muon", "nora", "online_"],
        "TP": ["experts", "phi", "nf4"],
        "CP": ["experts", "phi", "dpo", "grpo", "online_"],
    }
    if any(word in settings for kind, words in refused.items() if kind in layout for word in words):
        return "refused"
    return "eager" if "compile" in settings and layout in ("ZeRO-3", "TP", "CP") else "yes"


def table():
    rows = [["", *LAYOUTS], ["---"] * (1 + len(LAYOUTS))]
    rows += [[feature, *(expected(layout, feature) or "" for layout in LAYOUTS)] for feature in FEATURES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def settings_of(feature, more=""):
    return [*COMMON, *(setting.replace(":_", ": ") for setting in f"{FEATURES[feature]} {more}".split())]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the models that runs start from, and a run of each feature on one process, in fp32 and not compiled."""
    with contextlib.chdir(path := tmp_path_factory.mktemp("combinations")):
        jsonl("rows.jsonl", sentences(130, longest=9))
        train(small("train.max_steps=20", "model.n_heads=4"), "base")
        train(small("model.n_layers=1"), "teacher")
        torch.manual_seed(0)
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.PhiConfig(vocab_size=257, bos_token_id=256, eos_token_id=256, **shape)
        transformers.PhiForCausalLM(config).save_pretrained("phi")
        for file in Path("runs/base/checkpoint-best").glob("tokenizer*"):
            Path("phi", file.name).write_bytes(file.read_bytes())
        for number, feature in enumerate(FEATURES):
            train(load_config(None, settings_of(feature, "train.precision=fp32 train.compile=false")), f"one-{number}")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_feature_trains_as_on_one_process_or_is_refused(layout, folder, monkeypatch):
    monkeypatch.chdir(folder)
    file, processes, more = LAYOUTS[layout]
    more += " train.micro_batch_size=2 train.timeout_minutes=3"
    prefix = layout.replace(", ", "-")
    features = {f"{prefix}-{n}": feature for n, feature in enumerate(FEATURES) if expected(layout, feature)}
    Path("jobs.json").write_text(json.dumps({name: settings_of(feature, more) for name, feature in features.items()}))
    python(*launcher(file, "--num_processes", processes), ROOT / "tests" / "worker.py", "jobs.json")

    found = {feature: outcome(name, f"one-{name.rpartition('-')[2]}", feature) for name, feature in features.items()}
    assert found == {feature: expected(layout, feature) for feature in features.values()}


def outcome(name, alone, feature):
    if (ending := Path(f"{name}.txt").read_text()) != "finished":
        return ending.partition(":")[0]
    ours, theirs, tolerance = Path("runs", name), Path("runs", alone), TOLERANCE.get(feature, 1e-4)
    for row, reference in zip(history(ours), history(theirs), strict=True):
        names = [name for name in reference if "accuracy" not in name and not name.endswith("_step")]  # ties decide
        if [row[name] for name in names] != pytest.approx([reference[name] for name in names], tolerance, tolerance):
            return f"{row} is not {reference}"
    assert max(column(ours, "grad_norm")) > 0
    if feature in TOLERANCE:
        assert column(theirs, "loss") != column(ours, "loss") == pytest.approx(column(theirs, "loss"), rel=0.003)
    else:
        assert (ours / "samples.txt").read_text() == (theirs / "samples.txt").read_text()
    log = (ours / "train.log").read_text()
    is_compiled = "compile on" in log and "eagerly" not in log
    return "eager" if "compile" in FEATURES[feature] and not is_compiled else "yes"


def test_the_manual_has_the_table():
    assert table() in (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "settings, message",
    [
        ("model.n_heads=2", r"each rank's heads \(2\).*These would: 1, 2$"),
        ("model.n_heads=4 data.seq_len=30", r"length of a row \(30\). These would: 1, 2$"),
    ],
)
def test_rows_that_cannot_be_split_are_refused_with_the_sizes_that_work(settings, message):
    with pytest.raises(UserError, match=message):
        split_probe.check_context(small(*settings.split(), "train.context_parallel=4"))


if __name__ == "__main__":
    print(table())
