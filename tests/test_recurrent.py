"""cache.state in the decoder, in exports and in check.py, and Gated DeltaNet against Transformers' Qwen3.5."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, export, few_sums, random_model, small
from hypothesis import given, settings
from hypothesis import strategies as st
from test_compile import backend, gradient, twins  # noqa: F401
from test_decoder import assert_episodes_are_right, reference, sampler, some_prompts
from torch._dynamo.utils import counters

from config import ModelConfig
from config_io import load_config
from flatlm.checks.fixture import Fixture, shrink
from flatlm.checks.invariants import CHECKS, outcome
from flatlm.common.errors import RunError
from flatlm.layers import fast
from flatlm.layers.block_runner import Where
from flatlm.layers.kv_cache import KVCache
from flatlm.layers.masks import Visible
from flatlm.models.flops import flops_per_token
from flatlm.models.sampling import Sampler
from pretrained import open_model
from train import train

FILE, HYBRID = ROOT / "tests/forks/recurrent.py", "experiments/deltanet.py:Hybrid"
LAYERS = {
    "hybrid": {"attention": HYBRID},
    "no-attention": {"attention": f"{FILE}:Average"},
    "looped-mlp": {"mlp": f"{FILE}:Shifted", "architecture": f"{FILE}:Twice"},
}
MODELS = {name: random_model(**layers) for name, layers in LAYERS.items()}


def settings_of(layers):
    return [f"model.{slot}={name}" for slot, name in layers.items()]


@pytest.mark.parametrize(
    "name", ["no-attention", *(pytest.param(n, marks=pytest.mark.slow) for n in LAYERS if n != "no-attention")]
)
@settings(max_examples=5)
@given(seed=st.integers(0, 999), slots=st.integers(1, 5), way=st.sampled_from(["slots", "slots", "padded"]))
def test_state_follows_its_sequence_through_shared_prompts_and_reused_slots(name, seed, slots, way):
    model, prompts = MODELS[name], some_prompts(seed, 4, longest=40)
    with fast.plain(way == "padded"):
        decoder = sampler(model, slots=slots)
        found = decoder.complete(prompts, 12, range(len(prompts)))
    assert decoder.way == way
    assert found == [reference(model, prompt, 12, np.random.default_rng(row)) for row, prompt in enumerate(prompts)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=3)
@given(seed=st.integers(0, 999), slots=st.integers(2, 4))
def test_state_stands_still_while_an_episode_waits_for_its_tool(name, seed, slots):
    assert_episodes_are_right(MODELS[name], seed, slots, plain=False)


@pytest.mark.parametrize("slot, name", [("mlp", "Growing"), ("attention", "Forgetful")])
def test_a_layer_that_slots_would_get_wrong_decodes_in_padded_batches(slot, name):
    model = random_model(**{slot: f"{FILE}:{name}"})
    assert sampler(model).way == "padded"
    assert_episodes_are_right(model, 0, 3, False)


@pytest.mark.slow
def test_a_decoding_step_with_state_compiles_whole(monkeypatch):
    real, model, prompts = torch.compile, MODELS["hybrid"], [[7] * n for n in (3, 9, 1, 6)]
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda step: real(step, backend="aot_eager", fullgraph=True))
    found = sampler(model, slots=2, compile=True).complete(prompts, 9, range(4))
    assert found == [reference(model, prompt, 9, np.random.default_rng(row)) for row, prompt in enumerate(prompts)]


@pytest.mark.slow
def test_rollouts_of_the_hybrid_have_the_log_probs_that_training_computes(monkeypatch):
    complete, differences = Sampler.complete, []

    def compared(self, prompts, *args):
        completions = complete(self, prompts, *args)
        assert self.way == "slots"
        for prompt, (ids, logps) in zip(prompts, completions, strict=True):
            row = torch.tensor([prompt + ids])
            logp = self.model(row[:, :-1], row[:, 1:], temperature=self.temperature)[0, -len(ids) :].detach()
            differences.append(float((logp - torch.tensor(logps)).abs().max()))
        return completions

    monkeypatch.setattr(Sampler, "complete", compared)
    rollout = {"max_tokens": 5, "chunk_size": 3, "group_size": 2, "rewards": ["numeric_answer"]}
    overrides = ["objective=online_grpo", "data.seq_len=64", "train.max_steps=2", "log.sample_interval=0", few_sums()]
    train(small(f"model.attention={HYBRID}", "model.init_std=0.2", *overrides, changes={"rollout": rollout}), "a")
    assert len(differences) >= 16 and max(differences) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_an_export_generates_alike_with_and_without_its_cache(name):
    from transformers import AutoModelForCausalLM

    train(small(*settings_of(LAYERS[name]), "model.init_std=0.2", "train.max_steps=1", "log.sample_interval=0"), "a")
    export("runs/a", Path("out"), None, "fp32", True)
    theirs = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    ids, real = torch.arange(40, 54).view(2, 7), (torch.arange(7) >= torch.tensor([[0], [4]])).long()
    assert theirs.config.use_cache
    for beams in (1, 3):
        options = {"num_beams": beams, "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
        alone = [theirs.generate(row[None], use_cache=False, **options)[0, -8:] for row in (ids[0], ids[1, 4:])]
        assert torch.equal(theirs.generate(ids, attention_mask=real, **options)[:, -8:], torch.stack(alone))
    with torch.no_grad():
        cache = theirs(ids[:, :4], use_cache=True).past_key_values
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 1]))
        expected = open_model("runs/a", trust_code=True).load()(ids.flip(0))[:, 4:]
        torch.testing.assert_close(
            theirs(ids.flip(0)[:, 4:], past_key_values=cache).logits, expected, atol=1e-4, rtol=0
        )
    with pytest.raises(ValueError, match="rolled back"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="padding"):
        theirs.generate(ids, attention_mask=real.flip(1), max_new_tokens=2)


@pytest.mark.slow
def test_state_that_beam_search_cannot_reorder_fails_the_check_and_is_not_exported(tmp_path):
    subject = Fixture(shrink(load_config(None, [f"model.attention={FILE}:OnTheModule"])), train, tmp_path)
    assert outcome("cache", subject)[0] == "ok"
    status, line = outcome("export", subject)
    assert status == "FAIL" and "cache.state" in line
    with pytest.raises(RunError, match="cache.state"):
        export(str(tmp_path / "to-export"), Path("out"), None, "fp32", True)
    assert not Path("out").exists()


def checked(name, tmp_path, *overrides):
    return outcome(name, Fixture(shrink(load_config(None, list(overrides))), train, tmp_path))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_leak_that_fast_decay_hides_is_found(sign, tmp_path):
    status, line = checked("leaks", tmp_path, f"model.attention={FILE}:NeverResets", f"model.args={{sign: {sign}}}")
    assert status == "FAIL" and "slow decay" in line


@pytest.mark.slow
@pytest.mark.parametrize(
    "check, old, new",
    [
        ("leaks", " * (document == 0)", ""),  # It shows only in a row of more than one chunk.
        ("leaks", "(document == document.mT)", "(document == document.mT).fill_(True)"),
        ("leaks", " * (positions >= lag)[..., None]", ""),
        ("cache", 'y, state["memory"] =', "y, _ ="),
        ("cache", "inputs[:, 1 - TAPS :].clone()", "earlier"),
    ],
)
def test_a_bug_planted_in_deltanet_is_caught(check, old, new, tmp_path):
    source = (ROOT / "experiments/deltanet.py").read_text()
    assert source.count(old) == 1
    Path("planted.py").write_text(source.replace(old, new))
    assert checked(check, tmp_path, "model.attention=planted.py:Hybrid")[0] == "FAIL"


@pytest.mark.parametrize("name", LAYERS)
def test_right_layers_pass_the_checks_of_state(name, tmp_path):
    for check in ("leaks", "cache"):
        status, line = checked(check, tmp_path, *settings_of(LAYERS[name]))
        assert status == "ok", line


@pytest.mark.full
def test_the_hybrid_passes_every_check(tmp_path):
    lines = [checked(name, tmp_path, f"model.attention={HYBRID}") for name in CHECKS]
    assert all(status != "FAIL" for status, _ in lines), lines


def qwen_layer(ours, config):
    """Return Transformers' layer with our weights, and a function that gives our tensors under its names."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    def renamed(read):
        decay, beta = read(ours.decay_and_beta.weight).chunk(2)
        matrices = {"in_proj_qkv": ours.qkv, "in_proj_z": ours.gate, "out_proj": ours.out, "norm": ours.norm}
        tensors = {f"{name}.weight": read(layer.weight) for name, layer in matrices.items()}
        tensors |= {"in_proj_a.weight": decay, "in_proj_b.weight": beta}
        tensors |= {"A_log": read(ours.log_rate), "dt_bias": read(ours.step_bias)}
        return tensors | {"conv1d.weight": read(ours.taps).flip(0).T[:, None]}

    sizes = {f"linear_num_{kind}_heads": config.n_heads for kind in ("key", "value")}
    sizes |= {f"linear_{kind}_head_dim": config.d_head for kind in ("key", "value")}
    theirs = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=config.d_model, rms_norm_eps=1e-5, **sizes), 0)
    theirs.load_state_dict(renamed(torch.detach))
    return theirs, renamed


@pytest.mark.slow
@settings(max_examples=8)
@given(lengths=st.lists(st.sampled_from([1, 2, 20, 44, 64, 150]), min_size=1, max_size=4), slow=st.booleans())
def test_deltanet_on_packed_documents_is_qwens_layer_on_each_in_outputs_and_gradients(lengths, slow):
    model = random_model(attention=HYBRID)
    ours = model.blocks[0].attention.mixer
    ours.log_rate.data -= 6 * slow
    theirs, renamed = qwen_layer(ours, model.config)
    x, y = (torch.randn(2, sum(lengths), 32, generator=torch.manual_seed(1)).requires_grad_() for _ in range(2))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    found = ours(x, Where(Visible(), None, positions, None, None, {}), None)
    expected = torch.cat([theirs(document) for document in y.split(lengths, dim=1)], dim=1)
    (found.sin().sum() + expected.sin().sum()).backward()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    gradients = {name: p.grad for name, p in theirs.named_parameters()}
    torch.testing.assert_close((x.grad, renamed(lambda p: p.grad)), (y.grad, gradients), atol=1e-3, rtol=1e-3)


def test_three_blocks_in_four_keep_a_state_and_no_keys():
    cache = KVCache(9)
    random_model(attention=HYBRID, n_layers=8)(torch.ones(1, 9, dtype=torch.long), cache=cache)
    assert [bool(state) for state in cache.states] == [True, True, True, False] * 2 and len(cache.buffers) == 4


def test_only_the_blocks_with_attention_cost_more_in_a_longer_context():
    def growth(attention):
        shapes = (ModelConfig(n_layers=4, vocab_size=9, max_positions=n, attention=attention) for n in (64, 128))
        short, long = map(flops_per_token, shapes)
        return long - short

    assert 0 < 4 * growth(HYBRID) == growth("standard")


@pytest.mark.slow
def test_the_hybrid_compiles_without_a_break_on_packed_documents(backend):  # noqa: F811
    backend("aot_eager")
    models, ids = twins(True, attention=HYBRID), torch.randint(257, (1, 100))
    torch.testing.assert_close(*(gradient(model, ids, lengths=(30, 70)) for model in models), rtol=1e-3, atol=1e-3)
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_hybrid_resumes_exactly(precision):
    overrides = [f"model.attention={HYBRID}", "data.document_attention=true", f"train.precision={precision}"]
    train(small(*overrides), "straight")
    for stop in (2, 9):
        train(small(*overrides, f"train.stop_after_step={stop}"), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
