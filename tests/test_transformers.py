import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import jsonl, python, random_model, sentences, small

from config import DataConfig
from config_io import load_config, updated
from eval import score_text
from export import export
from flatlm.common.console import UserError
from flatlm.models import hf
from flatlm.models.sampling import Sampler
from flatlm.text.tokenizer import byte_tokenizer, char_tokenizer
from flatlm.tools.invariants import shrink
from pretrained import open_model
from train import train

GPT2 = "model.positions=learned model.norm=layernorm model.qk_norm=false"
SCALED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}


def save_random(family, folder="theirs", **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    if family != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 48}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=257, bos_token_id=None, eos_token_id=256, **sizes, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p)
    model.save_pretrained(folder, max_shard_size="40KB")
    byte_tokenizer().save(Path(folder))
    return model


@torch.no_grad()
def assert_same_model(name, theirs, ids):
    pretrained = open_model(name)
    ours, expected = pretrained.load(), theirs(torch.tensor([ids])).logits
    assert (ours(torch.tensor([ids])) - expected).abs().max() < 1e-4 * expected.abs().max()
    [(completion, _)] = Sampler(ours, ours.config, pretrained.tokenizer, torch.device("cpu"), 0).complete(
        [ids], 20, [0]
    )
    assert ids + completion == theirs.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0].tolist()


@pytest.mark.parametrize(
    "family, settings",
    [
        ("gpt2", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
        ),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_each_family_comes_in_and_goes_out_unchanged(family, settings):
    theirs = save_random(family, **settings)
    assert_same_model("theirs", theirs, list(range(30)))
    export("theirs", Path("out"))
    assert_same_model("theirs", transformers.AutoModelForCausalLM.from_pretrained("out"), list(range(30)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_hub_models_match(name):
    text = "The tower is 324 metres tall, and naïve visitors"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert open_model(name).tokenizer.encode(text) == ids
    assert_same_model(name, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "mamba"}, "a mamba model"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"hidden_act": "relu"}, "gate of its own"),
        ({"hidden_size": 64}, r"\[257, 32\]"),
    ],
)
def test_what_model_py_lacks_is_refused(change, message):
    save_random("qwen2")
    Path("theirs/config.json").write_text(json.dumps(json.loads(Path("theirs/config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        open_model("theirs").load()


def test_the_checkpoint_decides_the_shape():
    save_random("llama")
    assert train(small("model.init_from=theirs", "model.d_model=32"))["steps"] == 6
    for conflict in ("model.n_layers=3", "data.tokenizer=char"):
        with pytest.raises(UserError, match=conflict.split("=")[0]):
            train(small("model.init_from=theirs", conflict))


@pytest.mark.parametrize(
    "switches",
    [
        "data.tokenizer=byte optim.ema_decay=0.9",
        "data.tokenizer=char model.activation=swiglu model.qk_norm=false model.n_kv_heads=1 model.bias=true",
        f"data.tokenizer=bpe data.bpe_vocab_size=300 {GPT2} model.tie_embeddings=true model.scale_embeddings=true",
        f"data.tokenizer=char {GPT2} model.positions=sinusoidal model.activation=gelu model.bias=true",
        "data.tokenizer=byte model.vocab_size=320 model.tie_embeddings=true",
    ],
)
def test_an_export_runs_in_a_stock_pipeline(switches):
    train(small(f"data.path={jsonl('a.jsonl', sentences(80))}", *switches.split()), "a")
    assert export("runs/a", Path("out")) < 1e-4 and "val_loss" in Path("out/README.md").read_text()
    pretrained = open_model("runs/a")
    sampler = Sampler(pretrained.load(), pretrained.config, pretrained.tokenizer, torch.device("cpu"), 0)
    [(ids, _)] = sampler.complete([pretrained.tokenizer.encode("the café")], 10, [0])
    [result] = transformers.pipeline("text-generation", "out")("the café", max_new_tokens=10, do_sample=False)
    assert result["generated_text"] == "the café" + sampler.text(ids)
    with pytest.raises(UserError, match="not empty"):
        export("runs/a", Path("out"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["25m", "25m-modern", "124m", "3b", "3m-char", "shakespeare-best", "sft"])
def test_each_recipes_switches_export(name):
    changes = {"log.plot": False, "train.max_steps": 2, "eval.max_batches": 1}
    train(updated(shrink(load_config(name)), changes), "a")
    assert export("runs/a", Path("out"), "raw", "bf16") < 0.05
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16


def test_a_model_that_no_class_expresses_is_named_in_the_plan(capsys):
    train(small("model.norm=layernorm"), dry_run=True)
    assert "not possible: no stock Transformers class has model.norm=layernorm" in capsys.readouterr().out
    with pytest.raises(UserError, match="model.attention=scored"):
        hf.export_family(random_model(attention="scored").config)


@pytest.mark.parametrize("stride", [None, 5])
def test_eval_scores_every_token_once_as_transformers_would(stride):
    theirs = save_random("llama")
    Path("a.txt").write_text(text := " ".join(sentences(2)), encoding="utf-8")
    ids, losses = torch.tensor(list(text.encode())), {}
    for start in range(0, len(ids) - 1, stride or 16):
        window = ids[start : start + 17]
        nll = torch.nn.functional.cross_entropy(theirs(window[None, :-1]).logits[0], window[1:], reduction="none")
        losses = dict(enumerate(nll.tolist(), start)) | losses
    scores = score_text(
        open_model("theirs").load(), byte_tokenizer(), DataConfig(path="a.txt", seq_len=16, stride=stride)
    )
    assert scores["tokens"] == len(ids) - 1 and scores["loss"] == pytest.approx(sum(losses.values()) / len(losses))


@pytest.mark.slow
def test_harness_scores_match_its_own_transformers_backend():
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    theirs, tasks = save_random("llama"), []
    jsonl("docs.jsonl", [{"text": text, "target": " sat"} for text in sentences(12, longest=25)])
    kinds = {"loglikelihood": "perplexity", "loglikelihood_rolling": "bits_per_byte", "multiple_choice": "acc"}
    for kind, metric in (kinds | {"generate_until": "exact_match"}).items():
        task = {"task": kind, "output_type": kind, "metric_list": [{"metric": metric}], "test_split": "train"}
        task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "docs.jsonl"}, "doc_to_text": "text"}
        task |= {"doc_to_target": 0, "doc_to_choice": ["a", "b"]} if metric == "acc" else {"doc_to_target": "target"}
        task |= {"generation_kwargs": {"until": ["."], "max_gen_toks": 4}} if kind == "generate_until" else {}
        tasks.append(f"{kind}.yaml")
        Path(tasks[-1]).write_text(json.dumps(task))
    python("eval.py", "theirs", "--data", "docs.jsonl", "--tasks", ",".join(tasks), "--json", "scores.json")
    ours = json.loads(Path("scores.json").read_text())
    backend = HFLM(theirs, tokenizer=transformers.AutoTokenizer.from_pretrained("theirs"))
    expected = lm_eval.simple_evaluate(backend, tasks=tasks[:3], task_manager=TaskManager(include_defaults=False))
    for kind, metric in kinds.items():
        assert ours["tasks"][kind][metric] == pytest.approx(expected["results"][kind][f"{metric},none"], rel=1e-3)
    assert ours["tasks"]["generate_until"]["exact_match"] == 0 and ours["bits_per_byte"] > 0


@pytest.mark.slow
def test_the_harness_gets_as_many_tokens_as_it_asks_for_by_any_name():
    from types import SimpleNamespace

    from flatlm.models.harness import HarnessModel

    tokenizer = char_tokenizer(map(chr, range(65, 65 + 257)), with_end=False)
    asked = [{"max_gen_toks": 3}, {"max_new_tokens": 5}, {"max_tokens": 7, "until": "!"}]
    requests = [SimpleNamespace(args=("A", options)) for options in asked]
    assert list(map(len, HarnessModel(random_model(), tokenizer).generate_until(requests))) == [3, 5, 7]
