"""The Responses API without its store, through the whole app over a scripted model."""

import json
import time

import openai
import pytest

from actors.requests import InvalidRequestError, QueueFullError, RequestFailedError
from cluster.api.responses.tools import ResponseTool, Toolbox
from tests.unit.text.responses_kit import Api

TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object", "properties": {"port": {}}}}
PATCH = {"type": "custom", "name": "patch"}
SEA = {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": [TIDE, PATCH]}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
USER = {"role": "user", "content": "the cat"}
both_ways = pytest.mark.parametrize("stream", [False, True])


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def api(tool_tokenizer):
    return Api(tool_tokenizer)


@both_ways
async def test_text(api, stream):
    response = await api.create(stream, instructions="Be brief.", metadata={"a": "b"}, prompt_cache_key="k")
    assert "system\nBe brief." in api.prompt
    assert (response["status"], response["metadata"]) == ("completed", {"a": "b"})
    assert [item["content"][0]["text"] for item in response["output"]] == ["the cat sat"]
    (request,) = api.model.requests
    assert response["usage"]["total_tokens"] == len(request.prompt) + len(api.model.tokens)
    assert (request.cache.routing_hint, response["kv_cache"]["replica"]) == ("k", "r0")


@both_ways
async def test_a_turn_that_is_sent_back_renders_to_what_was_generated(api, stream):
    text = 'a\n  b \\ "c"'
    api.say("<think>hm</think>Look." + call("sea__tide", port="Brest") + call("patch", input=text))
    tools = [SEA, PATCH, {"type": "web_search", "name": 1}]
    output = (await api.create(stream, input=[USER], tools=tools))["output"]
    assert "web_search" not in api.prompt
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "custom_tool_call"]
    assert (output[2]["namespace"], output[2]["name"], output[3]["input"]) == ("sea", "tide", text)
    generated = api.model.requests[0].prompt + api.model.tokens

    image = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "high"},
        {"type": "custom_tool_call_output", "call_id": output[3]["call_id"], "output": image},
    ]
    await api.create(stream, input=[USER, *output, {"type": "web_search_call"}, *results], tools=tools)
    assert api.model.requests[1].prompt[: len(generated)] == generated
    assert "high" in api.prompt
    assert "[image omitted]" in api.prompt


@pytest.mark.parametrize("stride", [1, 3, 1000])
async def test_openais_client_builds_the_same_items_from_the_events(api, stride):
    api.say("<think>hm 日本</think>Look 🙂" + call("tide", port="Brest") + call("tide", port="Cork"))
    api.model.stride = stride
    client = openai.AsyncOpenAI(api_key="none", base_url="http://api/v1", http_client=api.http)
    async with client.responses.stream(model="tiny", input="the cat", tools=[TIDE]) as stream:
        events = [event async for event in stream]
        response = await stream.get_final_response()
    built = [""] * 4
    for event in events:
        if event.type.endswith(".delta"):
            built[event.output_index] += event.delta
    assert built == ["hm 日本", "Look 🙂", '{"port": "Brest"}', '{"port": "Cork"}']
    assert [response.output_text, *(item.arguments for item in response.output[2:])] == built[1:]
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]


@both_ways
async def test_a_reply_that_is_cut_short_is_incomplete(api, stream):
    response = await api.create(stream, max_output_tokens=1)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


async def test_a_failure_has_its_status_before_the_stream_and_its_events_in_it(api):
    api.model.tokens, api.model.ending = api.model.tokens[:2], RequestFailedError("broke")
    *_, failed, error = await api.events()
    assert (failed["response"]["status"], error["message"]) == ("failed", "broke")
    api.model.tokens, api.model.ending = [], QueueFullError()
    assert (await api.post(stream=True)).status_code == 429


async def test_a_refusal_in_mid_stream_is_not_one_that_agents_retry(api):
    api.model.tokens, api.model.ending = api.model.tokens[:2], InvalidRequestError("bad_words", "dead end")
    *_, failed, error = await api.events()
    assert (failed["response"]["error"]["code"], error["param"]) == ("invalid_prompt", "bad_words")


async def test_other_routes_fields_may_come_at_their_defaults(api):
    await api.create(n=1, logprobs=False, top_logprobs=0, use_beam_search=False, return_token_ids=False)
    assert api.model.requests[0].logprobs is None


def test_naming_a_namespace_many_times_costs_no_more_for_its_size():
    def seconds(size):
        members = [TIDE | {"name": f"t{n}"} for n in range(size)]
        toolbox, began = Toolbox([ResponseTool.parse(SEA | {"tools": members})]), time.thread_time()
        choice = toolbox.choice({"type": "allowed_tools", "mode": "auto", "tools": [SEA] * 20_000})
        assert len(choice.names) == size
        return time.thread_time() - began

    assert seconds(500) < 5 * seconds(1)


async def test_formats_and_choices_reach_the_grammar(api):
    schema = {"type": "object", "properties": {"depth": {"type": "integer"}}}
    await api.create(text={"format": {"type": "json_schema", "name": "n", "schema": schema, "strict": True}})
    assert "depth" in api.model.requests[-1].grammar.lark
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [TIDE | {"namespace": "sea"}]}
    for choice, forced, barred in ((PATCH, "patch", "sea__tide"), (allowed, "sea__tide", "patch")):
        await api.create(tools=[SEA, PATCH | {"format": GRAMMAR}], tool_choice=choice)
        lark = api.model.requests[-1].grammar.lark
        assert (forced in lark, barred in lark) == (True, False)


def test_a_custom_tools_grammar_is_shown_and_passed_on():
    (tool,) = Toolbox([ResponseTool.parse(PATCH | {"format": GRAMMAR})]).functions
    assert tool.function.input_grammar.definition == "[a-z]+"
    assert "[a-z]+" in tool.function.description


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"input": []}, "input"),
        ({"input": 1}, "input"),
        ({"input": "cat " * 5000}, "input"),
        ({"input": "\ud800"}, "input"),
        ({"input": [USER] * 8193}, "input"),
        ({"input": [{"content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"metadata": {"a": "\ud800"}}, "metadata"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tools": [SEA | {"tools": [SEA]}]}, "tools[0].tools"),
        ({"tools": [SEA | {"name": "s" * 128}]}, "tools"),
        ({"tools": [SEA | {"tools": [TIDE | {"name": f"t{n}"} for n in range(513)]}]}, "tools"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format.syntax"),
        ({"tools": [TIDE], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [TIDE], "tool_choice": PATCH}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "n"),
    ],
)
async def test_a_refusal_names_its_field(api, fields, blamed):
    reply = await api.post(stream=True, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, blamed)
    assert not api.model.requests
