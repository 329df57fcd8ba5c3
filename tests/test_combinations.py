"""What goes with what: every feature under every layout of real processes, against one process.

`python tests/test_combinations.py` prints the table in docs/hardware.md.
"""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import IS_WHOLE, ROOT, SHORT, SMALL, column, few_sums, history, jsonl, python, sentences, small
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
TUNED = "model.init_from=runs/base data.path=sums.jsonl data.val_fraction=0.1"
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
REFUSALS = {  # For a kind of layout: a word in the settings that it refuses, and what its error must say.
    "ZeRO": {"muon": "needs whole matrices", "nora": "needs whole matrices", "online_": "generates between steps"},
    "TP": {"experts": "cannot split mlp.router", "phi": "Transformers' own class", "nf4": "lora.quantize"},
    "CP": {"experts": "a mixture of experts", "phi": "Transformers' own class"}
    | dict.fromkeys(["dpo", "grpo", "online_"], "only pretrain and sft"),
}
IN_CI = {  # Every feature and every kind of layout is here. The rest of the table is left to --full.
    "DDP": ["bf16", "`train.compile`", "SFT with QLoRA", "SimPO, one row a step", "Online DPO"],
    "FSDP2": ["Nora with NAdamW", "DPO with LoRA", "Online GRPO", "Distillation", "A Transformers model"],
    "ZeRO-1": ["fp16", "GRPO", "Muon", "Online distillation"],
    "ZeRO-3": ["Experts", "DPO", "SFT with LoRA", "The same, compiled"],
    "TP": ["Muon", "Online distillation", "Experts", "SFT with QLoRA", "A Transformers model"],
    "CP": ["Packed documents, windows", "SFT, with NAdamW", "Experts", "DPO", "A Transformers model"],
    "CP, FSDP2": ["Pretraining, with an average"],
}


def reasons_to_refuse(layout, feature):
    refusals = [refusal for kind in REFUSALS if kind in layout for refusal in REFUSALS[kind].items()]
    return [reason for word, reason in refusals if word in FEATURES[feature]]


def expected(layout, feature):
    """yes, eager (it runs, but not compiled), refused, or None if this is not run."""
    if LAYOUTS[layout][1] > 2 and feature not in FEWER:
        return None
    if reasons_to_refuse(layout, feature):
        return "refused"
    return "eager" if "compile" in FEATURES[feature] and layout in ("ZeRO-3", "TP", "CP") else "yes"


def table():
    rows = [["", *LAYOUTS], ["---"] * (1 + len(LAYOUTS))]
    rows += [[feature, *(expected(layout, feature) or "" for layout in LAYOUTS)] for feature in FEATURES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def settings_of(feature, more=""):
    return [*COMMON, *(setting.replace(":_", ": ") for setting in f"{FEATURES[feature]} {more}".split())]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the models that runs start from."""
    with contextlib.chdir(path := tmp_path_factory.mktemp("combinations")):
        jsonl("rows.jsonl", sentences(130, longest=9))
        few_sums()
        train(small("train.max_steps=20", "model.n_heads=4"), "base")
        train(small("model.n_layers=1"), "teacher")
        torch.manual_seed(0)
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.PhiConfig(vocab_size=257, bos_token_id=256, eos_token_id=256, **shape)
        transformers.PhiForCausalLM(config).save_pretrained("phi")
        for file in Path("runs/base/checkpoint-best").glob("tokenizer*"):
            Path("phi", file.name).write_bytes(file.read_bytes())
    return path


@pytest.mark.parametrize(
    "layout, features",
    [pytest.param(layout, IN_CI[layout], id=f"some under {layout}", marks=pytest.mark.slow) for layout in IN_CI]
    + [pytest.param(layout, FEATURES, id=f"all under {layout}", marks=pytest.mark.full) for layout in LAYOUTS],
)
def test_each_feature_trains_as_on_one_process_or_is_refused(layout, features, folder, monkeypatch):
    monkeypatch.chdir(folder)
    file, processes, more = LAYOUTS[layout]
    more += " train.micro_batch_size=2 train.timeout_minutes=3"
    prefix = f"{layout.replace(', ', '-')}-{len(features)}"
    jobs = {f"{prefix}-{n}": feature for n, feature in enumerate(features) if expected(layout, feature)}
    if not IS_WHOLE:
        jobs = {name: feature for name, feature in jobs.items() if "init_from" not in FEATURES[feature]}
    Path("jobs.json").write_text(json.dumps({name: settings_of(feature, more) for name, feature in jobs.items()}))
    python(*launcher(file, "--num_processes", processes), ROOT / "tests" / "worker.py", "jobs.json")

    found = {feature: outcome(name, layout, feature) for name, feature in jobs.items()}
    assert found == {feature: expected(layout, feature) for feature in jobs.values()}


def on_one_process(feature):
    """The run that every layout is compared with. It is in fp32 and not compiled."""
    name = f"one-{list(FEATURES).index(feature)}"
    if not Path("runs", name).exists():
        train(load_config(None, settings_of(feature, "train.precision=fp32 train.compile=false")), name)
    return Path("runs", name)


def outcome(name, layout, feature):
    if (ending := Path(f"{name}.txt").read_text()) != "finished":
        is_explained = any(reason in ending for reason in reasons_to_refuse(layout, feature))
        return ending.partition(":")[0] if is_explained else ending
    ours, theirs, tolerance = Path("runs", name), on_one_process(feature), TOLERANCE.get(feature, 1e-4)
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


def test_ci_trains_every_feature_under_some_layout():
    trained = {feature for layout in IN_CI for feature in IN_CI[layout] if expected(layout, feature) != "refused"}
    assert trained == FEATURES.keys()


def test_the_manual_has_the_table():
    assert table() in (ROOT / "docs" / "hardware.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "settings, message",
    [
        ("model.n_heads=2", r"context_parallel is 4.*heads \(2\).*: 1, 2$"),
        ("model.n_heads=4 data.seq_len=30", r"context_parallel is 4.*\(30\).*: 1, 2$"),
    ],
)
def test_rows_that_cannot_be_split_are_refused_with_the_sizes_that_work(settings, message):
    with pytest.raises(UserError, match=message):
        split_probe.check_sizes(small(*settings.split(), "train.context_parallel=4"))


if __name__ == "__main__":
    print(table())
