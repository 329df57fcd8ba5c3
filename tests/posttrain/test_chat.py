import json
import re
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
from helpers import jsonl, open_data, sentences, shared, small
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

from config import DataConfig
from flatlm.common.errors import UserError
from flatlm.dataset.corpora import load_corpus
from flatlm.dataset.examples import lay_out
from flatlm.lab.data_report import marked
from flatlm.posttrain.chat import encoder, loss_mask
from flatlm.posttrain.chat.loss_mask import Parts
from flatlm.setup.data_stats import notes, statistics
from flatlm.sources.sources import training_sources
from flatlm.tokenizer import END, Tokenizer, bpe_tokenizer, byte_tokenizer

USER, REPLY, WORSE = ({"role": r, "content": c} for r, c in [("user", "Q?"), ("assistant", "A."), ("assistant", "B.")])
HUMAN, GPT = {"from": "human", "value": "Q?"}, {"from": "gpt", "value": "A."}
ASKED = "User:\nQ?\nAssistant:\n"
ANSWERED, PAIR = f"{ASKED}«A.{END}»", f"{ASKED}«A.{END}»{ASKED}«B.{END}»"
SAID = "\n\nHuman: Q?\n\nAssistant:"
CALL = '{"name": "f", "arguments": {"x": 1}}'
CALLED = f"{ASKED}«<tool_call>\n{CALL}\n</tool_call>{END}»"


def shown(objective, rows, *overrides, **options):
    rows, tokenizer = loaded(objective, rows, *overrides, **options)
    return marked(rows[0], tokenizer), rows.corpus.metadata["counts"]


def loaded(objective, rows, *overrides, changes=None):
    path = jsonl("a.jsonl", rows)
    settings = [f"objective={objective}", f"data.path={path}", "data.seq_len=99", "data.too_long=refuse", *overrides]
    config, tokenizer = small(*settings, changes=changes), byte_tokenizer()
    loss_mask.set_template(tokenizer, config.data)
    corpus = load_corpus(training_sources(config.data)[0], config, tokenizer, shuffle=False)
    return lay_out(corpus, config, training=True), tokenizer


@pytest.mark.parametrize(
    "objective, row, expected",
    [
        ("sft", {"messages": [USER, REPLY, USER, REPLY]}, f"{ANSWERED}\n{ANSWERED}"),
        ("sft", {"Conversations": [HUMAN, GPT, HUMAN]}, ANSWERED),
        ("sft", {"messages": json.dumps([USER, REPLY])}, ANSWERED),
        ("sft", {"instruction": "Q?", "input": "", "output": "A."}, ANSWERED),
        ("sft", {"instruction": "Q?", "input": "x", "output": 7}, f"User:\nQ?\n\nx\nAssistant:\n«7{END}»"),
        ("sft", {"prompt": "Q?", "completion": " A."}, f"Q?« A.{END}»"),
        ("sft", {"prompt": [USER, WORSE, USER], "completion": [REPLY]}, f"{ASKED}B.{END}\n{ANSWERED}"),
        ("dpo", {"prompt": "Q?", "chosen": "A.", "rejected": "B."}, f"Q?«A.{END}»Q?«B.{END}»"),
        ("dpo", {"chosen": "Q? An A.", "rejected": "Q? A B."}, f"Q?« An A.{END}»Q?« A B.{END}»"),
        ("dpo", {"prompt": "Q?", "chosen": [USER, REPLY], "rejected": [USER, WORSE], "messages": []}, PAIR),
        ("sft", {"prompt": "Q?", "input": "x", "output": "[1]"}, f"Q?\n\nx«[1]{END}»"),
        ("sft", {"system": "S", "prompt": "Q?", "output": "A."}, f"System:\nS\n{ANSWERED}"),
        ("dpo", {"chosen": json.dumps([USER, REPLY]), "rejected": json.dumps([USER, WORSE])}, PAIR),
        ("dpo", {"prompt": [USER], "chosen": [REPLY], "rejected": [WORSE]}, PAIR),
        ("dpo", {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "B."}}, PAIR),
        ("dpo", {"instruction": "Q?", "output": "C.", "chosen": "A.", "rejected": "B."}, PAIR),
        ("grpo", {"prompt": [USER], "responses": ["A.", "B."], "rewards": [1, 1]}, PAIR),
        ("grpo", {"chosen": [USER, REPLY], "rejected": [USER, WORSE], "score_chosen": 2, "score_rejected": 1}, PAIR),
        ("sft", {"messages": [USER, WORSE | {"weight": 0}, USER, REPLY]}, f"{ASKED}B.{END}\n{ANSWERED}"),
        ("sft", {"messages": [USER, WORSE | {"train": False}, USER, REPLY]}, f"{ASKED}B.{END}\n{ANSWERED}"),
        ("sft", {"instruction": "Q?", "output": "A.", "history": '[["Q?", "A."]]'}, f"{ANSWERED}\n{ANSWERED}"),
        ("sft", {"instruction": "Q?", "context": "x", "response": "A."}, f"User:\nQ?\n\nx\nAssistant:\n«A.{END}»"),
        ("sft", {"system_prompt": "S", "question": "Q?", "response": "A."}, f"System:\nS\n{ANSWERED}"),
        ("sft", {"instruction": "Q?", "instances": [{"input": "", "output": "A."}]}, ANSWERED),
        ("sft", {"instruction": "Q?", "output": json.dumps(REPLY)}, f"{ASKED}«{json.dumps(REPLY)}{END}»"),
        ("sft", {"messages": [USER, REPLY | {"content": [{"type": "text", "value": "A."}]}]}, ANSWERED),
        ("sft", {"messages": f"[{USER}\n {REPLY}]"}, ANSWERED),
        ("sft", {"messages": [USER, REPLY | {"thinking": "hm"}]}, f"{ASKED}«<think>\nhm\n</think>\n\nA.{END}»"),
        ("sft", {"chosen": f"{SAID} It is A.", "rejected": f"{SAID} It is B."}, f"{SAID}« It is A.{END}»"),
        ("sft", {"conversations": [HUMAN, {"from": "function_call", "value": CALL}]}, CALLED),
        ("sft", {"messages": [USER, {"role": "assistant", "function_call": json.loads(CALL)}]}, CALLED),
        ("dpo", {"prompt": str([USER]), "chosen": str([REPLY]), "rejected": str([WORSE])}, PAIR),
        ("dpo", {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [WORSE]}, PAIR),
        ("sft", {"messages": [USER, REPLY], "tools": '[{"name": "f"}]'}, f'Tools:\n{{"name": "f"}}\n{ANSWERED}'),
        ("sft", {"messages": [USER, WORSE | {"loss_weight": 0.0}, USER, REPLY]}, f"{ASKED}B.{END}\n{ANSWERED}"),
        ("sft", {"messages": [USER, REPLY | {"content": [{"type": "tool_call", "value": CALL}]}]}, CALLED),
        ("sft", {"messages": [USER, REPLY | {"content": [{"type": "tool_call", **json.loads(CALL)}]}]}, CALLED),
        ("dpo", {"chosen_messages": [USER, REPLY], "rejected_messages": [USER, WORSE]}, PAIR),
        (
            "grpo",
            {"question": "Q?", "chosen": "A.", "rejected": "B.", "score_chosen": "8,5", "score_rejected": "2"},
            PAIR,
        ),
        ("kto", {"messages": [USER, WORSE, USER, REPLY], "label": 0}, f"{ASKED}B.{END}\n{ANSWERED}"),
        (
            "reward",
            {"question": "Q?", "chosen": "A.", "rejected": "B."},
            f"{ASKED}A.{END}\n«{END}»{ASKED}B.{END}\n«{END}»",
        ),
        ("reward", {"prompt": "Q?", "chosen": "A.", "rejected": "B."}, f"Q?A.{END}«{END}»Q?B.{END}«{END}»"),
        ("online_grpo", {"question": "Q?", "answer": "#### 4"}, ASKED),
        ("online_dpo", {"messages": [USER, REPLY]}, ASKED),
    ],
)
def test_each_form_is_recognised_and_only_answers_are_trained(objective, row, expected):
    assert shown(objective, [row])[0] == expected


def test_other_names_are_mapped_and_mistakes_name_their_line():
    row = {"q": "Q?", "a": "A."}
    assert shown("sft", [row], "data.columns={question: q, answer: a}")[0] == ANSWERED
    for objective, bad, message in [
        ("sft", row, "line 1: this objective needs.*only: q, a"),
        ("sft", {"messages": [{"role": "narrator", "content": "x"}]}, "line 1.*not a message"),
        ("grpo", {"prompt": "a", "responses": ["b"], "rewards": [1, 2]}, "line 1.*same length"),
    ]:
        with pytest.raises(UserError, match=message):
            shown(objective, [bad])


def test_long_rows_keep_their_answer_and_useless_rows_are_counted():
    rows = [{"prompt": "p" * 50 + "?", "completion": "A."}, {"messages": [USER]}, {"prompt": "a", "completion": None}]
    text, counts = shown("sft", rows, "data.seq_len=9", "data.too_long=cut")
    assert text == f"pppppp?«A.{END}»" and counts == {"long rows cut": 1, "rows with nothing to learn skipped": 2}
    assert (
        shown(
            "dpo", [{"prompt": "p" * 50, "chosen": "c" * 50, "rejected": "r"}], "data.seq_len=9", "data.too_long=cut"
        )[0]
        == f"ppppp«ccccc»ppppp«r{END}»"
    )


def test_a_pair_keeps_one_prompt_when_only_one_answer_is_too_long():
    row = {"prompt": "1234567", "chosen": "c" * 50, "rejected": "r"}
    assert shown("dpo", [row], "data.seq_len=9", "data.too_long=cut")[0] == f"34567«ccccc»34567«r{END}»"


def encode_answer(tokenizer, prompt, answer, keep_empty):
    return list(loss_mask.join_turns(Parts(tokenizer), loss_mask.write_turns(tokenizer, prompt, answer, keep_empty)))


def templated(name, **arguments):
    """Our tokenizer under a real model's template, as TRL ships it."""
    backend = bpe_tokenizer(["Hello there user assistant system\n\n the cat"] * 9, 300).backend
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    tokenizer = Tokenizer(backend, "pretrained", {"eos_token": END, "bos_token": "<s>"})
    path = name and str(Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja")
    loss_mask.set_template(tokenizer, DataConfig(chat_template=path, template_args=arguments))
    return tokenizer


@pytest.mark.parametrize(
    "name, stop",
    [
        (None, END),
        ("smollm2", "<|im_end|>"),
        ("llama3", "<|eot_id|>"),
        ("gemma", "<end_of_turn>"),
        ("qwen3", "<|im_end|>"),
    ],
)
@given(st.lists(st.text("the ca\n.é", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3))
def test_every_turn_is_trained_after_the_very_prompt_that_generation_uses(name, stop, answers):
    tokenizer = templated(name, enable_thinking=False)
    messages = [m for answer in answers for m in (USER, REPLY | {"content": answer})]
    turns = []
    for ids, trained in encode_answer(tokenizer, [], messages, keep_empty=False):
        assert ids.count(tokenizer.bos[0]) <= 1
        for start in (i for i in range(1, len(ids)) if trained[i] and not trained[i - 1]):
            turns.append(
                (ids[:start], tokenizer.decode(ids[start : [*trained, False].index(False, start)], special=True))
            )
    assert turns == [
        (loss_mask.encode_prompt(tokenizer, messages[: 2 * i + 1]), a + stop) for i, a in enumerate(answers)
    ]
    assert tokenizer.backend.token_to_id(stop) in tokenizer.stop_ids


def turn_by_turn(tokenizer, messages):
    """The plain twin of encode_answer: every turn's whole prompt is rendered."""
    with mock.patch.object(loss_mask, "FEW_TURNS", len(messages)):
        return encode_answer(tokenizer, [], messages, False)


@pytest.mark.parametrize(
    "turn",
    [
        "{{ loop.index }}. {{ m.content }}",
        "{{ m.content if loop.revindex < 6 else '...' }}",
        "{{ raise_exception('a gap') if m.content | int != loop.index0 }}{{ m.content }}",
    ],
)
def test_a_template_that_needs_the_middle_of_a_long_chat_is_given_it(turn):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{{ eos_token }}{% endfor %}"
    messages = [(USER, REPLY)[number % 2] | {"content": str(number)} for number in range(30)]
    assert encode_answer(tokenizer, [], messages, False) == turn_by_turn(tokenizer, messages)


@pytest.mark.parametrize("name", [None, "smollm2", "llama3", "gemma"])
def test_the_text_rendered_and_encoded_is_linear_in_the_turns(name, monkeypatch):
    def counted(function):
        def wrapper(*arguments, **options):
            result = function(*arguments, **options)
            sizes.append(len(result))
            return result

        return wrapper

    def work(turns):
        sizes.clear()
        encode_answer(tokenizer, [], [USER, REPLY] * turns, False)
        return sum(sizes)

    tokenizer = templated(name)
    sizes = []
    monkeypatch.setattr(loss_mask, "render", counted(loss_mask.render))
    monkeypatch.setattr(Parts, "encode", counted(Parts.encode))
    assert work(200) < 4.2 * work(50)


@pytest.mark.parametrize("option", [None, "lstrip", "rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("other", ["<s>", "a</"])
@given(st.lists(st.sampled_from(["a", " ", "b ", "</s>", "<s>"])).map("".join))
def test_a_text_in_parts_gives_the_ids_of_the_whole(option, other, text):
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate("ab▁</s>")}, []))
    backend.normalizer = normalizers.Prepend("b")
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    options = {"normalized": False} | ({option: True} if option else {})
    backend.add_tokens([AddedToken("</s>", **options), AddedToken(other, normalized=False)])
    tokenizer = Tokenizer(backend, "pretrained", {"eos_token": "</s>"})
    assert Parts(tokenizer).encode(text) == tokenizer.encode(text)


@pytest.mark.slow
def test_worker_processes_change_neither_rows_nor_counts_nor_errors(monkeypatch):
    def cached(folder):
        path = jsonl("a.jsonl", rows)
        data, _ = open_data(
            "objective=sft",
            f"data.path={path}",
            "data.val_fraction=0",
            f"data.cache_dir={folder}",
        )
        corpus = data.feeds["a"].rows.corpus
        return corpus.tokens.tolist(), corpus.flags.tolist(), corpus.metadata["counts"]

    rows = [{"messages": [USER, REPLY | {"content": text}]} for text in sentences(400)]
    rows[300] = {"messages": [USER]}
    random_state = torch.get_rng_state()
    in_workers = cached("a")
    assert torch.equal(random_state, torch.get_rng_state())
    assert in_workers[2]["rows with nothing to learn skipped"] == 1
    with pytest.raises(UserError, match=r"^a.jsonl, line 401: .*not a message"):
        shown("sft", [*rows, *[{"messages": [{"role": "narrator"}]}] * 50], "data.too_long=cut")
    monkeypatch.setattr(encoder, "CHUNK_RECORDS", len(rows))
    assert in_workers == cached("b")


def test_template_arguments_travel_with_the_template_and_can_be_set_again():
    tokenizer = templated("qwen3", enable_thinking=False)
    assert loss_mask.render(tokenizer, [USER], prompt=True).endswith("</think>\n\n")
    loss_mask.set_template(tokenizer, DataConfig(template_args={"enable_thinking": True}))
    assert loss_mask.render(tokenizer, [USER], prompt=True).endswith("assistant\n")


def test_the_default_template_adds_no_ids():
    tokenizer = byte_tokenizer()
    loss_mask.set_template(tokenizer, DataConfig())
    assert tokenizer.identity == byte_tokenizer().identity and tokenizer.stop_ids == {256}


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective, name, rows",
    [
        ("sft", "instructions_alpaca.json", 1100),
        ("sft", "chats_sharegpt.json", 500),
        ("sft", "chats_messages.jsonl", 10),
        ("dpo", "preferences_alpaca.json", 1100),
        ("dpo", "preferences_sharegpt.json", 300),
        ("online_grpo", "gsm8k_test.jsonl", 1319),
    ],
)
def test_real_files_are_all_accounted_for(objective, name, rows):
    settings = ["data.seq_len=256", "data.val_fraction=0", "data.too_long=cut"]
    data, _ = open_data(f"objective={objective}", f"data.path={shared(name)}", *settings)
    [part] = statistics(data)
    assert (
        part["rows"] + sum(n for what, n in part["counts"].items() if what.endswith(("dropped", "skipped")))
        == rows
        < 1.25 * part["rows"]
    )


@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward", "online_grpo"])
def test_long_rows_are_refused_with_the_least_length_that_fits(objective):
    rows = [{"question": "Q" * length, "chosen": "A.", "rejected": "B."} for length in (1, 150, 120)]
    with pytest.raises(UserError, match=r"a.jsonl, line 2: .*data.seq_len \(99\)") as refusal:
        loaded(objective, rows)
    fitting = int(re.search(r"data.seq_len=(\d+)", str(refusal.value))[1])
    whole = len(loaded(objective, rows, f"data.seq_len={fitting}")[0])
    assert len(loaded(objective, rows, "data.too_long=cut")[0]) == whole
    assert len(loaded(objective, rows, f"data.seq_len={fitting - 1}", "data.too_long=drop")[0]) == whole * 2 / 3


def test_one_setting_is_enough_for_rows_that_are_long_and_rows_that_are_bad():
    rows = [{"question": "Q?", "answer": answer} for answer in ["A."] * 8 + [[7], "A" * 200]]
    with pytest.raises(UserError, match=r"(?s)line 10: 1 of 10 .*data.seq_len.*line 9: .*data.max_dropped=0.2$"):
        loaded("sft", rows)
    assert len(loaded("sft", rows, "data.max_dropped=0.2")[0]) == 8


@pytest.mark.parametrize("good, bad", [(True, False), (1, 0), ("1", "0"), (1.0, 0.0)])
def test_sft_skips_a_row_with_a_bad_label_and_kto_keeps_it(good, bad):
    rows = [{"question": "Q?", "answer": f"{i}", "label": (good, bad)[i % 2]} for i in range(12)]
    kept, tokenizer = loaded("sft", rows)
    assert [marked(kept[i], tokenizer) for i in range(len(kept))] == [f"{ASKED}«{i}{END}»" for i in range(0, 12, 2)]
    assert [loaded("kto", rows)[0][i].note for i in (0, 1)] == [{"label": True}, {"label": False}]


def test_kto_takes_a_pair_apart():
    rows, tokenizer = loaded("kto", [{"question": "Q?", "chosen": "A.", "rejected": "B."}])
    assert marked(rows[0], tokenizer) + marked(rows[1], tokenizer) == PAIR
    assert [rows[0].note, rows[1].note] == [{"label": True}, {"label": False}]


@pytest.mark.parametrize("classes", [2, 3])
def test_class_zero_is_not_taken_for_a_bad_label(classes):
    rows = [{"question": f"{i}?", "answer": "abc"[i % classes], "label": i % classes} for i in range(12)]
    with pytest.raises(UserError, match="look like classes"):
        loaded("sft", rows)
    for columns in ("{label: null}", "{answer: label}"):
        assert len(loaded("sft", rows, f"data.columns={columns}")[0]) == 12


def test_true_and_false_can_be_classes_too():
    rows = [{"question": f"{i}?", "answer": ("no", "yes")[i % 2], "label": bool(i % 2)} for i in range(12)]
    with pytest.raises(UserError, match="look like classes"):
        loaded("sft", rows)
    assert len(loaded("sft", rows, "data.columns={label: null}")[0]) == 12
    assert len(loaded("sft", rows, "data.row_rules=1")[0]) == 6


def test_a_format_string_gives_a_table_its_instruction_and_system_prompt():
    row = {"Ticket": "a {b}", "input": 7, "queue": "A."}
    columns = {"system": "You sort tickets.", "question": 'As {"q": 1} {{x}}: {ticket} {input}', "answer": "queue"}
    expected = f'System:\nYou sort tickets.\nUser:\nAs {{"q": 1}} {{x}}: a {{b}} 7\nAssistant:\n«A.{END}»'
    assert shown("sft", [row], changes={"data.columns": columns})[0] == expected


@pytest.mark.parametrize(
    "objective, columns, message",
    [
        ("sft", {"sytem": "s"}, "the key sytem.*Did you mean system"),
        ("online_grpo", {"sytem": "s"}, "the key sytem"),
        ("sft", {"system": "systme"}, "no field systme"),
        ("sft", {"prompt": "Sort: {tiket}"}, "no field tiket"),
        ("sft", {"question": "s"}, "data.columns maps question.*other columns"),
    ],
)
def test_a_column_that_is_mapped_is_used_or_refused(objective, columns, message):
    with pytest.raises(UserError, match=message):
        loaded(objective, [{"prompt": "Q?", "completion": "A.", "s": "S"}], changes={"data.columns": columns})


def test_the_plan_says_when_a_chat_model_is_given_plain_text():
    path = jsonl("a.jsonl", [{"prompt": "Q?", "completion": "A."}])
    data, tokenizer = open_data("objective=sft", f"data.path={path}", "data.val_fraction=0")
    assert not notes(data)
    tokenizer.chats = True
    [warning] = notes(data)
    assert "plain text" in warning and "data.columns={question: prompt}" in warning


def test_a_row_needs_no_prompt_where_an_environment_supplies_it():
    rows, _ = loaded("online_grpo", [{"target": 1}, {"target": 2}], "rollout.environment=world.py:World")
    assert rows[1].note == {"row": {"target": 2, "prompt": [USER | {"content": ""}]}}
    assert len({*rows.corpus.fingerprints}) == len({*rows.corpus.keys}) == 2


def test_the_older_rules_give_the_rows_that_stored_runs_had():
    rows = [
        {"messages": [USER, REPLY | {"loss_weight": 0}], "label": 0},
        {"messages": [USER, REPLY | {"content": [{"type": "tool_call", "value": CALL}]}]},
    ]
    text, counts = shown("sft", rows, "data.row_rules=1", "data.max_dropped=1")
    assert text == ANSWERED and counts["unusable rows dropped"] == 1
    twice = shown("sft", [{"input": "Q?", "output": "A."}], "data.row_rules=1", "data.columns={question: input}")[0]
    assert twice.count("Q?") == 2


def test_scores_in_a_table_are_numbers_and_its_totals_are_no_group():
    row = {"question": "Q?", "chosen": "A.", "rejected": "B.", "score_chosen": "8,5", "score_rejected": "\u22122"}
    rows, _ = loaded("grpo", [row, row | {"chosen": "", "rejected": ""}])
    assert len(rows) == 1 and rows[0].note == {"rewards": [8.5, -2]}
    with pytest.raises(UserError, match="line 2: .*finite numbers"):
        loaded("grpo", [row, row | {"score_chosen": "1,000"}])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q?", "choices": ["x", "y"], "answer": "B"},
        {"question": "Q?", "options": '["x", "y"]', "answer": "B"},
        {"question": "Q?", "A": "x", "B": "y", "answer": "B"},
        {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answer": "B"},
        {"question": "Q?", "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}], "answer": "B"},
        {"question": "Q?", "options": {"A": "x", "B": "y", "C": None}, "answer": "B"},
        {"question": "Q?", "choices": ["A. x", "B. y"], "answer": "B"},
        {"question": "Q?", "choices": "A. x\nB. y", "answer": "B"},
        {"question": "Q?\nA. x\nB. y", "choices": ["x", "y"], "answer": "B"},
        {"messages": [USER, REPLY | {"content": "B"}], "choices": ["x", "y"]},
    ],
)
def test_a_question_is_shown_with_its_options(row):
    asked = "User:\nQ?\nA. x\nB. y\nAssistant:\n"
    assert shown("sft", [row])[0] == f"{asked}«B{END}»"
    assert shown("online_grpo", [row], "data.seq_len=120")[0] == asked


def test_options_are_numbered_if_the_answer_is_an_index():
    row = {"question": "Q?", "choices": ["x", "y"], "answer": 1}
    assert shown("sft", [row])[0] == f"User:\nQ?\n0. x\n1. y\nAssistant:\n«1{END}»"
    assert "A. 1\nB. 2" in shown("sft", [row | {"choices": [1, 2]}])[0]
    with pytest.raises(UserError, match="line 1: the answer 2 .* 2 options"):
        shown("sft", [row | {"answer": 2}])


def test_options_stay_out_on_request_and_in_a_stored_run():
    row = {"question": "Q?", "choices": ["x", "y"], "answer": "A.", "options": {"temperature": 1, "top_p": 1}}
    assert (
        shown("sft", [row], "data.columns={choices: null}")[0] == shown("sft", [row], "data.row_rules=2")[0] == ANSWERED
    )


def test_a_margin_goes_with_a_reward_models_pair():
    rows = [{"question": "Q?", "chosen": "A.", "rejected": "B.", "margin": margin} for margin in (2, "0,5", None)]
    assert [loaded("reward", rows)[0][i].note for i in range(3)] == [{"margin": 2}, {"margin": 0.5}, {}]
    assert loaded("reward", rows, "data.row_rules=2")[0][0].note == {}
    with pytest.raises(UserError, match="line 1: margin must hold finite numbers"):
        loaded("reward", [rows[0] | {"margin": "wide"}])
