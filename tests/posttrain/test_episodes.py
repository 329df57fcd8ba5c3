"""Episodes with tools and environments. A script stands in for the model, but for the last tests."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, SHORT, SMALL, assert_same_run, column, free_port, jsonl, python, small
from test_chat import REPLY, USER, encode_answer, templated

from config import ModelConfig
from experiments.tool_use.walk import demonstration, question
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Example
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat.messages import with_tools
from flatlm.posttrain.rl.rollouts import Rollouts
from flatlm.tokenizer import END
from train import train

WORLD = '''
import asyncio, contextlib, enum, glob, io, os, random, signal, sqlite3, subprocess, sys, tempfile, threading, time

variables = {}

def python(code: str) -> str:
    """Runs Python.

    Args:
        code: The program.
    """
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, globals(), variables)
    return printed.getvalue().strip()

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
    threading.Event().wait()

def meet(count):
    """Returns only if so many calls run at once."""
    open(f"here-{os.getpid()}", "w").close()
    while len(glob.glob("here-*")) < count:
        time.sleep(0.01)

def leave() -> str:
    """Exits."""
    raise SystemExit("bye")

async def leave_later() -> str:
    """Exits."""
    raise SystemExit("bye")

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

class Dice:
    def reset(self, **row):
        return f" Roll {os.getpid()}."

class Mood(enum.Enum):
    CALM = 1

class Shell:
    """Runs the code in its row's columns, and in the model's calls."""

    def __init__(self):
        self.folder, self.resets, self.mood = tempfile.TemporaryDirectory(prefix="shell", dir="."), 0, Mood.CALM

    def reset(self, on_reset="", on_reward="", **row):
        self.resets, self.on_reward = self.resets + 1, on_reward
        return python(on_reset)

    def run(self, code: str) -> str:
        """Runs Python.

        Args:
            code: The program.
        """
        return python(code)

    def get_reward(self):
        return float(python(self.on_reward) or self.resets)

    def _plus(self, number):
        return self.resets + number

def calm(environments, **columns):
    assert not hasattr(environments[0], "absent")
    return [environment._plus(number=environment.mood is Mood.CALM) for environment in environments]

def doubled(environments, **columns):
    return [2 * environment.value for environment in environments]
'''
SHELL = "rollout.environment=world.py:Shell"
ENDLESS = "sum(range(10**15))"  # in C, where no signal is heeded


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
    [(ids, trained)] = encode_answer(tokenizer, [USER], [turn], keep_empty=True)
    return ids[trained.index(True) :]


def rollouts(turns, *settings, tokenizer=None, tools=("add",)):
    Path("world.py").write_text(WORLD)
    tokenizer = tokenizer or templated("qwen2_5")
    names = json.dumps([f"world.py:{name}" for name in tools])
    base = ["objective=online_grpo", "data.seq_len=4000", "rollout.max_tokens=900", "rollout.rewards=length"]
    config = small(*base, f"rollout.tools={names}", *settings)
    script = Script(None, ModelConfig(), tokenizer, None, turns=[spoken(tokenizer, turn) for turn in turns])
    return Rollouts(config, script, 8)


def example(**row):
    return Example(np.zeros(1), note={"row": {"prompt": [USER]} | row})


def play(*arguments, size=1, row=None, **options):
    return rollouts(*arguments, **options)([example(**row or {})], [(0,)], size)[0]


def results(group, index=0):
    return [message["content"] for message in group.records[index]["completion"] if message["role"] == "tool"]


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


@pytest.mark.parametrize("name", [None, "qwen2_5", "qwen3_instruct_2507", "qwen3_coder", "llama3_1"])
def test_an_episode_has_the_ids_of_the_whole_chat_and_trains_only_what_was_sampled(name):
    tokenizer = templated(name)
    turns = [call("add", a=3, b="4"), call("add", a=7, b="1"), REPLY]
    group = play(turns, tokenizer=tokenizer)
    assert results(group) == ["7", "8"] and group.cut_off == [False]
    [(ids, trained)] = group.answer(0)
    assert [i for i, on in zip(ids, trained, strict=True) if on] == [i for t in turns for i in spoken(tokenizer, t)]
    schemas = rollouts([], tokenizer=tokenizer).agent.schemas
    *_, whole = encode_answer(tokenizer, with_tools([USER], schemas), group.records[0]["completion"], True)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "turn, told",
    [
        ('<tool_call>\n{"name": "add", "arguments": {"a": }\n</tool_call><|im_end|>', "could not be parsed"),
        (call("subtract"), "Tool subtract not found"),
        (call("add", a="three"), "Argument a must be of type integer"),
        (call("add", c=1), "unexpected keyword argument"),
        (call("add", a=1, b="x"), "invalid literal"),
        (call("leave"), "bye"),
        (call("leave_later"), "bye"),
        (call("hang"), "Timed out after 1 seconds"),
        (call("python", code="9**9**9"), "Timed out"),
        (call("python", code=ENDLESS), "Timed out"),
        (call("python", code="os._exit(0)"), "ended with status 0"),
        (call("python", code="input()"), "EOF"),
    ],
)
def test_a_failure_goes_back_to_the_model_and_is_counted(turn, told):
    tools = ["add", "hang", "leave", "leave_later", "python"]
    group = play([turn, call("add", a=1), REPLY], "rollout.tool_timeout=1", tools=tools)
    assert told in results(group)[0] and results(group)[1] == "1"
    assert [group.records[0][name] for name in ("turns", "tool_calls", "tool_failures")] == [3, 2, 1]


def test_a_call_that_is_only_thought_about_is_not_run():
    thought = '<think>\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>\n</think>\n\nA.<|im_end|>'
    assert play([thought], tokenizer=templated("qwen3")).records[0]["tool_calls"] == 0


def test_episodes_run_side_by_side_and_each_gets_its_own_output():
    code = "print(os.getpid()); meet(3); print(os.getpid())"
    group = play([call("python", code=code), REPLY], tools=["python"], size=3)
    printed = [results(group, index)[0].split() for index in range(3)]
    assert all(first == second for first, second in printed) and len({first for first, _ in printed}) == 3


def test_without_a_timeout_tools_and_environments_run_in_the_trainer():
    code = "print(os.getpid(), threading.current_thread().name)"
    turns = [call("python", code=code), call("run", code=code), REPLY]
    group = play(turns, SHELL, "rollout.tool_timeout=null", "rollout.rewards=world.py:calm", tools=["python"], size=2)
    assert results(group) == [f"{os.getpid()} MainThread"] * 2 and group.scores == {"Shell": [1, 1], "calm": [2, 2]}


@pytest.mark.parametrize("tool", ["python", "run"])
def test_what_a_tool_does_to_its_process_lasts_for_its_episode_alone(tool):
    look, here = call(tool, code="print(os.getcwd(), os.getenv('LEFT'))"), os.getcwd()
    sample = rollouts(
        [look, call(tool, code="os.chdir('..'); os.environ['LEFT'] = '1'"), look], SHELL, tools=["python"]
    )
    for _ in range(2):
        [group] = sample([example()], [(0,)], 1)
        assert results(group) == [f"{here} None", "", f"{Path(here).parent} 1"]
    assert os.getcwd() == here and "LEFT" not in os.environ


def test_an_episode_depends_on_its_seed_and_not_on_the_episodes_before_it():
    code = "import numpy; n = variables.get('n', 0) + 1; print(n, random.random(), numpy.random.rand(), hash('a'))"
    turns = [call("python", code=code)] * 2
    straight = rollouts(turns, tools=["python"])
    [first], [second] = (straight([example()], [(step,)], 2) for step in (1, 2))
    assert rollouts(turns, tools=["python"])([example()], [(2,)], 2) == [second]
    printed = [line.split() for group in (first, second) for index in (0, 1) for line in results(group, index)]
    counts, pythons, numpys, _ = zip(*printed, strict=True)
    assert counts == ("1", "2") * 4 and len({*pythons, *numpys}) == 16


@pytest.mark.slow
def test_torchs_generator_differs_between_episodes_and_repeats():
    Path("dice.py").write_text('import torch\ndef roll() -> float:\n    """Rolls."""\n    return torch.rand(()).item()')
    sample = rollouts([call("roll")], "rollout.tools=[dice.py:roll]")
    [group] = sample([example()], [(0,)], 2)
    assert results(group, 0) != results(group, 1) and sample([example()], [(0,)], 2) == [group]


def test_a_tool_may_start_processes_and_none_outlives_its_episode():
    code = "import multiprocessing as m; p = m.get_context('fork').Process(target=hang); p.start(); time.sleep(0.1)"
    turns = [call("python", code=f"{code}; p.terminate(); p.join(); print(p.exitcode)")]
    turns += [call("python", code="print(os.getpid(), subprocess.Popen(['sleep', '600']).pid)"), REPLY]
    sample = rollouts(turns, tools=["python"])
    status, pids = results(sample([example()], [(0,)], 1)[0])
    assert status == "-15"
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids.split()))


def test_a_tool_may_be_defined_in_a_notebook(monkeypatch):
    cell = {"__name__": "__main__"}
    exec('def answer() -> int:\n    """Answers."""\n    return 42', cell)
    monkeypatch.setattr(sys.modules["__main__"], "answer", cell["answer"], raising=False)
    assert results(play([call("answer"), REPLY], "rollout.tools=[__main__:answer]")) == ["42"]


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


def test_an_environment_is_built_once_and_read_by_rewards_and_released_at_the_end():
    sample = rollouts([REPLY], SHELL, "rollout.rewards=world.py:calm")
    for resets in (1, 2):
        assert sample([example()], [(0,)], 2)[0].scores == {"Shell": [resets] * 2, "calm": [resets + 1] * 2}
    server = sample.agent.server.process
    assert len(list(Path().glob("shell*"))) == 2
    del sample
    assert server.returncode == 0 and not list(Path().glob("shell*"))


@pytest.mark.slow
def test_an_environment_whose_call_was_interrupted_still_scores_and_is_then_built_anew():
    sample = rollouts([call("run", code="hang()"), REPLY], SHELL, "rollout.tool_timeout=1")
    for _ in range(2):
        [group] = sample([example()], [(0,)], 1)
        assert "Timed out" in results(group)[0] and group.scores["Shell"] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("code", ["os._exit(0)", "hang()", ENDLESS])
def test_an_environment_that_hangs_or_exits_in_get_reward_loses_that_episode_alone(code, capsys):
    sample = rollouts([REPLY], SHELL, "rollout.tool_timeout=1", "rollout.rewards=world.py:calm")
    lost, other = sample([example(on_reward=code), example()], [(0,), (1,)], 1)
    assert lost.rewards == [None] and other.scores == {"Shell": [1], "calm": [2]}
    assert "1 of 2 episodes have no reward" in capsys.readouterr().err
    assert sample([example()], [(0,)], 1)[0].rewards == [3]


def test_an_environment_that_exits_in_a_call_leaves_its_episode_unscored():
    turns = [call("run", code="os._exit(3)"), call("run", code="print(1)"), REPLY]
    group = play(turns, SHELL, "rollout.unscored=-1")
    assert "status 3" in results(group)[0] and "earlier call" in results(group)[1] and group.rewards == [-1]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"on_reset": "hang()"}, "reset .Timed out after 1 seconds.*raise rollout.tool_timeout"),
        ({"on_reset": "os._exit(0)"}, "reset .The process ended with status 0"),
        ({"on_reset": "1 / 0"}, "reset .ZeroDivisionError"),
        ({"on_reward": "1 / 0"}, "get_reward .ZeroDivisionError"),
        ({"on_reward": "print('inf')"}, "get_reward .it returned infinity"),
    ],
)
def test_an_environments_own_failure_is_named(row, message):
    with pytest.raises(UserError, match=message):
        play([REPLY], SHELL, "rollout.tool_timeout=1", row=row)


def test_nan_from_an_environment_means_no_score():
    assert play([REPLY], SHELL, row={"on_reward": "print('nan')"}).scores["Shell"] == [None]


def test_an_environment_may_supply_the_whole_prompt_with_no_data():
    Path("quiz.py").write_text(
        "import random\n"
        "class Quiz:\n"
        "    def reset(self, **row): return f'Say {random.randrange(100)}.'\n"
        "    def get_reward(self): return random.random()\n"
    )
    settings = ["objective=online_grpo", "rollout.environment=quiz.py:Quiz", "data.seq_len=64", "rollout.max_tokens=4"]
    train(small(*settings, "train.max_steps=2", "data.tokenizer=byte"), "quiz")
    rows = map(json.loads, Path("runs/quiz/rollouts.jsonl").read_text(encoding="utf-8").splitlines())
    prompts = {message["content"] for row in rows for message in row["prompt"]}
    assert len(prompts) > 1 and all(prompt.startswith("Say ") for prompt in prompts)


def test_episodes_of_a_group_may_have_different_prompts():
    group = play([REPLY], "rollout.environment=world.py:Dice", size=2, tools=[])
    tokenizer = templated("qwen2_5")
    for index, record in enumerate(group.records):
        assert group.answer(index) == encode_answer(tokenizer, record["prompt"], [REPLY], False)
    assert group.records[0]["prompt"] != group.records[1]["prompt"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tools": ["undocumented"]}, "needs type hints.*undocumented"),
        ({"tools": ["add", "add"]}, "the same name"),
        ({"tokenizer": "smollm2"}, "tool calls.*JSON.*data.chat_template"),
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
def test_a_signal_to_every_process_spoils_no_episode_and_a_kill_leaves_no_process():
    Path("slow.py").write_text(
        "import os, random, time\n"
        "class Slow:\n"
        "    def reset(self, **row): os.chdir('/')\n"
        "    def get_reward(self):\n"
        f"        while os.path.exists({os.path.abspath('hold')!r}):\n"
        f"            open({os.path.abspath('waiting')!r}, 'w').close(); time.sleep(0.05)\n"
        "        return random.random()\n"
    )
    rows = jsonl("a.jsonl", [{"question": f"{i}?"} for i in range(40)])
    settings = ["objective=online_grpo", f"data.path={rows}", "rollout.environment=slow.py:Slow"]
    settings += ["rollout.max_tokens=4", "train.max_steps=3", "train.batch_size=2", "rollout.group_size=2"]

    def launch(name):
        Path("hold").touch()
        Path("waiting").unlink(missing_ok=True)
        command = [sys.executable, ROOT / "train.py", "--run-name", name, "--set", *SMALL, *SHORT, *settings]
        trainer = subprocess.Popen(command)
        wait_until(Path("waiting").exists)
        return trainer, psutil.Process(trainer.pid).children(recursive=True)

    trainer, children = launch("killed")
    trainer.kill()
    trainer.wait()
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    trainer, children = launch("broken")
    for process in (trainer, *children):
        process.send_signal(signal.SIGTERM)
    Path("hold").unlink()
    trainer.wait(120)
    assert len(children) > 4 and len(column("runs/broken", "reward")) < 3
    train(small(*settings), "broken", resume=True)
    train(small(*settings), "straight")
    assert_same_run("runs/straight", "runs/broken")


@pytest.mark.in_ci("online_grpo")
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
