"""Chats as people store them, in templates that drop, move and rewrite their parts."""

import json
from datetime import datetime

import pytest

from gaudi_core import UserError
from gaudi_llm.data.templates import Template
from tests.llamas import make_tokenizer
from tests.texts import shown, write

pytestmark = pytest.mark.model

CALLS = "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
TOOL = {"type": "function", "function": {"name": "feed"}}


def template(body="{{ m.content }}", start="", end="</s>", only="true", prompt="<assistant>"):
    turns = "{% for m in messages if " + only + " %}<{{ m.role }}>" + body + end + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "feed", "arguments": arguments}}


TWO_TURNS = [user("red"), answer("cat"), user("blue"), answer("dog")]


@pytest.fixture
def show(tmp_path):
    def run(*rows, source=None, kind="jsonl", **flags):
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        tokenizer = make_tokenizer(chat_template=source or template())
        return "\n".join(shown(tokenizer=tokenizer, train_file=write(tmp_path / f"rows.{kind}", rows), **flags))

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "human", "content": "red"}, {"role": "GPT", "content": "cat"}]},
        {"conversations": [{"from": "human", "value": "red"}, {"from": "gpt", "value": "cat"}]},
        {"messages": [user("red"), {"role": "model", "content": "cat"}]},
        {"prompt": json.dumps([user("red")]), "completion": json.dumps([answer("cat")])},
        {"prompt": [user("red")], "completion": [answer("cat")]},
        {"messages": [user([{"type": "text", "text": "r"}, {"type": "text", "text": "ed"}]), answer(["cat"])]},
    ],
)
def test_other_ways_to_write_a_chat(show, row):
    assert show(row) == "<user>red</s><assistant>«cat</s>»"


@pytest.mark.parametrize("history", [[["red", "cat"]], TWO_TURNS[:2]])
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_the_system_and_history_columns_come_first_or_are_named(show, history, kind, capsys):
    around, alpaca = {"system": "sing", "history": history}, {"instruction": "blue", "output": "dog"}
    expected = "<system>sing</s><user>red</s><assistant>«cat</s>»<user>blue</s><assistant>«dog</s>»"
    assert show(around | alpaca, kind=kind, chat_prompt=True) == expected
    assert show(around | {"messages": TWO_TURNS[2:]}, kind=kind) == expected
    assert "note:" not in capsys.readouterr().err
    show(around | alpaca, kind=kind)
    assert "'system', 'history'. --chat_prompt reads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            template("{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"),
            "<user>red</s><assistant>«cat</s>»<user>blue</s><assistant>«<think></think>dog</s>»",
        ),
        (
            template(prompt="<assistant><think>"),
            "<user>red</s><assistant>«cat</s>»<user>blue</s><assistant>«dog</s>»",
        ),
        (
            template(end="{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}"),
            "<user>red<end><assistant>«cat<end>»<user>blue<end><assistant>«dog</s>»",
        ),
        (
            template(start="{{ messages | length }}"),
            "4<user>red</s><assistant>«cat</s>»<user>blue</s><assistant>«dog</s>»",
        ),
    ],
)
def test_answers_are_found_though_a_turn_is_rewritten_once_another_follows(show, source, expected):
    assert show(TWO_TURNS, source=source) == expected


def test_an_answer_of_weight_0_is_not_scored(show):
    chat = [user("red"), answer("cat", weight=0), user("blue"), answer("dog", weight=1)]
    assert show(chat) == "<user>red</s><assistant>cat</s><user>blue</s><assistant>«dog</s>»"
    assert show(chat, train_on_inputs=True) == "<«user>red</s><assistant>»cat</s>«<user>blue</s><assistant>dog</s>»"
    assert show({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}) == show(chat)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("as_text", [False, True])
def test_each_tool_call_keeps_its_own_arguments(show, kind, as_text):
    calls = [call(pet="cat"), call(hour=7)]
    for each in calls if as_text else ():
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    rows = [{"messages": [user("red"), answer(None, tool_calls=[each])], "tools": [TOOL]} for each in calls]
    assert show(*rows, source=template("{{ m.content }}" + CALLS, TOOLS), kind=kind).splitlines() == [
        '(feed)<user>red</s><assistant>«feed{"pet": "cat"}</s>»',
        '(feed)<user>red</s><assistant>«feed{"hour": 7}</s>»',
    ]


def test_a_tools_result_inside_the_answers_turn_is_not_scored(show):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}</s><assistant>"
        "{% elif m.role == 'tool' %}<result>{{ m.content }}</result>"
        "{% elif m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<think>{% endif %}"
    )
    chat = [user("red"), answer(None, tool_calls=[call(pet="cat")]), {"role": "tool", "content": "7"}, answer("dog")]
    assert show(chat, source=source) == '<user>red</s><assistant>«feed{"pet": "cat"}»<result>7</result>«dog</s>»'
    chat.insert(2, {"role": "tool", "content": "8"})
    assert '"cat"}»<result>8</result><result>7</result>«dog' in show(chat, source=source)


def test_a_call_is_scored_with_its_tags_where_turns_have_no_frame(show):
    tagged = "{% if m.tool_calls %}<call>" + CALLS + "</call>{% endif %}{{ m.content }}"
    source = template(tagged, end="", prompt="?")
    chat = [user("red"), answer(None, tool_calls=[call(pet="cat")]), {"role": "tool", "content": "7"}, *TWO_TURNS[1:]]
    assert '<assistant>«<call>feed{"pet": "cat"}</call>»<tool>7' in show(chat, source=source)
    assert "<user>red<assistant>" in show(chat, source="{{ messages | length }}" + source).partition("«")[0]


@pytest.mark.parametrize(
    "given",
    [
        {"function_call": {"name": "feed", "arguments": '{"hour": 7}'}},
        {"tool_calls": [{"name": "feed", "parameters": {"hour": 7}}]},
        {"tool_calls": [{"name": "feed", "args": {"hour": 7}}]},
    ],
)
def test_other_ways_to_write_a_call(show, given):
    source = template("{{ m.content }}" + CALLS)
    assert '«feed{"hour": 7}</s>»' in show([user("red"), answer("", **given)], source=source)


def test_what_precedes_the_first_turn_stays_first_and_unscored(show):
    assert show([answer("cat")], source=template(start="sing")) == "sing<assistant>«cat</s>»"
    row = {"history": TWO_TURNS[:2], "messages": [{"role": "system", "content": "sing"}, *TWO_TURNS[2:]]}
    assert show(row).startswith("<system>sing</s><user>red")


def test_a_text_wins_over_the_conversation_beside_it(show):
    assert show({"text": "a cat", "conversations": TWO_TURNS}) == "a« cat</s>»"


def test_reasoning_that_the_template_writes_is_scored(show, capsys):
    source = template("{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}")
    chat = [user("red"), answer("cat", reasoning_content="bird")]
    assert show(chat, source=source) == "<user>red</s><assistant>«<think>bird</think>cat</s>»"
    assert "note:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "source", "lost"),
    [
        ([user("a"), answer("<think>bird</think>cat")], template("{{ m.content.split('</think>')[-1] }}"), "reasoning"),
        ([user("a"), answer("cat", reasoning_content="bird")], None, "reasoning"),
        ([user("a"), answer("[SAFE]", reasoning_content="bird")], None, "reasoning"),
        ([user("a"), answer("<think>bird</think>+")], template("{{ m.content.split('</think>')[-1] }}"), "reasoning"),
        # The same words elsewhere in the chat are not the lost ones.
        ([user("bird"), answer("cat", reasoning_content="bird")], None, "reasoning"),
        ([user("cat"), answer("cat")], template(only="m.role != 'user'"), "text of a message with the role 'user'"),
        ([user("a"), answer("cat", tool_calls=[call()])], None, "tool calls"),
        ({"messages": TWO_TURNS, "tools": [TOOL]}, None, "list of tools"),
    ],
)
@pytest.mark.parametrize("train_on_inputs", [False, True])
def test_what_a_template_leaves_out_is_named(show, row, source, lost, train_on_inputs, capsys):
    show(row, source=source, train_on_inputs=train_on_inputs)
    (note,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note:")]
    assert f"leaves out the {lost}" in note
    assert note.endswith("rows.jsonl, line 1.")


@pytest.mark.parametrize(
    ("row", "source", "cause"),
    [
        ({"messages": [user("a"), answer("", tool_calls=[call()])], "tools": [TOOL]}, template(start=TOOLS), "calls"),
        (TWO_TURNS, template(only="m.role == 'user'"), "leaves out the text of its message 2"),
        ([user([{"type": "image"}]), answer("cat")], None, "part of type 'image'"),
        ([user("red"), answer("cat", weight=0.5)], None, "weight 0.5"),
        ([user("red", weight=1), answer("cat")], None, "message 1 is no answer"),
        ([user("red"), answer(None, tool_calls=[{"function": {}}])], None, "has no name"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}, *TWO_TURNS]}, None, "two system messages"),
        ([user("a"), answer("", tool_calls=[{"name": "f", "arguments": '"\\ud83d"'}])], None, "surrogate"),
        (TWO_TURNS, {"one": template(), "other": template()}, "is its default"),
        (TWO_TURNS, "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "refuses it .*recursion"),
        (TWO_TURNS, "{{ 1 // 0 }}", "refuses it .*by zero"),
        (TWO_TURNS, "{{ strftime_now('%Y') }}\n{% for %}", "faulty in line 2"),
    ],
)
def test_what_cannot_be_trained_as_it_was_meant_is_refused(show, row, source, cause):
    with pytest.raises(UserError, match=cause):
        show(row, source=source)


@pytest.mark.parametrize("form", ["%d %b %Y", "%B %-d, %Y at %H:%M", "%Y-%m-%d"])
def test_a_template_reads_the_runs_time(form):
    now, source = datetime(2001, 2, 3, 4, 5), "\n{{ strftime_now('" + form + "') if strftime_now is defined }}"
    assert Template(make_tokenizer(chat_template=source), set(), now).apply(TWO_TURNS) == "\n" + now.strftime(form)
