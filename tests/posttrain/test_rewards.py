"""Rewards: what they are shown, what they pay, and what becomes of a completion that none scores."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import random_model, small
from test_chat import USER, templated

from config import Config
from data import Splitter, pack
from flatlm.common.errors import UserError
from flatlm.dataset.examples import NEW_SEQUENCE, Example
from flatlm.models.sampling import Sampler
from flatlm.monitoring.metrics import Tracker
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.loss_mask import encode_inside
from flatlm.posttrain.rl.online import truncate_rollouts, write_rollouts
from flatlm.posttrain.rl.rollouts import RewardFunction, Rollouts
from flatlm.posttrain.settings import Reward
from flatlm.tokenizer import byte_tokenizer
from objectives import OnlineDPO, OnlineGRPO
from rewards import last_number, numeric_answer

CPU = torch.device("cpu")


def mine(source, **settings):
    Path("mine.py").write_text(source)
    return RewardFunction(Reward("mine.py:score", **settings))


@pytest.mark.parametrize(
    "completion, answer, reward",
    [
        ("1/8", "5/8", 0),
        (".5", 5, 0),
        (".5", "1/2", 1),
        ("#### Step 2 ... \\boxed{24}", 2, 0),
        ("#### Step 2\nSo \\boxed{24}", 24, 1),
        ("It is 18.", "9*2 = <<9*2=18>>18\n#### 18", 1),
        ("3 + 4\n#### 1,234\n\nQuestion: 5 cats", 1234, 1),
        ("It costs $7.50.", 7.5, 1),
        ("x = -2", -2, 1),
        ("2", -2, 0),
        ("<think>3+4</think><answer>42</answer>", "42", 1),
        ("<think>is it \\boxed{42}?</think>No: 41", 42, 0),
        ("有12个，答案是42。", 42, 1),
        ("0.00001", 1e-05, 1),
        ("1", 1e-05, 0),
        ("2", "2\\sqrt{2}", 0),
        ("So $\\sqrt{8}$", "2\\sqrt{2}", 1),
        ("\\boxed{0.75}", "\\frac{3}{4}", 1),
        ("12+34", 46, 0),
        ("12+34=46", 46, 1),
        ("\\boxed{9^{9^{9^9}}}", 1, 0),
        ("", 0, 0),
        ("none", 0, 0),
        ("3", "Paris", None),
        ("3", None, None),
        ("3", "", None),
    ],
)
def test_numeric_answer(completion, answer, reward):
    assert numeric_answer([[{"role": "assistant", "content": completion}]], [answer]) == [reward]


def test_numeric_answer_works_off_the_main_thread():
    found = []
    thread = threading.Thread(target=lambda: found.extend(numeric_answer(["3", "4"], [3, 3])))
    thread.start()
    thread.join()
    assert found == [1, 0]


def test_the_other_shipped_rewards_and_trls_factories():
    texts = {"so 3 + 4\n#### 1,234 dollars, not 5": 1234, "it is 7.50.": 7.5, "10-3": 3, "x = -2": -2, "none": 0}
    assert last_number(list(texts), list(texts.values())) == [1, 1, 1, 1, 0]
    columns = {"completions": ["It is 18.", "19"], "completion_ids": [[1] * 9, [1]], "answer": ["9*2\n#### 18"] * 2}
    limits = {"max_completion_len": 10, "soft_punish_cache": 2}
    overlong = Reward("trl.rewards:get_soft_overlong_punishment", args=limits)
    found = [RewardFunction(r)(columns) for r in (Reward(), Reward("length", args={"target": 2}), overlong)]
    assert found == [[1, 0], [-7, -1], [-0.5, 0]]


@pytest.mark.parametrize(
    "body, message", [("1 / 0", "ZeroDivision"), ("[float('inf')]", "infinity"), ("[1, 2]", "2 values for 1")]
)
def test_a_broken_reward_is_named(body, message):
    with pytest.raises(UserError, match=f"mine.py:score.*{message}"):
        mine(f"def score(completions):\n    return {body}")({"completions": ["a"], "prompts": ["b"]})


def test_nan_means_that_a_reward_does_not_apply():
    assert mine("def score(completions):\n    return [float('nan'), 1]")({"completions": ["a", "b"]}) == [None, 1]


def test_an_argument_that_nothing_reads_is_refused():
    with pytest.raises(UserError, match="no argument traget. Did you mean target"):
        RewardFunction(Reward("length", args={"traget": 1}))
    for signature in ("completions", "completions, **ignored"):
        with pytest.raises(UserError, match="no argument limit"):
            mine(f"def score({signature}):\n    return [0]", args={"limit": 3})


def test_a_column_may_be_named_self():
    columns = {"completions": ["a"], "self": [2]}
    assert mine("def score(**columns):\n    return columns['self']")(columns) == [2]
    assert mine("class score:\n    def __call__(self, completions, **columns):\n        return [1]")(columns) == [1]


@pytest.mark.parametrize("pad", [None, 0, 256])
def test_a_classifier_scores_each_chat_as_transformers_does_alone(pad, monkeypatch):
    import transformers

    monkeypatch.setattr("rewards.default_device", lambda: torch.device("meta"))  # The run's device must win.
    tokenizer = templated("qwen2_5")
    Path("judge").mkdir()
    tokenizer.special["pad_token"] = "<|eot_id|>"  # not the config's
    tokenizer.save(Path("judge"))
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=tokenizer.size, num_labels=1, pad_token_id=pad, **shape)
    judge = transformers.GPT2ForSequenceClassification(config).eval()
    judge.save_pretrained("judge")
    replies = [[{"role": "assistant", "content": text}] for text in ("a", "the cat " * 9)]
    found = RewardFunction(Reward("classifier", args={"model": "judge"}), device=torch.device("cpu"))(
        {"prompts": [[USER]] * 2, "completions": replies}
    )
    theirs = transformers.AutoTokenizer.from_pretrained("judge")
    alone = [
        judge(**theirs.apply_chat_template([USER, *reply], return_tensors="pt")).logits.item() for reply in replies
    ]
    assert found == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
def test_the_classifier_reward_matches_the_pipeline():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reward = RewardFunction(Reward("classifier", args={"model": name, "label": "NEGATIVE"}))
    scores = reward({"prompts": ["The film is"] * 2, "completions": [" a dull mess", " fine"]})
    results = pipeline("text-classification", name, top_k=None)(["The film is a dull mess", "The film is fine"])
    expected = [r["score"] for result in results for r in result if r["label"] == "NEGATIVE"]
    assert scores == pytest.approx(expected, abs=1e-4)


def shown(tokenizer, row, said, config=None):
    """What a reward is given when the model answers `row` with `said`."""
    example = Example(np.array(loss_mask.encode_prompt(tokenizer, row["prompt"])), note={"row": row})
    ids = encode_inside(tokenizer, said) if isinstance(said, str) else said
    rollouts = Rollouts(config or Config(), Sampler(None, None, tokenizer, None), 1)
    return rollouts.completion(example, [*ids, tokenizer.eos])


def test_a_format_reward_sees_the_tag_that_the_template_opened():
    from trl.rewards import think_format_reward

    opened = shown(templated("deepseek_r1_distill"), {"prompt": [USER]}, "hm</think>A.")
    assert opened == [{"role": "assistant", "content": "<think>\nhm</think>A."}] and think_format_reward([opened]) == [
        1
    ]
    closed = templated("qwen3", enable_thinking=False)
    assert shown(closed, {"prompt": [USER]}, "A.")[0]["content"] == "A."
    stored = Config()
    stored.rollout.show_tags = False
    assert shown(templated("deepseek_r1_distill"), {"prompt": [USER]}, "hm", stored)[0]["content"] == "hm"


@pytest.mark.parametrize("prompt", ["Q", [USER]])
def test_added_tokens_reach_rewards_and_control_tokens_do_not(prompt):
    config = Config()
    config.data.new_tokens = ["<answer>", "</answer>"]
    tokenizer = templated(None).with_tokens(config.data.new_tokens)
    ids = [*map(tokenizer.backend.token_to_id, ["<answer>", "<|im_start|>", "4", "</answer>"])]
    found = shown(tokenizer, {"prompt": prompt}, ids, config)
    assert (found if prompt == "Q" else found[0]["content"]) == "<answer>4</answer>"


def test_a_reward_sees_the_calls_of_a_prompt_that_has_tools():
    said = '<tool_call>\n{"name": "look", "arguments": {"place": "here"}}\n</tool_call>'
    [message] = shown(templated(None), {"prompt": [USER], "tools": [{"name": "look"}]}, said)
    assert message["tool_calls"][0]["function"] == {"name": "look", "arguments": {"place": "here"}}


def test_a_plain_completion_goes_on_from_its_prompt_without_a_space_of_its_own():
    from test_encoding import sentencepiece

    assert [shown(sentencepiece(), {"prompt": "a"}, text) for text in ("t", " cat")] == ["t", " cat"]


def online(kind, source, *settings, steps=6):
    """The objective around a random model, and a loader of one prompt."""
    Path("mine.py").write_text(source)
    base = ["objective=online_grpo", "rollout.rewards=mine.py:score", "rollout.max_tokens=3", "train.batch_size=1"]
    config, model, tokenizer = small(*base, "loss.kl_weight=0", *settings), random_model(), byte_tokenizer()
    rollouts = Rollouts(config, Sampler(model, model.config, tokenizer, CPU), 8, steps)
    objective = kind(config, tokenizer, model, model, CPU, rollouts=rollouts, splitter=Splitter(4))
    prompt = Example(np.array([1, 2]), np.array([NEW_SEQUENCE, 0], np.uint8), {"row": {"prompt": "Q"}})
    return objective, iter(lambda: [pack([prompt])], None)


def returning(values):
    return f"def score(completions):\n    return {values}"


def test_an_unscored_completion_has_no_gradient_and_is_not_in_the_mean():
    objective, loader = online(OnlineGRPO, returning([-5, -5, -5, None]))
    [batch], metrics = objective.prepare(loader, 1)
    assert metrics["reward"] == (-15, 3) and objective.count(batch) == 9
    loss, metrics = objective.loss(batch)
    loss.backward()
    assert not any(p.grad.any() for p in objective.model.parameters())
    assert metrics["logp_gap"][0] < 1e-4 and Config().rollout.top_p == 1  # the policy is the one that sampled

    objective, loader = online(OnlineDPO, returning([-5, -5, -5, None]))
    assert objective.prepare(loader, 1)[0][0].examples == []
    objective, loader = online(OnlineGRPO, returning([-5, -5, -5, None]), "rollout.unscored=0")
    assert objective.prepare(loader, 1)[1]["reward"] == (-15, 4)


def test_a_reward_that_scores_nothing_ends_the_run_even_across_a_resume():
    objective, loader = online(OnlineGRPO, returning([None] * 4), steps=2)
    assert objective.count(objective.prepare(loader, 1)[0][0]) == 0
    resumed, _ = online(OnlineGRPO, returning([None] * 4), steps=2)
    resumed.load_state_dict(objective.state_dict())
    with pytest.raises(UserError, match="in 2 steps, score returned only None"):
        resumed.prepare(loader, 2)


def test_rollout_rows_hold_what_was_said_and_paid():
    source = "def score(completions, log_extra):\n    log_extra('copy', completions)\n    return [1, 3, None, 2]"
    objective, loader = online(OnlineGRPO, source, "loss.scale_advantages=false")
    objective.prepare(loader, 5)
    with Tracker(Path(), small(), 0, 6, True) as tracker:
        objective.open_records(tracker)(5)
    rows = [json.loads(line) for line in Path("rollouts.jsonl").read_bytes().splitlines()]
    assert [(row["reward"], row["reward/score"], row["advantage"]) for row in rows] == [
        (1, 1, -1),
        (3, 3, 1),
        (None, None, None),
        (2, 2, 0),
    ]
    assert all(row["extras"] == {"copy": row["completion"]} and row["cut_off"] for row in rows)
    assert {(row["step"], row["prompt"]) for row in rows} == {(5, "Q")}


def test_rollouts_keep_to_their_size_in_whole_groups_and_survive_a_kill(monkeypatch):
    def launch(first, last):
        with Tracker(Path(), small(), first - 1, 10, True) as tracker:
            truncate_rollouts(Path("rollouts.jsonl"), first - 1)
            for step in range(first, last + 1):
                write_rollouts(tracker, step, [[{"completion": f"é\n{n + i}"} for i in (0, 1)] for n in (0, 2, 4, 6)])
        return Path("rollouts.jsonl").read_bytes()

    monkeypatch.setattr("flatlm.posttrain.rl.online.MAX_ROLLOUT_BYTES", 2500)
    whole = launch(1, 10)
    rows = [json.loads(line) for line in whole.splitlines()]
    assert 2400 < len(whole) <= 2500 and {row["step"] for row in rows} == set(range(1, 11))
    assert [(row["step"], row["group"]) for row in rows[::2]] == [(row["step"], row["group"]) for row in rows[1::2]]
    Path("rollouts.jsonl").write_bytes(whole[:1777])
    assert launch(6, 10) == whole


def test_a_step_in_which_every_group_is_tied_gets_a_warning(capsys):
    objective, loader = online(OnlineGRPO, returning([2] * 4))
    objective.prepare(loader, 1)
    assert "rewards are tied" in capsys.readouterr().err
