"""Anthropic's API on the real model, as the official client sees it."""

import json
import secrets

import anthropic
import pytest
from pydantic import BaseModel

from actors.config import DEFAULT_MODEL as MODEL
from tests.server.client import BLOCK, Client

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "input_schema": CITY}


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120) as opened:
        yield opened


def request(messages=QUESTION, max_tokens=40, salt=None, **options):
    extra = {"temperature": 0, "cache_salt": salt}
    return {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "extra_body": extra, **options}


def streamed(client, **options):
    with client.messages.stream(**request(**options)) as stream:
        return stream.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_streamed_message_equals_the_whole_one_and_its_tokens_were_counted(client):
    system = "Answer in one sentence."
    whole, pieces = client.messages.create(**request(system=system)), streamed(client, system=system)
    anthropic.types.Message.model_validate(whole.to_dict())
    assert "Paris" in whole.content[0].text == pieces.content[0].text
    assert whole.stop_reason == pieces.stop_reason == "end_turn"
    assert whole.usage.output_tokens == pieces.usage.output_tokens
    counted = client.messages.count_tokens(model=MODEL, messages=QUESTION, system=system).input_tokens
    assert counted == prompt_tokens(whole.usage) == prompt_tokens(pieces.usage)


def test_each_way_to_stop_has_its_reason_and_a_begun_reply_is_continued(client):
    stopped = streamed(client, stop_sequences=[" Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " Paris")
    begun = [*QUESTION, {"role": "assistant", "content": stopped.content[0].text}]
    rest = client.messages.create(**request(begun, max_tokens=1))
    assert (rest.content[0].text, rest.stop_reason) == (" Paris", "max_tokens")


def test_a_named_tool_is_called_and_its_result_is_read(client):
    ask = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    whole, pieces = (
        client.messages.create(**request(ask, **options)),
        streamed(client, messages=ask, **options),
    )
    (call,) = whole.content
    assert (whole.stop_reason, call.name, call.input) == ("tool_use", "weather", pieces.content[0].input)
    assert "Paris" in call.input["city"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny, 23 degrees"}
    turns = [*ask, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    after = client.messages.create(**request(turns, max_tokens=1, tools=[WEATHER]))
    assert after.usage.cache_read_input_tokens >= prompt_tokens(whole.usage)


def test_structured_output_parses_into_a_model(client):
    class Capital(BaseModel):
        capital: str

    assert client.messages.parse(**request(), output_format=Capital).parsed_output.capital == "Paris"


def test_errors_reach_the_client_as_its_own_exceptions(client):
    bad = {"format": {"type": "json_schema", "schema": {"type": "text"}}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format") as refused:
        streamed(client, output_config=bad)
    anthropic.types.ErrorResponse.model_validate(refused.value.body)
    with pytest.raises(anthropic.NotFoundError):
        client.messages.create(**request() | {"model": "other"})


def test_ten_turns_that_move_their_marker_forward_each_hit_the_history(client, server):
    salt, history, previous = secrets.token_hex(), [], 0
    for turn in range(10):
        question = f"Name a fruit. This is question number {turn}, and please keep the answer short."
        marked = [{"type": "text", "text": question, "cache_control": {"type": "ephemeral"}}]
        reply = client.messages.create(**request([*history, {"role": "user", "content": marked}], 3, salt))
        usage = reply.usage
        assert usage.cache_read_input_tokens > previous - BLOCK
        assert usage.cache_creation_input_tokens == usage.cache_creation.ephemeral_5m_input_tokens > 0
        assert usage.input_tokens < 8  # What the template adds after the marker.
        previous = prompt_tokens(usage)
        history += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": reply.content[0].text},
        ]

    client.messages.create(**request(history[:-1], 1, salt))  # A plain reuse leaves the lifetime in force.
    (blocks,) = Client(server.url).lookup(None, messages=history[:-1], cache_salt=salt).values()
    assert len(blocks) == previous // BLOCK
    assert all(each["priority"] == 70 and 280_000 < each["expires_in_ms"] <= 300_000 for each in blocks[:-1])


def test_no_tokens_warms_the_cache_for_an_hour(client):
    system = [
        {"type": "text", "text": json.dumps(WEATHER), "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    ]
    options = {"system": system, "salt": secrets.token_hex()}
    warming = client.messages.create(**request(max_tokens=0, **options))
    written = warming.usage.cache_creation.ephemeral_1h_input_tokens
    assert (warming.content, warming.usage.output_tokens) == ([], 0)
    usage = streamed(client, max_tokens=1, **options).usage
    assert usage.cache_read_input_tokens >= written > 2 * BLOCK
    assert usage.cache_creation_input_tokens == 0
