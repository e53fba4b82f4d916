"""Every recognised shape of row gives the examples of the same chat written as plain messages."""

import json
import re
import shlex

import pytest
from data_kit import END, chat, load, make_model, pair_example, shown_rows, write_rows

from finetune.errors import UserError
from finetune.recipe.reading import read_recipe

PARTS = [{"type": "text", "text": "Add"}, {"type": "text", "text": " up"}]
SHAREGPT = [{"from": "human", "value": "Add up"}, {"From": "GPT", "Value": "3"}]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"question": "Add up", "answer": 3}, chat("Add up", "3")),
        ({"input": "Odd?", "output": True}, chat("Odd?", "true")),
        ({"prompt": "Who?", "completion": {"role": "chef", "age": 7}}, chat("Who?", '{"role": "chef", "age": 7}')),
        ({"instruction": "Add up", "input": "", "output": "3"}, chat("Add up", "3")),
        ({"instruction": "Add up", "input": "1 2", "output": "3", "text": "x"}, chat("Add up\n\n1 2", "3")),
        (
            {"instruction": "And 4?", "output": "7", "system": "Count", "history": [["Add up", "3"]]},
            chat("Add up", "3", "And 4?", "7", system="Count"),
        ),
        ({"conversations": SHAREGPT, "system": "Count"}, chat("Add up", "3", system="Count")),
        ({"messages": [{"role": "User", "content": PARTS}, SHAREGPT[1]]}, chat("Add up", "3")),
        ({"prompt": chat("Add up"), "completion": chat("", "3")[1:]}, chat("Add up", "3")),
        ({"messages": [{"role": "developer", "content": "Count"}, *SHAREGPT]}, chat("Add up", "3", system="Count")),
    ],
)
def test_shapes_are_recognised(model, row, messages):
    found, expected = shown_rows(model, [row, {"messages": messages}])
    assert found == expected


def test_every_spelling_of_a_tool_call_gives_the_same_example(tmp_path):
    model = make_model(tmp_path / "model", None)
    tool, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": 1.5}}
    as_text = {"name": "add", "arguments": '{"a":1.5}'}
    twice = {"name": "add", "arguments": json.dumps(as_text["arguments"])}

    def row(asked, result):
        return [*chat("Add up"), asked, result, SHAREGPT[1]]

    result = {"role": "tool", "content": "3"}
    rows = [
        {
            "messages": row({"role": "assistant", "content": None, "tool_calls": [{"function": made}]}, result),
            "tools": [{"type": "function", "function": tool}],
        }
        for made in (call, as_text, twice)
    ]
    older = row({"role": "assistant", "function_call": as_text}, {"role": "function", "content": "3"})
    sharegpt = row({"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "3"})
    rows += [{"messages": older, "functions": [tool]}, {"conversations": sharegpt, "tools": json.dumps([tool])}]
    first, *others = shown_rows(model, rows)
    assert first["targets"] == [json.dumps(call) + END, "3" + END]
    assert others == [first] * 4


def test_the_default_system_prompt_is_for_rows_without_one(model):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("a", "b", system="Own")}]
    given, own = (example["text"] for example in shown_rows(model, rows, system="Given"))
    assert given == own.replace("Own", "Given") and "Given" not in own


@pytest.mark.parametrize("row", [{"id": 1, "In Text": "a", "result": "b"}, {"text": "a", "category": "b"}])
def test_the_suggested_columns_line_works_as_typed(model, row):
    with pytest.raises(UserError, match=f"columns are: {', '.join(row)}") as caught:
        shown_rows(model, [row])
    line = re.search(r"data\.columns='.*?'", str(caught.value))[0]
    columns = read_recipe(["model=m", "data.train=t", *shlex.split(line)]).data.columns
    assert shown_rows(model, [row], columns=columns) == [pair_example("a", "b")]


def test_unused_columns_are_reported(model, tmp_path):
    dataset = load(model, write_rows(tmp_path / "rows.jsonl", [{"text": "the user", "url": "x"}]))
    assert dataset.notes == ("data.train: columns not used: url",)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"promt": "q"}, "did you mean prompt"),
        ({"answer": "a"}, "did you mean completion"),
        ({"text": "q", "prompt": "q"}, "don't go together"),
        (
            {"prompt": "query", "completion": "a"},
            "line 1: data.columns.prompt is query, but the row's columns are: q, a",
        ),
    ],
)
def test_wrong_columns_are_refused(model, columns, message):
    with pytest.raises(UserError, match=message):
        shown_rows(model, [{"q": "x", "a": "y"}], columns=columns)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("hello", "must be an object"),
        ({"content": "x"}, "has no role"),
        ({"role": "narrator", "content": "x"}, "its role is narrator"),
        ({"role": "assistant", "contnet": "x"}, "has no content"),
        ({"role": "assistant", "content": "x", "weight": 0.5}, "its weight is 0.5"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "part of type image_url"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{a"}]}, "arguments of f must be JSON"),
        ({"role": "assistant", "tool_calls": [{"arguments": {}}]}, "has no name"),
    ],
)
def test_a_wrong_message_is_named(model, message, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: message 2: .*{cause}"):
        shown_rows(model, [{"messages": chat("a", "b")}, {"messages": [*chat("a"), message]}])


def test_preference_pairs_are_not_mistaken_for_chats(model):
    with pytest.raises(UserError, match="preference pair"):
        shown_rows(model, [{"conversations": SHAREGPT, "chosen": "a", "rejected": "b"}])
