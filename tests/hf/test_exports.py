"""Averages, reward models and forks against Transformers, adapters against peft, and GGUF against llama.cpp."""

import copy
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState
from helpers import jsonl, last_tensors, python, sentences, small
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from test_transformers import GPT2, assert_same_model, save_random
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

import flatlm
import model as model_py
import rewards
from export import export, export_adapter, export_gguf
from flatlm.common.errors import UserError
from flatlm.hf.export_folder import write_folder
from flatlm.hf.gguf_file import LLAMA_WORDS
from flatlm.hf.hf_folder import open_stored
from flatlm.tokenizer import Tokenizer, bpe_tokenizer, byte_tokenizer
from pretrained import open_model
from train import train

NEW_TOKEN = "model.strict=false data.new_tokens=[def]"
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp is not installed")


FORK = """
import dataclasses

import torch
from torch import nn

import scales
from model import MLP, Linear


class Mine(MLP):
    training_only = ["probe"]

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("scale", torch.linspace(1, scales.MOST, config.d_model), persistent=False)
        self.probe = Linear(config.d_model, 1, False, 0.1)

    def forward(self, x):
        y = super().forward(x) * self.scale
        return (y, {"probe_loss": self.probe(x)[..., 0] ** 2}) if self.training else y


class Stock(Mine):
    def __init__(self, config):
        super().__init__(config)
        self.scale.fill_(1)


class Late(Stock):  # it differs only after more tokens than a short probe has
    def forward(self, x):
        y = MLP.forward(self, x)
        return torch.cat([y[:, :200], 2 * y[:, 200:]], dim=1)


class Shifted(MLP):
    def forward(self, x):
        return super().forward(x + nn.functional.pad(x, (0, 0, 1, -1)))


class Narrow(MLP):
    def __init__(self, config):
        super().__init__(dataclasses.replace(config, d_mlp=8))
"""


def train_fork(name, *settings):
    Path("scales.py").write_text("MOST = 3.0")
    Path("mine.py").write_text(FORK)
    train(small(f"model.mlp=mine.py:{name}", *settings), "a")
    export("runs/a", Path("out"), trust_code=True)
    assert not [name for name in load_file("out/model.safetensors") if "probe" in name]
    return json.loads(Path("out/config.json").read_text())["model_type"]


@torch.no_grad()
def test_a_fork_exports_with_its_code_and_transformers_generates_as_we_do():
    with torch.enable_grad():
        assert train_fork("Mine", "model.window=4", "model.logit_softcap=5", "model.tie_embeddings=true") == "flatlm"
    lm, ours = flatlm.load("runs/a", trust_code=True), open_model("runs/a", trust_code=True).load()
    prompts = ["def add(a, b):", "import"]
    greedy = [lm.generate(prompt, max_tokens=8, temperature=0) for prompt in prompts]
    Path("mine.py").unlink()
    Path("scales.py").unlink()
    transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True).save_pretrained("again")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("again", trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out", padding_side="left", trust_remote_code=True)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    torch.testing.assert_close(theirs(**batch).logits[1, -6:], ours(batch.input_ids[1:, -6:])[0])
    found = theirs.generate(**batch, max_new_tokens=8, do_sample=False)[:, -8:]
    assert tokenizer.batch_decode(found) == greedy
    beams = [theirs.generate(**batch, max_new_tokens=5, num_beams=2, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)

    card = Path("out/README.md").read_text()
    assert 'model.mlp: "Mine"' in card and "mine.py" not in card and "lora" not in card

    config = json.loads(Path("out/config.json").read_text())
    config["probe_logits"] = (2 * torch.tensor(config["probe_logits"])).tolist()  # as another model.py would give
    Path("out/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="installed flatlm.*probe logits"):
        transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)


@pytest.fixture
def fork_and_stock():
    """One model, exported with a modelling file and as Transformers' own class."""
    train(small("model.window=6", "model.window_pattern=LS", "train.max_steps=2"), "a")
    export("runs/a", Path("stock"))
    pretrained = open_model("runs/a")
    Path("fork").mkdir()
    write_folder(Path("fork"), pretrained, pretrained.load(), "fp32", as_fork=True)
    return [
        transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True) for name in ("fork", "stock")
    ]


def test_a_forks_forward_takes_each_argument_as_a_stock_class_does(fork_and_stock):
    ids = torch.arange(24).view(2, 12)
    packed = torch.cat([torch.arange(8), torch.arange(4)])[None]
    for arguments in [
        {"labels": ids, "num_items_in_batch": 88},
        {"labels": ids, "shift_labels": ids.flip(1).contiguous()},
        {"position_ids": packed, "use_cache": False},
        {"position_ids": 2 * ids, "attention_mask": torch.ones_like(ids)},
        {"output_hidden_states": True, "logits_to_keep": 2},
        {"logits_to_keep": torch.tensor([1, 5])},
        {"input_ids": None, "inputs_embeds": torch.randn(2, 12, 32)},
    ]:
        fork, stock = (lm(**{"input_ids": ids} | arguments) for lm in fork_and_stock)
        for name in ("loss", "logits", "hidden_states"):
            torch.testing.assert_close(getattr(fork, name), getattr(stock, name), msg=f"{name} with {[*arguments]}")
    assert isinstance(fork_and_stock[0](ids, return_dict=False), tuple)
    with pytest.raises(ValueError, match="output_attentions"):
        fork_and_stock[0](ids, output_attentions=True)


def test_a_fork_recomputes_its_blocks_on_padded_rows_too(fork_and_stock):
    fork, stock = (copy.deepcopy(lm).train() for lm in fork_and_stock)
    fork.gradient_checkpointing_enable()
    calls, ids, mask = [], torch.arange(24).view(2, 12), torch.arange(12) < torch.tensor([[12], [7]])
    fork.model.blocks[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
    losses = [lm(ids, attention_mask=mask.long(), labels=ids.where(mask, -100)).loss for lm in (fork, stock)]
    losses[0].backward()
    torch.testing.assert_close(*losses)
    assert len(calls) == 2


@pytest.mark.slow
def test_transformers_trainer_accumulates_a_forks_loss_as_it_does_a_stock_one(fork_and_stock):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).view(8, 12)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "activation_checkpointing": True}
    arguments = transformers.TrainingArguments("out", max_steps=1, save_strategy="no", use_cpu=True, **settings)
    fork, stock = (transformers.Trainer(lm, arguments, train_dataset=rows).train() for lm in fork_and_stock)
    AcceleratorState._reset_state(reset_partial_state=True)  # or the next run in this process would inherit it
    assert fork.training_loss == pytest.approx(stock.training_loss)


@torch.no_grad()
def test_a_fork_that_the_kv_cache_would_change_generates_without_it():
    with torch.enable_grad():
        assert train_fork("Shifted", "train.max_steps=2") == "flatlm"
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = theirs.generate(torch.arange(5)[None], **options)
    torch.testing.assert_close(torch.cat(found.logits), theirs(found.sequences).logits[0, 4:-1])


@pytest.mark.parametrize("name, model_type", [("Stock", "qwen3"), ("Late", "flatlm"), ("Narrow", "flatlm")])
def test_a_custom_layer_is_exported_as_stock_only_if_it_gives_the_stock_logits(name, model_type):
    assert train_fork(name, "train.max_steps=2", "data.seq_len=256") == model_type


def test_an_edited_model_py_is_never_exported_as_stock(monkeypatch):
    monkeypatch.setitem(model_py.ACTIVATIONS, "relu2", torch.relu)
    train(small("train.max_steps=1"), "a")
    train(small("model.init_from=runs/a", "lora.rank=2", "train.max_steps=1"), "b")
    export("runs/b", Path("out"))
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "flatlm"
    for write in (export_adapter, export_gguf):
        with pytest.raises(UserError, match="does not compute what Qwen3ForCausalLM does"):
            write("runs/b", Path("other"))


def test_a_forks_export_trains_further_and_exports_again_if_its_code_is_trusted():
    train_fork("Mine", "train.max_steps=2")
    ended = json.loads(Path("runs/a/summary.json").read_text())["final_val_loss"]
    for file in ("mine.py", "scales.py"):
        Path(file).unlink()
    with pytest.raises(UserError, match="names the layer .*mine.py:Mine.*--trust-code"):
        open_model("out")
    summary = flatlm.train(small("model.init_from=out", "lora.rank=2", "train.max_steps=1"), "b", trust_code=True)
    assert summary["initial_val_loss"] == pytest.approx(ended)
    assert export("runs/b", Path("again"), trust_code=True) < 1e-4 and Path("again/scales.py").exists()


def test_a_small_edit_is_kept_in_half_precision_and_refused_by_gguf():
    Path("scales.py").write_text("MOST = 1.05")
    Path("mine.py").write_text(FORK)
    train(small("model.mlp=mine.py:Mine", "train.max_steps=2"), "a")
    export("runs/a", Path("out"), dtype="bf16", trust_code=True)
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "flatlm"
    with pytest.raises(UserError, match="llama.cpp.*Qwen3.*--gguf"):
        export_gguf("runs/a", Path("a.gguf"), dtype="bf16", trust_code=True)
    assert not Path("a.gguf").exists()


def test_experts_export_as_a_stock_class():
    train(small("model.experts=4", "model.activation=swiglu", "train.max_steps=1"), "a")
    export("runs/a", Path("out"), dtype="fp16")
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "qwen3_moe"


@pytest.mark.slow
def test_several_checkpoints_export_as_their_average():
    for seed in (0, 1):
        train(small(f"seed={seed}", f"model.rope_theta={500 + seed}", "train.max_steps=1"), f"{seed}")
    python("export.py", "runs/0", "runs/1", "runs/1", "out")
    first, second = (last_tensors(f"runs/{seed}")["blocks.1.mlp.down.weight"] for seed in (0, 1))
    found = load_file("out/model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    torch.testing.assert_close(found, (first + 2 * second) / 3)
    assert json.loads(Path("out/config.json").read_text())["rope_theta"] == 501
    assert "average of 3" in (card := Path("out/README.md").read_text()) and "val_loss" not in card
    save_random("llama")
    with pytest.raises(UserError, match="in theirs, but .* in runs/0"):
        export(["theirs", "runs/0"], Path("other"))


@pytest.mark.parametrize(
    "family", ["ours", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "gpt_neox"))]
)
def test_a_reward_run_exports_as_a_classifier_that_gives_its_scores(family):
    start = []
    if family != "ours":
        save_random(family)
        start = ["model.init_from=theirs", "lora.rank=2"]
    data = jsonl("a.jsonl", [{"question": f"{i}?", "chosen": "yes", "rejected": "no"} for i in range(20)])
    train(small(*start, "objective=reward", f"data.path={data}", "train.max_steps=2"), "a")
    export("runs/a", Path("out"))
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    chat = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}]
    inputs = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(chat, return_tensors="pt")
    [expected] = rewards.classifier("runs/a")(prompts=[chat[:1]], completions=[chat[1:]])
    assert judge(**inputs).logits.item() == pytest.approx(expected, abs=1e-5) and expected != 0


def test_a_subclass_of_the_reward_objective_is_a_reward_model_without_its_code():
    Path("mine.py").write_text("from objectives import RewardModel\nclass Mine(RewardModel): ...")
    data = jsonl("a.jsonl", [{"question": f"{i}?", "chosen": "yes", "rejected": "no"} for i in range(20)])
    train(small("objective=mine.py:Mine", f"data.path={data}", "train.max_steps=1"), "a")
    Path("mine.py").unlink()
    export("runs/a", Path("out"))
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["Qwen3ForSequenceClassification"]
    assert rewards.classifier("runs/a")(prompts=["1?"], completions=["yes"]) != [0]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", "lora.targets=q_proj,down"),
        pytest.param("gpt2", "lora.targets=query,value,up", marks=pytest.mark.slow),
        ("gpt2", NEW_TOKEN),
        pytest.param("qwen2", NEW_TOKEN, marks=pytest.mark.slow),
        pytest.param("gpt_neox", NEW_TOKEN, marks=pytest.mark.slow),
        pytest.param("ours", "optim.ema_decay=0.9 lora.tokens=[3]", marks=pytest.mark.slow),
    ],
)
def test_peft_loads_our_adapters_and_so_do_we(family, settings):
    import peft

    if family == "ours":
        train(small("model.tie_embeddings=true", "model.scale_embeddings=true"), "base")
    else:
        save_random(family, "runs/base")
    train(small("model.init_from=runs/base", "lora.rank=2", *settings.split()), "a")
    assert export_adapter("runs/a", Path("out")) < 1e-4
    base = transformers.AutoModelForCausalLM.from_pretrained("out/base" if family == "ours" else "runs/base")
    base.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained("out")), mean_resizing=False)
    ids = torch.tensor([[1, 2, 3, base.config.vocab_size - 1, 5]])
    unadapted = base(ids).logits
    expected = peft.PeftModel.from_pretrained(base, "out")(ids).logits
    assert not torch.allclose(expected, unadapted, atol=1e-2)
    for name in ("runs/a", "out"):
        torch.testing.assert_close(open_model(name).load()(ids), expected, atol=1e-4, rtol=1e-4)


def test_adapters_that_peft_wrote_open_and_train_but_never_from_a_pickle():
    import peft

    save_random("llama")
    base = transformers.AutoModelForCausalLM.from_pretrained(Path("theirs").resolve())
    options = {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, modules_to_save=["lm_head"], **options))
    adapted.save_pretrained("adapter")
    adapted.save_pretrained("pickled", safe_serialization=False)
    assert_same_model("adapter", adapted.merge_and_unload(), list(range(30)))
    assert train(small("model.init_from=adapter"))["steps"] == 6
    with pytest.raises(UserError, match="adapter_model.safetensors"):
        open_model("pickled")
    with pytest.raises(UserError, match="has no adapters"):
        export_adapter("runs/tiny", Path("out"))


ADAPTERS = [
    ("LoraConfig", {"target_modules": "all-linear"}),
    ("LoraConfig", {"target_modules": ["q_proj"], "use_dora": True}),
    ("LoraConfig", {"target_modules": ["v_proj", "down_proj"], "rank_pattern": {"v_proj": 2}, "use_rslora": True}),
    ("LoraConfig", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ("LoraConfig", {"target_modules": ["q_proj", "embed_tokens"]}),
    ("LoraConfig", {"target_modules": ["q_proj"], "trainable_token_indices": [3, 5]}),
    ("IA3Config", {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]}),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@settings(max_examples=14)
@given(
    st.sampled_from(["llama", "olmo2"]),
    st.sampled_from(ADAPTERS),
    st.sampled_from([None, 257, 272]),
    st.booleans(),
)
def test_what_peft_saves_we_open_to_the_same_logits(family, adapter, resized, has_config):
    import peft

    base, folder = Path(family).resolve(), tempfile.mkdtemp(dir=".")
    if not base.exists():
        save_random(family, base, vocab_size=264)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if resized:
        model.resize_token_embeddings(resized, mean_resizing=False)
    adapted = peft.get_peft_model(model, getattr(peft, adapter[0])(**adapter[1])).eval()
    for p in adapted.parameters():
        p.data += 0.1 * torch.randn_like(p) * p.requires_grad
    adapted.save_pretrained(folder)
    if has_config:  # as Axolotl writes it
        model.config.save_pretrained(folder)
    ids = torch.tensor([[1, 3, 5, model.config.vocab_size - 1]])
    torch.testing.assert_close(open_model(folder).load()(ids), adapted(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_asks_for_its_base_at_its_revision():
    adapter = {"base_model_name_or_path": "owner/name", "revision": "v1"}
    Path("adapter_config.json").write_text(json.dumps(adapter))
    Path("adapter_model.safetensors").touch()
    with patch("flatlm.hf.hf_folder.Stored", side_effect=LookupError) as base, pytest.raises(LookupError):
        open_stored(".")
    base.assert_called_once_with("owner/name@v1")


def llama(program, *arguments):
    done = subprocess.run(
        [f"llama-{program}", "-m", "a.gguf", *arguments], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


@pytest.mark.in_ci("char", "experts")
@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "switches",
    [
        "data.tokenizer=byte model.tie_embeddings=true",
        "data.tokenizer=char model.qk_norm=false model.n_kv_heads=1",
        "data.tokenizer=bpe model.activation=swiglu model.rope_scaling={type:_yarn,factor:_4} model.vocab_size=320",
        "data.tokenizer=bpe model.activation=swiglu model.qk_norm=false model.rope_scaling={type:_llama3,factor:_8}",
        "data.tokenizer=byte model.activation=swiglu model.qk_norm=false model.qkv_bias=true",
        "data.tokenizer=bpe model.activation=swiglu model.experts=4",
        f"data.tokenizer=bpe {GPT2} model.activation=gelu_tanh model.tie_embeddings=true",
    ],
)
def test_llama_cpp_gives_our_ids_and_greedy_text(switches):
    data = jsonl("a.jsonl", [f"{text} It's  naïve, 你好!" for text in sentences(80)])
    settings = [setting.replace(":_", ": ") for setting in switches.split()]
    train(
        small(f"data.path={data}", "data.bpe_vocab_size=300", "data.seq_len=64", "train.max_steps=80", *settings), "a"
    )
    export_gguf("runs/a", Path("a.gguf"))
    lm, text = flatlm.load("runs/a"), "12 the café.  It's naïve, 你好!"
    assert json.loads(llama("tokenize", "--ids", "-p", text)) == lm.tokenizer.encode(text)
    for prompt in ("7 the cat sat on", "birds sang. It's"):
        expected = lm.generate(prompt, max_tokens=16, temperature=0)
        assert len(expected) > 4 and llama("simple", "-n", "16", prompt) == f"{prompt}{expected}\n"


@pytest.mark.full
@needs_llama_cpp
def test_smollm2_chats_and_stops_in_llama_cpp():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    python("export.py", name, "a.gguf", "--gguf")
    lm, text = flatlm.load(name), "<|im_start|>In 1984,  naïve\tdogs' 你好"
    assert json.loads(llama("tokenize", "--ids", "-p", text)) == lm.tokenizer.encode(text)
    from gguf import GGUFReader

    template = GGUFReader("a.gguf").fields["tokenizer.chat_template"].contents()
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": question}], **options
    )
    reply = lm.chat(question, temperature=0)
    assert "Paris" in reply and llama("simple", "-n", "200", prompt) == f"{prompt}{reply}\n"


def with_llama3_words(ignore_merges):
    """In this vocabulary ` zzq` is a token that no merge leads to."""
    settings = json.loads(bpe_tokenizer(sentences(30), 299).backend.to_str())
    settings["model"]["vocab"]["Ġzzq"] = 299
    settings["model"]["ignore_merges"] = ignore_merges
    backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
    steps = [Split(tokenizers.Regex(LLAMA_WORDS), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)]
    backend.pre_tokenizer = Sequence(steps)
    return Tokenizer(backend, "pretrained", {"eos_token": "<|endoftext|>"})


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_llama_cpp_takes_whole_words_only_if_the_tokenizer_does(ignore_merges):
    save_random("llama", vocab_size=300, eos_token_id=0)
    (tokenizer := with_llama3_words(ignore_merges)).save(Path("theirs"))
    export_gguf("theirs", Path("a.gguf"))
    ids = tokenizer.encode("the zzq 12345")
    assert json.loads(llama("tokenize", "--ids", "-p", "the zzq 12345")) == ids and (299 in ids) == ignore_merges


def test_a_gguf_file_loses_no_stop_token():
    from gguf import GGUFReader

    save_random("llama", vocab_size=261)
    byte_tokenizer().with_tokens(["<|im_end|>", "<a>", "<b>", "<c>"]).save(Path("theirs"))
    Path("theirs/generation_config.json").write_text('{"eos_token_id": [256, 257, 258, 259]}')
    export_gguf("theirs", Path("a.gguf"))
    fields = GGUFReader("a.gguf").fields  # llama.cpp knows <|im_end|> by its text
    assert [fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("eos", "eot", "eom")] == [256, 258, 259]
    Path("theirs/generation_config.json").write_text('{"eos_token_id": [256, 258, 259, 260]}')
    with pytest.raises(UserError, match="would not stop at <c>"):
        export_gguf("theirs", Path("b.gguf"))


@pytest.mark.parametrize("switches", [f"{GPT2} model.activation=relu2", "model.experts=4 model.activation=relu2"])
def test_what_llama_cpp_would_compute_differently_is_refused(switches):
    train(small(*switches.split(), "train.max_steps=1"), "a")
    with pytest.raises(UserError, match="llama.cpp.*model.activation=relu2"):
        export_gguf("runs/a", Path("out"))
    assert not Path("out").exists()
