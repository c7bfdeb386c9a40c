"""Hosted APIs' cache markers, as the retention that the engine is asked for."""

from dataclasses import replace

import pytest

from actors.frontend.caching import cache_policy, written_tokens
from actors.frontend.prompts import Encoder
from actors.frontend.tokenizer import Tokenizer
from cluster.api.anthropic.bodies import MessagesBody
from cluster.api.chat import ChatBody
from tests.unit.text.kit import encoder, with_tool_template

ENCODER = Encoder(Tokenizer(with_tool_template()), replace(encoder().info, max_seq_len=4096))
BRIEF, LASTING = ({"cache_control": {"type": "ephemeral", "ttl": ttl}} for ttl in ("5m", "1h"))
TOOL = {"name": "f", "input_schema": {"type": "object"}}


def text(words, marker=None):
    return {"type": "text", "text": words, **(marker or {})}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def claims(body, chat):
    """For each claim, its lifetime and the text that it ends on."""
    prompt = ENCODER.chat(chat)
    retention = cache_policy(body, prompt).retention
    ranges = retention.token_range_retention_configs if retention else ()
    assert all((each.priority, each.renew_on_reuse) == (70, True) for each in ranges)
    assert [each.token_start for each in ranges] == [0, *(each.token_end for each in ranges)][:-1]
    return [
        (each.duration_ms / 1000, ENCODER.tokenizer.decode(prompt.tokens[: each.token_end])[-6:])
        for each in ranges
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        (BRIEF, [(300, "er\nask")]),
        ({"system": [text("rules  ", LASTING)], **BRIEF}, [(3600, "\nrules"), (300, "er\nask")]),
        ({"system": [text("rules", BRIEF)], **LASTING}, [(3600, "er\nask")]),
        ({"messages": [user(text("first", BRIEF), text("second", BRIEF), text("third"))]}, [(300, "second")]),
        ({"tools": [TOOL | LASTING]}, [(3600, 'bject"')]),
        ({"tools": [TOOL], "system": [text("rules", BRIEF)]}, [(300, 'bject"')]),
        (
            {
                "messages": [
                    user(
                        {"type": "tool_result", "tool_use_id": "1", "content": "result", **BRIEF}, text("on")
                    )
                ]
            },
            [(300, "result")],
        ),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "content": [
                            {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 123456}, **BRIEF}
                        ],
                    }
                ]
            },
            [(300, "123456")],
        ),
    ],
)
def test_cache_control_claims_up_to_its_place(fields, expected):
    body = MessagesBody.parse({"messages": [user(text("ask"))], "max_tokens": 1} | fields)
    assert claims(body, body.as_chat()) == expected


@pytest.mark.parametrize(
    ("marker", "fields", "expected"),
    [
        (None, {"prompt_cache_key": "k", "prompt_cache_retention": "in_memory"}, []),
        (None, {"prompt_cache_options": {}}, [(1800, "stant\n")]),
        (None, {"prompt_cache_retention": "24h"}, [(86400, "stant\n")]),
        ({"mode": "explicit"}, {}, [(1800, "\nfirst")]),
        ({"mode": "explicit"}, {"prompt_cache_options": {"mode": "explicit"}}, [(1800, "\nfirst")]),
        (
            {"mode": "explicit", "ttl": "12h"},
            {"prompt_cache_options": {}},
            [(43200, "\nfirst"), (1800, "stant\n")],
        ),
        ({"mode": "explicit"}, {"kv_cache_retention_config": {}}, []),
    ],
)
def test_openai_options_and_breakpoints(marker, fields, expected):
    messages = [user(text("first", {"prompt_cache_breakpoint": marker}), text("second"))]
    body = ChatBody.parse({"messages": messages} | fields)
    assert claims(body, body) == expected


def test_explicit_mode_without_a_breakpoint_stores_nothing():
    body = ChatBody.parse({"messages": [user(text("ask"))], "prompt_cache_options": {"mode": "explicit"}})
    assert not cache_policy(body, ENCODER.chat(body)).store


def test_writes_are_the_marked_tokens_that_were_not_read():
    body = ChatBody.parse({"messages": [user(text("ask"))]})
    policy = cache_policy(body, ENCODER.chat(body)._replace(marks={3600: 10, 300: 25}))
    assert [written_tokens(policy, 30, cached) for cached in (4, 12, 29)] == [
        {3600: 6, 300: 15},
        {300: 13},
        {},
    ]
    assert written_tokens(replace(policy, store=False), 30, 0) == {}
