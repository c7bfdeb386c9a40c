"""Thinking, answers and tool calls are told apart, however the text is cut into pieces."""

import json

import pytest

from actors.frontend.parsing import ReplyParser
from actors.frontend.replies import Choice
from actors.frontend.shape import ReplyShape
from actors.frontend.tools import Function

TOOLS = (Function(name="f"), Function(name="g"))
ARGUMENTS = {"a": ['}"</tool_call>\\', {"b": 1}]}
CALL = json.dumps({"name": "f", "arguments": ARGUMENTS})
LLAMA_CALL = json.dumps({"name": "f", "parameters": ARGUMENTS})
F = ("f", ARGUMENTS)


def parse(text, stride, **shape):
    parser, choice = ReplyParser(ReplyShape(**{"thinking": "possible", "tools": TOOLS} | shape)), Choice(0)
    for start in range(0, len(text), stride):
        parser.push(text[start : start + stride], choice)
    parser.push("", choice, final=True)
    return (
        choice.reasoning,
        choice.text,
        [(call.name, json.loads(call.arguments)) for call in choice.tool_calls],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nHm <b>.\n</think>\n\nYes. ", ("Hm <b>.", "Yes. ", [])),
        ("<think>cut sh</th", ("cut sh</th", "", [])),
        (f"<think><tool_call>{CALL}</think>", (f"<tool_call>{CALL}", "", [])),
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>", ("", "Wait.", [F])),
        (
            f'<think>x</think><tool_call>{CALL}</tool_call>\n<tool_call>{{"name":"g"}}',
            ("x", "", [F, ("g", {})]),
        ),
        (f"<tool_call>{CALL[:-1]}</tool_call>Done", ("", "Done", [F])),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', ("", "", [("g", {"a": 1})])),
        ('<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", [("g", {"a": 1})])),
        (LLAMA_CALL, ("", "", [F])),
        (f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}", ("", "", [F, F])),
        ('{"type": "function", "name": "g", "parameters": {}}', ("", "", [("g", {})])),
    ],
)
def test_a_reply_is_sorted_the_same_at_every_stride(text, expected):
    for stride in (1, 2, 3, 7, len(text)):
        assert parse(text, stride) == expected


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool",
        "Later <think> is text.",
        '{"city": "Paris"}',
        '{"name": "f"}',
        '{"name": "f", "argu',
        '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>',
        "Use <tool_call> tags.\n",
        f"Such as {LLAMA_CALL}",
    ],
)
def test_what_only_looks_like_a_call_comes_back_unchanged(text):
    for stride in (1, 4, len(text)):
        assert parse(text, stride) == ("", text, [])


def test_only_what_the_request_and_the_model_allow_is_parsed():
    text = f"<think>a</think><tool_call>{CALL}</tool_call>"
    assert parse(text, 1, thinking="never", tools=()) == ("", text, [])
    assert parse(text * 2, 1, one_call=True) == ("a", "", [F])
    assert parse("\na</think>b", 1, thinking="begun") == ("a", "b", [])


def test_arguments_and_plain_json_are_passed_on_before_they_end():
    for text, held in [('<tool_call>{"name": "f", "arguments": {"a": "b', '{"a": "b'), ('{"ci', '{"ci')]:
        choice = Choice(0)
        ReplyParser(ReplyShape(tools=TOOLS)).push(text, choice)
        assert choice.text + "".join(call.arguments for call in choice.tool_calls) == held
