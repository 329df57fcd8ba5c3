"""LoRA on a base in four bits, against peft on Transformers' own four-bit model."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same_run, column, small
from test_engines import assert_close_runs, launch
from test_transformers import save_random

from export import export, export_adapter
from flatlm.hf.hf_folder import Stored
from flatlm.models.building import make_model
from flatlm.posttrain import nf4
from flatlm.setup.resolve_config import resolve
from pretrained import open_model
from train import train

pytest.importorskip("bitsandbytes")
QLORA = ["model.init_from=theirs", "lora.rank=2", "lora.quantize=nf4", "data.path=builtin:arithmetic"]
QLORA += ["train.max_steps=4"]
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def in_four_bits(folder):
    bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**bits, bnb_4bit_compute_dtype=torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    return model.train()  # in eval mode, some CPUs switch to a bf16 kernel


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", "objective=sft lora.targets=query,down"),
        pytest.param("olmo2", "objective=dpo model.activation_checkpointing=true", marks=pytest.mark.slow),
    ],
)
def test_it_resumes_exactly_and_both_exports_are_the_model_that_was_trained(family, settings):
    import peft

    plain = save_random(family, **WIDE)
    settings = [*QLORA, *settings.split()]
    summary = train(small(*settings), "straight")
    for stop in (2, 9):
        train(small(*settings, f"train.stop_after_step={stop}"), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")

    export("runs/broken", Path("merged"))
    export_adapter("runs/broken", Path("adapter"))
    assert "rounded to NF4" in Path("merged/README.md").read_text()
    ids = torch.arange(200, 257)[None]
    expected = peft.PeftModel.from_pretrained(in_four_bits("theirs"), "adapter", is_trainable=True).train()(ids).logits
    torch.testing.assert_close(Stored("merged").load()(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(peft.PeftModel.from_pretrained(plain, "adapter")(ids).logits, expected, atol=1e-2)
    if family == "llama":  # the merged model scores what the four-bit one did in training
        again = train(small("model.init_from=merged", *QLORA[3:], "objective=sft", "train.max_steps=1"), "again")
        assert again["initial_val_loss"] == pytest.approx(summary["best_val_loss"], rel=1e-5)
    else:
        assert column("runs/straight", "loss")[0] == pytest.approx(0.6931, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_the_base_is_never_whole_and_its_gradients_are_those_of_the_rounded_weights(family, monkeypatch):
    save_random(family, **WIDE)
    theirs = in_four_bits("theirs")
    monkeypatch.delattr(Stored, "load")
    built = make_model(resolve(small(*QLORA))[0])
    assert not [name for name, p in built.blocks.named_parameters() if p.ndim == 2 and "lora_" not in name]
    assert nf4.count(built) == 2 * (3 * 64 * 64 + 3 * 64 * 128)

    ours, ids = open_model("theirs").load(quantize=True), torch.arange(20)[None]
    ours.embedding.requires_grad_()
    ours(ids).square().sum().backward()
    theirs(ids).logits.square().sum().backward()
    torch.testing.assert_close(ours.embedding.weight.grad, theirs.model.embed_tokens.weight.grad, atol=1e-2, rtol=1e-3)


@pytest.mark.in_ci("online_distill")
@pytest.mark.slow
@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen2", "objective=pretrain train.precision=bf16"),
        ("llama", "objective=grpo"),
        ("llama", "objective=kto"),
        ("llama", "objective=online_distill loss.teacher=theirs loss.teacher_quantize=nf4 rollout.max_tokens=4"),
        ("mamba", "objective=sft"),
    ],
)
def test_other_objectives_and_families_train(family, settings):
    save_random(family, **WIDE)
    train(small(*QLORA, *settings.split()), "a")
    assert all(0 < norm < float("inf") for norm in column("runs/a", "grad_norm")[1:])
    if "teacher" in settings:  # which is the student's own start
        assert column("runs/a", "loss")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.in_ci("fsdp2")
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_two_processes_train_as_one(engine):
    save_random("llama", **WIDE)
    settings = [*QLORA, "objective=sft", "optim.lr=1e-3", "optim.name=adamw"]
    train(small(*settings), "alone")
    launch(engine, "a", *settings)
    assert_close_runs("runs/a", "runs/alone", 1e-3)
