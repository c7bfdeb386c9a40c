"""The pieces of a reply as output items, and as the events that build those."""

from collections.abc import Iterator
from typing import Any

from actors.frontend.replies import Choice
from cluster.api.responses.items import item_id, text_part
from cluster.api.responses.tools import Toolbox, custom_input

Event = tuple[str, dict[str, Any]]  # Its type, less "response.", and its fields.

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_EMPTY: dict[str, dict[str, Any]] = {
    "message": {"role": "assistant", "content": []},
    "reasoning": {"summary": [], "content": []},
    "function_call": {"arguments": ""},
    "custom_tool_call": {"input": ""},
}


class Output:
    """One item is open at a time."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.items: list[dict[str, Any]] = []  # Those that are done.
        self._toolbox = toolbox
        self._open: dict[str, Any] = {}
        self._deltas: list[str] = []

    def read(self, piece: Choice) -> Iterator[Event]:
        calls = list(piece.tool_calls)
        if calls and calls[0].name is None:  # Its item is the open one.
            yield from self._add(calls.pop(0).arguments)
        for kind, text in (("reasoning", piece.reasoning), ("message", piece.text)):
            if text and self._open.get("type") != kind:
                yield from self._begin({"type": kind})
            yield from self._add(text)
        for call in calls:
            yield from self._begin(self._toolbox.call_of(call.name or "") | {"call_id": call.id})
            yield from self._add(call.arguments)
        if piece.finish_reason:
            if not self._open:
                yield from self._begin({"type": "message"})
            yield from self._end("incomplete" if piece.finish_reason == "length" else "completed")

    def _begin(self, fields: dict[str, Any]) -> Iterator[Event]:
        if self._open:
            yield from self._end("completed")
        kind = fields["type"]
        self._open = {"id": item_id(kind), **fields, "status": "in_progress", **_EMPTY[kind]}
        yield "output_item.added", {"output_index": len(self.items), "item": self._open}
        if kind in _PARTS:
            yield "content_part.added", self._at(content_index=0, part=text_part(_PARTS[kind], ""))

    def _add(self, delta: str) -> Iterator[Event]:
        if not delta:
            return
        self._deltas.append(delta)
        if (kind := self._open["type"]) in _PARTS:
            yield self._of_text("delta", delta=delta)
        elif kind == "function_call":
            yield "function_call_arguments.delta", self._at(delta=delta)

    def _end(self, status: str) -> Iterator[Event]:
        kind, text = self._open["type"], "".join(self._deltas)
        whole: dict[str, Any]
        if kind in _PARTS:
            part = text_part(_PARTS[kind], text)
            whole = {"content": [part]}
            yield self._of_text("done", text=text)
            yield "content_part.done", self._at(content_index=0, part=part)
        elif kind == "function_call":
            whole = {"arguments": text}
            yield "function_call_arguments.done", self._at(name=self._open["name"], **whole)
        else:  # Only the whole of the arguments tells what the input is.
            whole = {"input": custom_input(text)}
            yield "custom_tool_call_input.delta", self._at(delta=whole["input"])
            yield "custom_tool_call_input.done", self._at(**whole)
        item = self._open | whole | {"status": status}
        yield "output_item.done", {"output_index": len(self.items), "item": item}
        self.items.append(item)
        self._open, self._deltas = {}, []

    def _of_text(self, stage: str, **fields: object) -> Event:
        if (kind := self._open["type"]) == "message":
            fields["logprobs"] = []
        return f"{_PARTS[kind]}.{stage}", self._at(content_index=0, **fields)

    def _at(self, **fields: object) -> dict[str, Any]:
        return {"item_id": self._open["id"], "output_index": len(self.items), **fields}
