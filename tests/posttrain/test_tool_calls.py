"""Under the real chat templates: every valid spelling of a call is that call, and no other text is one."""

import functools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_chat import REPLY, USER, templated
from test_templates import TEMPLATES
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import get_json_schema

from config import DataConfig
from flatlm.common.errors import UserError
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.parse_reply import can_parse_calls, parse_reply, typed_arguments

IN_JSON = [None, "qwen2_5", "qwen3", "llama3_1", "gptoss", "deepseekv3", "deepseekv3_v5", "mistral_medium_3_5"]
IN_TAGS = ["qwen3_coder_v2", "qwen3_5_think", "glm4moe", "glm5", "deepseekv4_1_flash", "muse_glimmer"]
STOP = re.compile(r"(<\|(im_end|eot_id|call|return|eot|endoftext|user|observation)\|>|<｜end▁of▁sentence｜>)\s*$")


def look(text: str, count: int, ratio: float, exact: bool, sizes: list[int], names: dict[str, str], limit: int | None):
    """Looks.

    Args:
        text: Any text.
        count: An integer.
        ratio: A number.
        exact: A flag.
        sizes: A list.
        names: An object.
        limit: An integer or nothing.
    """


TOOLS = [get_json_schema(look)]
QUOTED = '{"name": "look", "arguments": {"count": 3}}'
MARKERS = ["<tool_call>", "</tool_call>", "</parameter>", "</arg_value>", "[TOOL_CALLS]", "<｜tool▁call▁end｜>", QUOTED]
FRAGMENTS = [*MARKERS, "<think>", "7", "true", "null", "[1]", " ", "\n", '"', "'", "\\", "}", "é", "a"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
VALUES = {
    "text": TEXTS,
    "count": st.integers(-(10**20), 10**20),
    "ratio": st.floats(allow_nan=False, allow_infinity=False),
    "exact": st.booleans(),
    "sizes": st.lists(st.integers(0, 9), max_size=2),
    "names": st.dictionaries(st.sampled_from(["name", "arguments"]), TEXTS),
    "limit": st.none() | st.integers(0, 9),
}
ARGUMENTS = st.fixed_dictionaries({}, optional=VALUES)
SPACES = st.sampled_from(["", " ", "\n", "\n\t "])
PROSE = st.lists(st.sampled_from(["I would send ", QUOTED, "look", '{"count": 3}', ", but no.", "\n"]), max_size=4)

tokenizer_of = functools.cache(templated)


def turn(tokenizer, *calls, **fields):
    """What the template writes for a turn with these calls of `look`, without its stop token."""
    functions = [{"name": "look", "arguments": arguments} for arguments in calls]
    listed = [{"type": "function", "id": f"call0000{i}", "function": f} for i, f in enumerate(functions)]
    message = {"role": "assistant", "content": "", "tool_calls": listed} | fields
    return STOP.sub("", loss_mask.write_turns(tokenizer, [USER], [message], keep_empty=True)[0].answer)


def parsed(tokenizer, text):
    """The arguments of each call, as JSON so that 1, 1.0 and true differ, and the number of malformed calls."""
    message, malformed = parse_reply(tokenizer, text, TOOLS)
    assert all(call["function"]["name"] == "look" for call in message.get("tool_calls", []))
    return spelled(*(call["function"]["arguments"] for call in message.get("tool_calls", []))), malformed


def spelled(*calls):
    return [json.dumps(arguments, sort_keys=True) for arguments in calls]


def any_json(draw, value):
    """One of the spellings that JSON allows: any white space, any order of keys, with or without escapes."""
    if isinstance(value, dict):
        items = draw(st.permutations(list(value.items())))
        text = "{" + ",".join(f"{any_json(draw, key)}:{any_json(draw, item)}" for key, item in items) + "}"
    elif isinstance(value, list):
        text = "[" + ",".join(any_json(draw, item) for item in value) + "]"
    else:
        text = json.dumps(value, ensure_ascii=draw(st.booleans()))
    return draw(SPACES) + text + draw(SPACES)


def check_written_calls(tokenizer, examples):
    @settings(max_examples=examples)
    @given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.sampled_from(["", "Let me see."]), st.booleans())
    def check(calls, content, thinks):
        thought = {"reasoning_content": f"Or {QUOTED}?"} if thinks else {}
        try:
            text = turn(tokenizer, *calls, content=content, **thought)
        except UserError:  # the template writes one call a turn, or none beside content
            calls = calls[:1]
            text = turn(tokenizer, *calls, **thought)
        assert parsed(tokenizer, text) == (spelled(*calls), 0)

    check()


@pytest.mark.parametrize("name", IN_JSON + IN_TAGS)
def test_calls_are_parsed_as_the_template_wrote_them(name):
    check_written_calls(tokenizer_of(name), 30)


@pytest.mark.full
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_parsed_under_every_template_that_writes_json_or_tags(name):
    try:
        tokenizer = templated(name)
        text = turn(tokenizer, {"count": 3})
    except UserError:
        pytest.skip("this template writes no call")
    is_other_format = "look(count=3)" in text or "look{count:3}" in text
    assert can_parse_calls(tokenizer) != is_other_format
    if not is_other_format:
        check_written_calls(tokenizer, 20)


@pytest.mark.parametrize("name", IN_JSON)
@given(ARGUMENTS, st.data())
def test_every_spelling_of_the_json_is_the_same_call(name, arguments, data):
    tokenizer = tokenizer_of(name)
    text = turn(tokenizer, {"count": 3})
    [written] = re.findall(r'\{.*"count": 3\}+', text)
    value = json.loads(written)
    value = arguments if "count" in value else {k: v if k == "name" else arguments for k, v in value.items()}
    assert parsed(tokenizer, text.replace(written, any_json(data.draw, value))) == (spelled(arguments), 0)


@pytest.mark.parametrize("name", IN_TAGS)
@given(st.permutations([("text", "7"), ("count", 7), ("sizes", [7])]), st.data())
def test_tags_may_come_in_any_order_with_any_space_between_them(name, items, data):
    tokenizer = tokenizer_of(name)
    text = re.sub(r">\s*<(?!\|)", lambda _: f">{data.draw(SPACES)}<", turn(tokenizer, dict(items)))
    if data.draw(st.booleans()):
        text = re.sub(r"\n(7|\[7\])\n", r"\1", text)
    assert parsed(tokenizer, text) == (spelled(dict(items)), 0)


@pytest.mark.parametrize("name", IN_JSON + IN_TAGS)
@given(PROSE.map("".join), st.booleans())
def test_text_outside_a_call_is_never_one(name, prose, opens_with_json):
    tokenizer = tokenizer_of(name)
    unmarked = QUOTED.replace("arguments", "parameters") if name == "llama3_1" else QUOTED
    said = f"{unmarked} is an example. {prose}" if opens_with_json else f"Say {unmarked}{prose}"
    message, _ = parse_reply(tokenizer, turn(tokenizer, content=said), TOOLS)
    assert message == {"role": "assistant", "content": said.strip()}
    if name != "llama3_1":  # under which a call is the whole reply
        assert parsed(tokenizer, turn(tokenizer, {"count": 1}) + said) == (spelled({"count": 1}), 0)


@pytest.mark.parametrize("name", [None, "qwen2_5", "qwen3", "deepseekv3", "qwen3_5_think", "glm4moe", "glm5"])
def test_a_call_in_the_reasoning_is_not_made_whether_or_not_that_is_closed(name):
    tokenizer = tokenizer_of(name)
    call = turn(tokenizer, {"count": 3}).rpartition("</think>")[2]
    opening = "" if loss_mask.write_prompt(tokenizer, [USER]).prompt.rstrip().endswith("<think>") else "<think>"
    assert parsed(tokenizer, f"{opening}Perhaps {call}") == ([], 0)
    assert parsed(tokenizer, f"{opening}Perhaps {call}</think>No.") == ([], 0)
    assert parsed(tokenizer, f"{opening}Perhaps {call}</think>{call}") == (spelled({"count": 3}), 0)


@pytest.mark.parametrize("name", IN_JSON + IN_TAGS)
def test_a_call_that_breaks_off_is_malformed(name):
    tokenizer = tokenizer_of(name)
    text = turn(tokenizer, {"count": 31415})
    for end in range(text.index("count"), text.index("31415") + 6):
        assert parsed(tokenizer, text[:end]) == ([], 1)


@pytest.mark.parametrize("bad", ["{", "[]", '{"name": "look"}', QUOTED.replace("3", "NaN"), f"{QUOTED} {QUOTED}"])
def test_a_malformed_call_is_counted_once_and_leaves_the_next_one(bad):
    text = f"<tool_call>{bad}</tool_call><tool_call>{QUOTED}</tool_call>"
    assert parsed(tokenizer_of("qwen2_5"), text) == (spelled({"count": 3}), 1)


@pytest.mark.parametrize(
    "name, text, calls",
    [
        ("llama3_1", '<|python_tag|>{"name": "look", "parameters": {"count": 3}}', 1),
        ("llama3_1", '{"name": "Ada", "age": 36}', 0),
        ("gptoss", '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"count":3}', 1),
        ("gptoss", '<|channel|>final<|message|>Write to=functions.look {"count":3}', 0),
    ],
)
def test_what_models_write_beyond_their_templates(name, text, calls):
    assert parsed(tokenizer_of(name), text) == (spelled({"count": 3}) * calls, 0)


@pytest.mark.parametrize(
    "calls",
    [
        "[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
        "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ '\nUse: ' + c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}<f={{ c.function.name }}>{{ c.function.arguments | tojson }}</f>{% endfor %}",
    ],
)
def test_a_template_of_ones_own(calls):
    Path("own.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = templated(None)
    loss_mask.set_template(tokenizer, DataConfig(chat_template="own.jinja"))
    check_written_calls(tokenizer, 20)
    assert parsed(tokenizer, f'Use look {{"count": 3}}, or {QUOTED}') == ([], 0)


@pytest.mark.parametrize(
    "name, theirs", [("qwen3", "qwen3"), ("qwen3_5_think", "qwen3_5"), ("glm4moe", "glm4moe"), ("lfm2_v2", "lfm2_2_5")]
)
def test_calls_are_those_that_transformers_parses(name, theirs):
    from trl import chat_template_utils

    tokenizer = templated(name)
    tokenizer.settings["response_template"] = response_template = getattr(chat_template_utils, f"{theirs}_template")
    calls = [{"text": "4", "count": 4}, {"text": "x y", "sizes": [1]}]
    text, prefix = turn(tokenizer, *calls, content=REPLY["content"]), loss_mask.write_prompt(tokenizer, [USER]).prompt
    message, _ = parse_reply(tokenizer, text, TOOLS)
    assert message["tool_calls"] == parse_response(text, response_template, prefix=prefix, tools=TOOLS)["tool_calls"]
    assert parsed(tokenizer, text) == (spelled(*calls), 0) and message["content"] == REPLY["content"]


@pytest.mark.parametrize("name", IN_JSON + IN_TAGS)
def test_arguments_arrive_with_their_schemas_types(name):
    tokenizer = tokenizer_of(name)
    said = {"text": 7, "count": "7", "ratio": 10**20, "exact": "true", "sizes": ["7", 7.0], "names": {"a": 7}}
    meant = {"text": "7", "count": 7, "ratio": 1e20, "exact": True, "sizes": [7, 7], "names": {"a": "7"}}
    assert parsed(tokenizer, turn(tokenizer, said)) == (spelled(meant), 0)


@pytest.mark.parametrize("arguments", [{"count": 1.5}, {"count": True}, {"sizes": ["a"]}, {"text": None}, {"exact": 2}])
def test_an_argument_that_cannot_have_its_type_is_named(arguments):
    kept, [problem] = typed_arguments({"name": "look", "arguments": arguments}, TOOLS)
    assert kept == arguments and f"Argument {next(iter(arguments))} must be" in problem
