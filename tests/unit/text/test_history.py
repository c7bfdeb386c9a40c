"""Histories through templates that each have a real one's whims."""

import json
import re
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import count
from random import Random

import pytest

from actors.frontend.messages import Chat
from actors.frontend.prompts import Encoder
from actors.frontend.settings import ChatSettings
from actors.frontend.tokenizer import Tokenizer
from tests.unit.text.kit import byte_level, encoder


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def template(check="", *, head="{{ tools | tojson if tools }}", calls="m.tool_calls", shown="true"):
    return (
        head + "{% for m in messages %}" + check + "{% if " + shown + " %}<turn>{{ m.role }}:{{ m.content }}"
        "{% for c in " + calls + " %}[{{ c.id }} {{ c.function.name }}"
        "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}]{% endfor %}"
        "{% if m.tool_call_id %}({{ m.tool_call_id }}){% endif %}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )


BEFORE = "(loop.previtem or {}).role"
TEMPLATES = {
    "lenient": template(),
    "alternating": template(
        refuse("m.role == 'tool' or (m.role in ['system', 'developer'] and not loop.first)")
        + refuse(f"(m.role == 'assistant') != ({BEFORE} == 'user')"),
        head="",
        calls="[]",
    ),
    "no system": template(refuse("m.role in ['system', 'developer']")),
    "system first": template(refuse("m.role == 'developer' or (m.role == 'system' and not loop.first)")),
    "loses late systems": template(shown="loop.first or m.role in ['user', 'assistant', 'tool']"),
    "hoists systems": template(
        head="{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
        shown="m.role in ['user', 'assistant', 'tool']",
    ),
    "one call": template(refuse("m.tool_calls | length > 1")),
    "loses later calls": template(calls="(m.tool_calls or [])[:1]"),
    "loses calls": template(calls="[]"),
    "loses results": template(shown="m.role != 'tool'"),
    "tools of the system message": template("{{ m.tools if 'tools' in m }}", head="", calls="[]"),
    "short ids": template(
        "{% for c in m.tool_calls %}"
        + refuse("c.id | length != 9 or not c.id.isalnum()")
        + "{% endfor %}"
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + refuse(f"m.role == 'user' and {BEFORE} in ['tool', 'user']")
        + refuse("m.role == 'assistant' and not m.content and not m.tool_calls")
    ),
    "needs descriptions": template(
        head="{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    ),
}
TOOLS = [{"type": "function", "function": {"name": "sextant"}}]
MARKER = {"type": "ephemeral"}


@cache
def tokenizer(text):
    return Tokenizer(byte_level(), ChatSettings(chat_template=text))


def render(name, messages, **fields):
    return Chat.parse({"messages": messages} | fields).render(tokenizer(TEMPLATES.get(name, name)))


def say(role, content, **fields):
    return {"role": role, "content": content} | fields


def calling(*ids):
    calls = [
        {"id": each, "function": {"name": "sextant", "arguments": {"n": n}}} for n, each in enumerate(ids)
    ]
    return {"role": "assistant", "tool_calls": calls}


def agent_turns(rng):
    """The history at each of an agent's requests. Every text in it is a word of its own."""
    words = (f"w{number}w" for number in count())
    history = [say(rng.choice(["system", "developer"]), next(words)) for _ in range(rng.randrange(4))]
    history += [say("assistant", next(words))] * (rng.random() < 0.2) + [say("user", next(words))]
    for _ in range(4):
        roles = rng.choices(["user", "system", "developer"], k=rng.randrange(3))
        history += [say(role, next(words)) for role in roles]
        yield list(history)
        history += [say("assistant", next(words))] * (rng.random() < 0.2)
        if ids := [f"toolu_{rng.getrandbits(64):x}" for _ in range(rng.randrange(4))]:
            history.append(calling(*ids))
            for call in history[-1]["tool_calls"]:
                call["function"]["arguments"] = json.dumps({"n": next(words)})[: rng.choice([None, -2])]
            history += [say("tool", next(words), tool_call_id=each) for each in rng.sample(ids, len(ids))]
        else:
            history += [say("assistant", rng.choice([next(words), ""])), say("user", next(words))]


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_fits_whole_and_begins_the_next(name):
    for seed in range(25):
        earlier = ""
        for history in agent_turns(Random(seed)):
            text = render(name, history, tools=TOOLS)
            assert sorted(re.findall(r"w\d+w", text)) == sorted(re.findall(r"w\d+w", json.dumps(history)))
            assert "sextant" in text and text.startswith(earlier), seed
            earlier = text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_marker_ends_on_its_text_wherever_that_went(name):
    coder = Encoder(tokenizer(TEMPLATES[name]), replace(encoder().info, max_seq_len=2**14))
    *_, history = agent_turns(Random(5))
    for index, message in enumerate(history):
        if message.get("content") and (index > 3 or message["role"] == "user"):
            marked = [*history[:index], message | {"cache_control": MARKER}, *history[index + 1 :]]
            prompt = coder.chat(Chat.parse({"messages": marked, "tools": TOOLS}))
            assert coder.tokenizer.decode(prompt.tokens[: prompt.marks[300]]).endswith(message["content"])


def test_a_history_that_fits_is_left_alone():
    roles = ["system", "system", "assistant", "user", "user", "system", "assistant", "assistant"]
    history = [*(say(role, role) for role in roles), calling("a", "b"), say("tool", "x"), say("user", "y")]
    as_given = [message.for_template() for message in Chat.parse({"messages": history}).messages]
    assert render("lenient", history) == tokenizer(TEMPLATES["lenient"]).render_chat(as_given)


def test_a_greeting_needs_no_blank_user_where_it_may_follow_the_system_prompt():
    text = template(refuse("loop.first and m.role == 'assistant'"))
    history = [say("system", "rules"), say("assistant", "hello"), say("user", "go")]
    assert render(text, history).startswith("<turn>system:rules</s><turn>assistant:hello")
    assert render(text, history[1:]).startswith("<turn>user: </s><turn>assistant:hello")


def test_ids_are_shortened_alike_in_calls_and_results():
    ids = ["call_" + "f" * 24, "toolu_01", "Abc123xyz"]
    text = render(
        "short ids", [say("user", "a"), calling(*ids), *(say("tool", "", tool_call_id=i) for i in ids)]
    )
    called = re.findall(r"\[(\w+) ", text)
    assert called == re.findall(r"\((\w+)\)", text) and len(set(called)) == 3 and called[2] == ids[2]


def test_calls_that_are_split_each_get_their_own_result():
    results = [say("tool", "second", tool_call_id="b"), say("tool", "first", tool_call_id="a")]
    text = render("one call", [say("user", "go"), calling("a", "b"), *results])
    assert re.findall(r"n=\d|first|second", text) == ["n=0", "first", "n=1", "second"]


def test_a_late_instruction_does_not_end_a_tool_loop():
    history = [
        say("user", "go"),
        calling("a"),
        say("tool", "done", tool_call_id="a"),
        say("developer", "mind"),
    ]
    assert "<turn>tool:done\n\nmind" in render("system first", history)


def test_only_a_template_that_knows_developers_gets_one():
    knowing = template("{{ 'Obey! ' if m.role == 'developer' }}")
    history = [say("developer", "rules"), say("user", "go")]
    assert render(knowing, history).startswith("Obey! <turn>developer:rules")
    assert render("{# developer #}" + template(), history).startswith("<turn>system:rules")


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_no_effort_turns_thinking_off(switch):
    text = template() + "{{ 'off' if " + switch + " is false else 'on' }}"
    history = [say("user", "go")]
    assert render(text, history, reasoning_effort="none").endswith("off")
    assert render(text, history, reasoning_effort="low").endswith("on")
    assert render(text, history, reasoning_effort="none", chat_template_kwargs={switch: True}).endswith("on")


def test_an_effort_that_is_refused_becomes_the_nearest():
    text = (
        template(refuse("reasoning_effort | default('low') not in ['low', 'high']"))
        + "{{ reasoning_effort }}"
    )
    for asked, given in {"none": "low", "low": "low", "medium": "high", "max": "high"}.items():
        assert render(text, [say("user", "go")], reasoning_effort=asked).endswith(given)


def test_default_variables_fix_the_date_and_yield_to_a_requests():
    text = "{{ date_string | default(strftime_now('%Y')) }}" + template()
    fixed = Tokenizer(
        byte_level(), ChatSettings(chat_template=text, chat_template_kwargs={"date_string": "May"})
    )
    chat = {"messages": [say("user", "go")]}
    assert Chat.parse(chat).render(tokenizer(text)).startswith(str(date.today().year))
    assert Chat.parse(chat).render(fixed).startswith("May")
    assert (
        Chat.parse(chat | {"chat_template_kwargs": {"date_string": "June"}}).render(fixed).startswith("June")
    )


@pytest.mark.parametrize(
    ("text", "cause"), [("{{ a }}\n{% for %}", "line 2"), ("{{ bos_token }}", "does not write its content")]
)
def test_a_template_that_cannot_work_stops_the_start(text, cause):
    with pytest.raises(ValueError, match=f"chat_template: .*{cause}"):
        tokenizer(text)
