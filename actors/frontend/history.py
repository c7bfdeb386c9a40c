"""Rewriting a history into one that the model's template takes, with none of its text left out.

A history that the template takes stays as it is. No step looks past the assistant's next reply, so what one
turn's prompt holds begins the next turn's too.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import Any

from actors.frontend.formats.table import HARMONY, SHORT_ID, Format
from actors.frontend.tools import spelled_out
from actors.frontend.traits import Traits, Turn

INSTRUCTING_ROLES = ("system", "developer")

# Claude Code's. It differs between conversations, and says nothing to a model.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*\n?")


def fitted(
    turns: list[Turn], tools: list[dict[str, Any]], traits: Traits, form: Format
) -> tuple[list[Turn], list[dict[str, Any]]]:
    """The messages and the tools to give the template."""
    turns = _without_billing_header(turns)
    if not traits.takes_developer:
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    if not traits.lists_tools:
        turns, tools = _as_text(turns, tools, form), []
    elif not traits.takes_undescribed_tools:
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
    opening = list(takewhile(lambda turn: turn["role"] in INSTRUCTING_ROLES, turns))
    rest = _fit_calls(turns[len(opening) :], traits, form)
    if form == HARMONY:
        rest = list(map(_with_analysis, rest))
    return _fit_opening(opening, _fit_roles(rest, traits), traits), tools


def _without_billing_header(turns: list[Turn]) -> list[Turn]:
    first, *rest = turns
    header = first["role"] in INSTRUCTING_ROLES and _BILLING_HEADER.match(first["content"])
    if not header:
        return turns
    content = first["content"][header.end() :]
    return [first | {"content": content}, *rest] if content or not rest else rest


def _as_text(turns: list[Turn], tools: list[dict[str, Any]], form: Format) -> list[Turn]:
    return [_without(turn, "tool_calls") for turn in spelled_out(turns, tools, form)]


def _with_analysis(turn: Turn) -> Turn:
    """Harmony's template calls it `thinking`, and takes no other text beside a call."""
    keys = ("reasoning_content", "content") if "tool_calls" in turn else ("reasoning_content",)
    thinking = "\n\n".join(turn[key] for key in keys if turn.get(key))
    return turn | dict.fromkeys(keys[1:], "") | {"thinking": thinking} if thinking else turn


def _fit_calls(turns: list[Turn], traits: Traits, form: Format) -> list[Turn]:
    if not traits.takes_results:
        return _as_text(turns, [], form)
    if not traits.takes_calls:
        return [_as_text([turn], [], form)[0] if "tool_calls" in turn else turn for turn in turns]
    if not traits.takes_repeated_roles:  # Before calls are split, lest they be joined again.
        turns = _join_runs(turns, lambda turn: turn["role"] == "assistant")
    if not traits.takes_several_calls:
        turns = list(_one_call_each(turns))
    if not traits.takes_any_id:
        turns = list(map(_with_short_ids, turns))
    if not traits.takes_text_arguments:
        turns = [_each_call(turn, _with_object_arguments) for turn in turns]
    return turns


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Each call is followed by its result, since such a template has no other way to pair them."""
    waiting = deque(turns)
    while waiting:
        turn = waiting.popleft()
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: defaultdict[str, deque[Turn]] = defaultdict(deque)
        while waiting and waiting[0]["role"] == "tool":
            result = waiting.popleft()
            results[result.get("tool_call_id", "")].append(result)
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
            if own := results[call["id"]] or results[""]:
                yield own.popleft()
        for unclaimed in results.values():
            yield from unclaimed


def _with_short_ids(turn: Turn) -> Turn:
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short_id(turn.get("tool_call_id", ""))}
    return _each_call(turn, lambda call: call | {"id": _short_id(call["id"])})


def _short_id(given: str) -> str:
    if SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:9]


def _with_object_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}
    return call


def _each_call(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    return turn | {"tool_calls": list(map(change, turn["tool_calls"]))} if "tool_calls" in turn else turn


def _fit_roles(turns: list[Turn], traits: Traits) -> list[Turn]:
    runs: list[list[Turn]] = []
    for turn in turns:
        role, before = turn["role"], runs[-1][0]["role"] if runs else None
        if role in INSTRUCTING_ROLES and not traits.takes_late_system:
            # As a user's turn it would end the tool loop, whose thinking a template may then take out.
            joins, turn = before in ("tool", "user"), turn | {"role": "user"}
        elif role == "user" and before == "tool":
            joins = not traits.takes_user_after_result
        else:
            is_text = role == "user" or (role == "assistant" and "tool_calls" not in turn)
            joins = is_text and role == before and not traits.takes_repeated_roles
        if joins:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    turns = list(map(_joined, runs))
    if not traits.takes_empty_replies:
        turns = [turn | {"content": " "} if _is_empty_reply(turn) else turn for turn in turns]
    return turns


def _is_empty_reply(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn


def _fit_opening(opening: list[Turn], rest: list[Turn], traits: Traits) -> list[Turn]:
    first = rest[0]["role"] if rest else None
    if opening and not traits.takes_system:
        users = 1 if first == "user" else 0
        return [_joined([*opening, *rest[:users]]) | {"role": "user"}, *rest[users:]]
    if len(opening) > 1 and not traits.takes_several_systems:
        opening = [_joined(opening)]
    takes_reply = traits.takes_assistant_after_system if opening else traits.takes_assistant_first
    if first != "user" and not (takes_reply if rest else traits.takes_system_alone):
        rest = [{"role": "user", "content": " "}, *rest]
    return opening + rest


def _join_runs(turns: list[Turn], joins: Callable[[Turn], bool]) -> list[Turn]:
    runs = groupby(turns, joins)
    return [turn for joining, run in runs for turn in ([_joined(list(run))] if joining else run)]


def _joined(run: list[Turn]) -> Turn:
    """One message, in the role of the first."""
    joined = dict(run[0])
    for key in ("content", "reasoning_content"):
        if texts := [turn[key] for turn in run if turn.get(key)]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}
