"""What the plan decides before any weight exists: memory, and CUDA graphs."""

import re
import types

import pytest
import torch
import transformers
from helpers import random_model, small
from test_released import unpack

from flatlm.distributed.engine import Engine
from flatlm.distributed.fsdp2 import FSDP2
from flatlm.distributed.zero import DeepSpeed
from flatlm.setup.memory_estimate import block_bytes, frozen_model_bytes
from flatlm.setup.plan import choose_cuda_graph, choose_whole_graph
from pretrained import open_model
from train import train


def engine_on_gpus(kind, count):
    """Only what the plan reads of it."""
    engine = object.__new__(type("Planned", (kind,), {"compute_bytes": 2, "expected": None}))
    vars(engine).update(device=torch.device("cuda"), world=count, dp_size=count, cp_size=1)
    return engine


@pytest.mark.parametrize(
    "settings, gpus, micro_batches, expected",
    [
        ("", 1, 4, ("step", "default")),
        ("", 2, 1, ("block", "reduce-overhead")),
        ("", 2, 4, (None, "default")),
        ("loss.neftune_alpha=5", 1, 1, ("block", "reduce-overhead")),
        ("data.document_attention=true", 1, 1, (None, "default")),
        ("model.activation_checkpointing=true", 1, 1, (None, "default")),
        ("train.compile_mode=default", 1, 1, (None, "default")),
    ],
)
def test_what_is_replayed_as_a_cuda_graph(settings, gpus, micro_batches, expected):
    config = small("train.compile_mode=reduce-overhead", *settings.split())
    assert choose_cuda_graph(config, engine_on_gpus(Engine, gpus), True, micro_batches) == expected


@pytest.mark.parametrize(
    "settings, gpus, passes, expected",
    [
        ("train.compile=true", 1, 5, True),
        ("train.compile=auto", 1, 5, False),
        ("train.compile=auto", 1, 10**5, True),
        ("train.compile=true", 2, 10**5, False),
        ("train.compile=true model.activation_checkpointing=true", 1, 10**5, False),
    ],
)
def test_when_the_blocks_are_compiled_as_one_graph(settings, gpus, passes, expected):
    assert choose_whole_graph(small(*settings.split()), engine_on_gpus(Engine, gpus), passes) == expected


@pytest.mark.parametrize("kind, reference, teacher", [(Engine, 4, 2), (FSDP2, 1, 0.5), (DeepSpeed, 2, 2)])
def test_only_fsdp_shards_a_reference_or_a_teacher(kind, reference, teacher):
    unpack("format-2")
    engine, size = engine_on_gpus(kind, 4), sum(p.numel() for p in open_model("stream").load().parameters())
    assert frozen_model_bytes(small("objective=dpo"), engine, 1000, 1) == reference * 1000
    assert frozen_model_bytes(small("objective=distill", "loss.teacher=stream"), engine, 1000, 1) == teacher * size


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "switches",
    [
        {"norm": "layernorm", "activation": "gelu", "qk_norm": False},
        {"activation": "relu2"},
        {"activation": "swiglu", "n_kv_heads": 1, "qk_norm": False},
        {"activation": "swiglu", "experts": 4},
    ],
)
def test_the_planned_activations_of_a_block_are_those_that_autograd_saves(switches, precision):
    def saved_bytes(layers, rows):
        model, storages = random_model(n_layers=layers, d_model=64, n_heads=2, **switches), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        autocast = torch.autocast("cpu", enabled=precision == torch.bfloat16)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None), autocast:
            model(torch.randint(257, (rows, 32)))
        return sum(storage.nbytes() for storage in storages.values())

    per_token = (saved_bytes(2, 2) - saved_bytes(2, 1) - saved_bytes(1, 2) + saved_bytes(1, 1)) / 32
    config = small("model.d_model=64", changes={"model": switches})
    engine = types.SimpleNamespace(compute_bytes=precision.itemsize, tp_size=1, device=torch.device("cpu"))
    assert block_bytes(config, engine) == pytest.approx(per_token, rel=0.15)


def test_qlora_on_8b_is_planned_in_16_gb_without_reading_a_weight():
    unpack("format-2")  # for a tokenizer, and weights that would not fit this config
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**shape, num_attention_heads=32, vocab_size=151936).save_pretrained("mistral")
    settings = ["lora.rank=16", "lora.quantize=nf4", "model.activation_checkpointing=true", "data.seq_len=1024"]
    plan = train(small("model.init_from=mistral", *settings, "train.memory_gb=16"), dry_run=True)
    assert 8 < plan["memory"] / 2**30 < 16


def test_half_precision_leaves_ropes_frequencies_alone():
    unpack("format-2")
    theirs = open_model("mistral").as_their_class()
    half = theirs.load(dtype=torch.bfloat16)
    assert {p.dtype for p in half.parameters()} == {torch.bfloat16} and list(half.buffers())
    torch.testing.assert_close(dict(half.named_buffers()), dict(theirs.load().named_buffers()), rtol=0, atol=0)


def test_optimizer_groups_that_share_a_role_name_their_parameters(capsys):
    train(small("model.tie_embeddings=false", "optim.embedding_lr=0.2", "optim.head_lr=0.004"), dry_run=True)
    plan = capsys.readouterr().out
    assert re.search(r"lr 0\.2,.* for embedding\b", plan) and re.search(r"lr 0\.004,.* for head\n", plan)
