"""Content blocks, and the text that the model reads for each."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from actors.frontend.messages import IMAGE_PLACEHOLDER, Message, TextPart, as_parts
from actors.frontend.options import CacheControl, Lenient
from actors.frontend.tools import CalledFunction, PastCall, Tool
from actors.requests import InvalidRequestError

_DOCUMENT_PLACEHOLDER = "[A document was left out: this model reads only plain text.]"
_NEEDED = {
    "text": ("text",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "document": ("source",),
    "search_result": ("source", "content"),
}
# What may stand in the content of each kind of block.
_INNER = {
    "tool_result": ("text", "image", "document", "search_result", "tool_reference"),
    "search_result": ("text",),
    "document": ("text", "image"),
}
_TEXT_SOURCES = ("text", "content")

Blocks = Annotated[
    list["Block"],
    Field(fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[dict[str, Any]]),
]


class Source(Lenient):
    type: str
    data: str = ""
    content: Blocks = Field(default=[])


class Block(Lenient):
    type: Literal[
        "text",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "document",
        "search_result",
        "image",
    ]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    tool_name: str = ""
    content: Blocks = Field(default=[])
    is_error: bool = False
    source: Source | None = None
    title: str = ""
    context: str = ""
    cache_control: CacheControl | None = None

    @model_validator(mode="before")
    @classmethod
    def _address_as_source(cls, block: Any) -> Any:
        match block:
            case {"type": "search_result", "source": str(address)}:
                return block | {"source": {"type": "url", "data": address}}
        return block

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for field in _NEEDED.get(self.type, ()):
            if field not in self.model_fields_set:
                raise InvalidRequestError(field, f"a {self.type} block needs it")
        for index, inner in enumerate(self._inner):
            if inner.type not in _INNER.get(self.type, ()):
                raise InvalidRequestError(f"content[{index}].type", f"is not for a {self.type} block")
        return self

    @property
    def _inner(self) -> list["Block"]:
        return self.source.content if self.type == "document" and self.source else self.content

    @property
    def is_readable(self) -> bool:
        if self.type == "document" and self.source and self.source.type not in _TEXT_SOURCES:
            return False
        return self.type != "image" and (self.type != "document" or all(b.is_readable for b in self._inner))

    def as_call(self) -> PastCall:
        return PastCall(id=self.id, function=CalledFunction(name=self.name, arguments=self.input))

    def as_result(self, unloaded: dict[str, Tool]) -> Message:
        failed = [_part("Error:")] if self.is_error else []
        return Message(
            role="tool",
            content=failed + as_text(self.content, unloaded),
            tool_call_id=self.tool_use_id,
            cache_control=self.cache_control,
        )

    def as_parts(self, unloaded: dict[str, Tool]) -> list[TextPart]:
        if self.type == "text":
            return [_part(self.text, self.cache_control)]
        if self.type == "tool_reference":
            return [_part(_reference(self.tool_name, unloaded), self.cache_control)]
        if self.type == "image" or self.source is None:
            return [_part(IMAGE_PLACEHOLDER, self.cache_control)]
        if self.type == "document" and self.source.type not in _TEXT_SOURCES:
            return [_part(_DOCUMENT_PLACEHOLDER, self.cache_control)]
        address = self.source.data if self.type == "search_result" else ""
        about = {"Title": self.title, "Source": address, "Context": self.context}
        return [
            _part(f"<{self.type}>"),
            *(_part(f"{label}: {value}") for label, value in about.items() if value),
            *([_part(self.source.data)] if self.source.type == "text" else as_text(self._inner, unloaded)),
            _part(f"</{self.type}>", self.cache_control),
        ]


def as_text(blocks: Iterable[Block], unloaded: dict[str, Tool]) -> list[TextPart]:
    """`unloaded` has the deferred tools that nothing has referred to yet. A reference takes its tool out."""
    return [part for block in blocks for part in block.as_parts(unloaded)]


def _reference(name: str, unloaded: dict[str, Tool]) -> str:
    """The definition stands here and not among the tools, so that all before it stays cached."""
    if (tool := unloaded.pop(name, None)) is None:
        return f"Tool: {name}"
    return f"You can now call this tool: {json.dumps(tool.for_template()['function'], ensure_ascii=False)}"


def _part(text: str, marker: CacheControl | None = None) -> TextPart:
    return TextPart(type="text", text=text, cache_control=marker)
