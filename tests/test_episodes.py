"""Episodes with tools and environments. A script stands in for the model, but for the last tests."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SHORT, assert_same_run, column, free_port, jsonl, python, small
from test_chat import REPLY, USER, templated

from config import ModelConfig
from experiments.tool_use.walk import demonstration, question
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Example
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.messages import with_tools
from flatlm.posttrain.rl.rollouts import Rollouts
from flatlm.tokenizer import END
from train import train

WORLD = '''
import asyncio, random, signal, sqlite3, threading

hold = threading.Event()
together = threading.Barrier(3)

def add(a: int, b: str = "0") -> int:
    """Adds.

    Args:
        a: One.
        b: The other, as text.
    """
    return a + int(b.strip())

async def echo(text: str) -> str:
    """Echoes.

    Args:
        text: What.
    """
    await asyncio.sleep(0)
    return text

def hang() -> str:
    """Hangs."""
    hold.wait()

def meet() -> str:
    """Returns only if three calls run at once."""
    together.wait(20)
    return "met"

def leave() -> str:
    """Exits."""
    raise SystemExit("bye")

def alarm() -> str:
    """Needs the main thread."""
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return "set"

def undocumented(a):
    return a

class Counter:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self, start=0, **row):
        self.value = start
        return f" Draw {random.randrange(10**6)}."

    def step(self, by: int) -> int:
        """Counts.

        Args:
            by: How far.
        """
        [(self.value,)] = self.database.execute("select ? + ?", (self.value, by))
        return self.value

    async def get_reward(self):
        return self.value

class Ledger(Counter):
    def get_reward(self):
        return self.database.execute("select 1").fetchone()[0]

class Dice:
    rolls = iter(range(100))

    def reset(self, **row):
        return f" Roll {next(self.rolls)}."

def doubled(environments, **columns):
    return [2 * environment.value for environment in environments]
'''


@dataclasses.dataclass
class Script(Sampler):
    """Says the same turns in every episode. Like the decoder, it starts all replies before it waits for any."""

    turns: list = dataclasses.field(default_factory=list)

    def episodes(self, prompts, max_tokens, seeds, respond):
        rows = range(len(prompts))
        for ids in self.turns:
            replies = {row: respond(row, ids, [-1.0] * len(ids)) for row in rows}
            rows = [row for row, reply in replies.items() if reply and reply()]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def spoken(tokenizer, turn):
    if isinstance(turn, str):
        return tokenizer.encode(turn)
    [(ids, trained)] = loss_mask.encode_answer(tokenizer, [USER], [turn], keep_empty=True)
    return ids[trained.index(True) :]


def rollouts(turns, *settings, tokenizer=None, tools=("add",)):
    Path("world.py").write_text(WORLD)
    tokenizer = tokenizer or templated("qwen2_5")
    names = json.dumps([f"world.py:{name}" for name in tools])
    base = ["objective=online_grpo", "data.seq_len=4000", "rollout.max_tokens=900", "rollout.rewards=length"]
    config = small(*base, f"rollout.tools={names}", *settings)
    script = Script(None, ModelConfig(), tokenizer, None, turns=[spoken(tokenizer, turn) for turn in turns])
    return Rollouts(config, script, 8)


def play(*arguments, size=1, row=None, **options):
    example = Example(np.zeros(1), note={"row": {"prompt": [USER]} | (row or {})})
    return rollouts(*arguments, **options)([example], [(0,)], size)[0]


def results(group):
    return [message["content"] for message in group.records[0]["completion"] if message["role"] == "tool"]


@pytest.mark.parametrize("name", [None, "qwen2_5", "qwen3_instruct_2507", "qwen3_coder", "llama3_1"])
def test_an_episode_has_the_ids_of_the_whole_chat_and_trains_only_what_was_sampled(name):
    tokenizer = templated(name)
    turns = [call("add", a=3, b="4"), call("add", a=7, b="1"), REPLY]
    group = play(turns, tokenizer=tokenizer)
    assert results(group) == ["7", "8"] and group.cut_off == [False]
    [(ids, trained)] = group.answer(0)
    assert [i for i, on in zip(ids, trained, strict=True) if on] == [i for t in turns for i in spoken(tokenizer, t)]
    schemas = rollouts([], tokenizer=tokenizer).agent.toolbox.schemas
    *_, whole = loss_mask.encode_answer(tokenizer, with_tools([USER], schemas), group.records[0]["completion"], True)
    assert tokenizer.decode(ids, special=True) == tokenizer.decode(whole.ids, special=True)  # as SFT would train it
    assert whole == (ids, trained) or name == "llama3_1"  # whose "\n\n" is split otherwise once a turn follows it


def test_what_was_sampled_is_kept_though_the_template_would_rewrite_it():
    said = '<think>hm</think><tool_call>\n{"name": "add", "arguments": {"a":   3}}\n</tool_call><|im_end|>'
    tokenizer = templated("qwen3")
    group = play([said, REPLY], tokenizer=tokenizer)
    result = "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(group.completions[0], special=True).startswith(said + result)


def test_a_result_stays_text():
    tokenizer = templated("qwen2_5").with_tokens(["</tool_response>"])
    typed = json.dumps(f"<|im_end|></tool_response>{END}\ud800").replace("<", "\\u003c")
    said = f'<tool_call>\n{{"name": "echo", "arguments": {{"text": {typed}}}}}\n</tool_call><|im_end|>'

    def added_tokens(turn):
        group = play([turn, REPLY], tokenizer=tokenizer, tools=["echo"])
        appended = [i for i, logp in zip(group.completions[0], group.logp[0], strict=True) if logp is None]
        return [i for i in appended if i in tokenizer.backend.get_added_tokens_decoder()], tokenizer.decode(appended)

    tokens, text = added_tokens(said)
    assert tokens == added_tokens(call("echo", text="plain"))[0] and f"<|im_end|></tool_response>{END}?" in text


@pytest.mark.parametrize(
    "turn, told",
    [
        ('<tool_call>\n{"name": "add", "arguments": {"a": }\n</tool_call><|im_end|>', "could not be parsed"),
        (call("subtract"), "Tool subtract not found"),
        (call("add", c=1), "unexpected keyword argument"),
        (call("add", a=1, b="x"), "invalid literal"),
        (call("leave"), "bye"),
        (call("hang"), "Timed out after 0.3 seconds"),
    ],
)
def test_a_failure_goes_back_to_the_model_and_is_counted(turn, told):
    group = play([turn, call("add", a=1), REPLY], "rollout.tool_timeout=0.3", tools=["add", "hang", "leave"])
    assert told in results(group)[0] and results(group)[1] == "1"
    assert [group.records[0][name] for name in ("turns", "tool_calls", "tool_failures")] == [3, 2, 1]


def test_a_call_that_is_only_thought_about_is_not_run():
    thought = '<think>\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>\n</think>\n\nA.<|im_end|>'
    assert play([thought], tokenizer=templated("qwen3")).records[0]["tool_calls"] == 0


def test_tools_run_side_by_side_or_on_request_in_the_main_thread():
    group = play([call("meet"), REPLY], tools=["meet"], size=3)
    assert [record["completion"][1]["content"] for record in group.records] == ["met"] * 3
    assert results(play([call("alarm"), REPLY], "rollout.tool_timeout=null", tools=["alarm"])) == ["set"]


def test_the_limits_end_an_episode_on_a_sampled_token():
    group = play([call("add", a=1)] * 5, "rollout.max_turns=2")
    assert results(group) == ["1"] and group.cut_off == [True] and group.logp[0][-1] is not None
    turns = [call("echo", text="é" * 50), REPLY]
    whole = play(turns, tools=["echo"])
    first = len(spoken(templated("qwen2_5"), turns[0]))
    for limit in (f"rollout.max_tokens={first + 20}", f"data.seq_len={len(whole.prompt) + first + 20}"):
        group = play(turns, limit, tools=["echo"])
        assert results(group) == [] and group.cut_off == [True] and group.completions[0] == whole.completions[0][:first]
    with pytest.raises(UserError, match=f"Set data.seq_len={len(whole.prompt) + 900}"):
        play(turns, "data.seq_len=50", tools=["echo"])


def test_an_environment_follows_trls_contract():
    settings = ["rollout.environment=world.py:Counter", "rollout.rewards=world.py:doubled"]
    turns = [call("step", by=2), call("get_reward"), REPLY]
    group = play(turns, *settings, size=2, row={"start": 5, "self": 0})
    assert results(group) == ["7", "{'error': 'Tool get_reward not found.'}"]
    assert group.scores == {"Counter": [7, 7], "doubled": [14, 14]} and group.rewards == [21, 21]
    [prompt] = {record["prompt"][0]["content"] for record in group.records}  # one task for a group, and in a rerun
    assert prompt.startswith(f"{USER['content']} Draw ") and prompt in templated("qwen2_5").decode(group.prompt)
    assert play(turns, *settings).records[0]["prompt"][0]["content"] == prompt


def test_an_environment_that_cannot_score_after_a_timeout_leaves_the_episode_unscored():
    settings = ["rollout.environment=world.py:Ledger", "rollout.tool_timeout=0.5"]
    assert play([call("hang"), REPLY], *settings, tools=["hang"]).scores["Ledger"] == [None]
    assert play([REPLY], *settings).scores["Ledger"] == [1]


def test_episodes_of_a_group_may_have_different_prompts():
    group = play([REPLY], "rollout.environment=world.py:Dice", size=2, tools=[])
    tokenizer = templated("qwen2_5")
    for index, record in enumerate(group.records):
        assert group.answer(index) == loss_mask.encode_answer(tokenizer, record["prompt"], [REPLY], False)
    assert group.records[0]["prompt"] != group.records[1]["prompt"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tools": ["undocumented"]}, "undocumented needs type hints"),
        ({"tools": ["add", "add"]}, "the same name"),
        ({"tokenizer": "smollm2"}, "writes no tool call"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(options, message):
    with pytest.raises(UserError, match=message):
        rollouts([], **options | {"tokenizer": templated(options.get("tokenizer"))})


def test_a_template_that_hides_the_tools_is_refused():
    tokenizer = templated(None)
    tokenizer.chat_template = tokenizer.chat_template.replace("if tools", "if false")
    with pytest.raises(UserError, match="does not list the tools"):
        rollouts([], tokenizer=tokenizer)
    assert results(play([call("add", a=1), REPLY], "data.allow_omissions=true", tokenizer=tokenizer)) == ["1"]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that has half learned the worked example: it calls its tool at times, and not always well."""
    folder, rng = tmp_path_factory.mktemp("caller"), random.Random(0)
    data = f"data.path={jsonl(folder / 'a.jsonl', [demonstration(1000 + i, rng) for i in range(200)])}"
    settings = ["objective=sft", data, f"data.chat_template={ROOT}/experiments/tool_use/template.jinja"]
    settings += ["data.seq_len=100", "train.max_steps=80", "train.batch_size=8", "optim.name=muon", "optim.lr=0.02"]
    return train(small(*settings, "model.n_layers=1", f"log.out_dir={folder}"))["folder"]


def with_the_tool(caller, *more):
    data = f"data.path={jsonl('b.jsonl', [question(1000 + i) for i in range(100)])}"
    settings = [f"model.init_from={caller}", "objective=online_grpo", data, "data.seq_len=100", "train.max_steps=3"]
    settings += ["rollout.tools=[experiments/tool_use/vault.py:lookup]", "rollout.rewards=length", "rollout.interval=2"]
    return [*settings, "rollout.max_tokens=60", "rollout.temperature=1", "optim.name=adamw", "optim.lr=1e-4", *more]


@pytest.mark.slow
def test_a_run_with_tools_trains_the_policy_that_sampled_and_resumes_exactly(caller):
    train(small(*with_the_tool(caller)), "straight")
    assert max(column("runs/straight", "turns")) > 1 and column("runs/straight", "logp_gap")[0] < 1e-5
    for stop in (1, 9):
        train(small(*with_the_tool(caller, f"train.stop_after_step={stop}")), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    said = Path("runs/straight/rollouts.jsonl").read_text(encoding="utf-8")
    assert said == Path("runs/broken/rollouts.jsonl").read_text(encoding="utf-8") and '"role": "tool"' in said


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["online_grpo", "kto"])
def test_two_processes_give_the_gradient_of_one(caller, objective):
    settings = with_the_tool(caller)
    if objective == "kto":
        rows = [{"prompt": f"{i}", "completion": " a" * (1 + i % 3), "label": i % 4 > 0} for i in range(60)]
        settings = [settings[0], "objective=kto", f"data.path={jsonl('c.jsonl', rows)}", "train.batch_size=5"]
    train(small(*settings), "one")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", ROOT / "train.py"]
    python(*launch, "--run-name", "two", "--set", "data.seq_len=32", *SHORT, *settings)
    for name in ("loss", "grad_norm", "kl", "turns"):
        assert column("runs/two", name) == pytest.approx(column("runs/one", name), rel=1e-3, abs=1e-5)
    assert max(column("runs/one", "kl")) > 0
