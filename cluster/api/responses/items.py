"""The items of a conversation, and the chat messages that they amount to."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from actors.frontend.messages import Message, TextPart, as_parts
from actors.frontend.options import CacheBreakpoint, Lenient
from actors.frontend.tools import CalledFunction, PastCall
from actors.requests import InvalidRequestError
from cluster.api.responses.tools import flat_name

# By type: how its ids begin, and the fields that it needs.
_KINDS = {
    "message": ("msg", ("role", "content")),
    "reasoning": ("rs", ()),
    "function_call": ("fc", ("call_id", "name", "arguments")),
    "custom_tool_call": ("ctc", ("call_id", "name", "input")),
    "function_call_output": ("fco", ("call_id", "output")),
    "custom_tool_call_output": ("ctco", ("call_id", "output")),
}
# What hosted tools did in a conversation that began elsewhere. It is left out, as they are.
_HOSTED = frozenset(
    """web_search_call file_search_call code_interpreter_call image_generation_call mcp_call mcp_list_tools
    tool_search_call tool_search_output""".split()  # noqa: SIM905
)
_PLACEHOLDERS = {"input_image": "[image omitted]", "input_file": "[file omitted]"}
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def item_id(kind: str) -> str:
    return f"{_KINDS[kind][0]}_{secrets.token_hex(16)}"


def text_part(kind: str, text: str) -> dict[str, Any]:
    return {"type": kind, "text": text} | (
        {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    )


class Part(Lenient):
    text: str
    prompt_cache_breakpoint: CacheBreakpoint | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, part: Any) -> Any:
        match part:
            case {"type": "refusal", "refusal": text}:
                return {"text": text}
            case {"type": str(kind)} if kind not in _TEXTS:
                raise InvalidRequestError("type", f"only text is supported, not {kind[:40]!r}")
        return part

    def as_text(self) -> TextPart:
        return TextPart(type="text", text=self.text, prompt_cache_breakpoint=self.prompt_cache_breakpoint)

    def as_json(self, kind: str) -> dict[str, Any]:
        return text_part(kind, self.text)


def _as_result(output: object) -> object:
    """An agent cannot take back what its tool returned, so refusing an image would end the run."""

    def shown(part: object) -> object:
        match part:
            case {"type": str(kind)} if kind in _PLACEHOLDERS:
                return {"text": _PLACEHOLDERS[kind]}
        return part

    return list(map(shown, output)) if isinstance(output, list) else as_parts(output)


_Parts = Annotated[list[Part], Field(fail_fast=True)]


class Item(Lenient):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Annotated[_Parts, BeforeValidator(as_parts, json_schema_input_type=str | list[Part])] = Field(
        default=[]
    )
    summary: _Parts = Field(default=[])
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Annotated[_Parts, BeforeValidator(_as_result, json_schema_input_type=str | list[Part])] = Field(
        default=[]
    )

    @model_validator(mode="before")
    @classmethod
    def _known(cls, item: Any) -> Any:
        match item:
            case {"type": str(kind)} if kind in _HOSTED:
                return {"type": kind}
            case {"type": "item_reference"}:
                raise InvalidRequestError("type", "send the item itself, or use previous_response_id")
            case {"type": str(kind)} if kind not in _KINDS:
                raise InvalidRequestError("type", f"must be one of {', '.join(_KINDS)}, not {kind[:40]!r}")
        return item

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for field in () if self.hosted else _KINDS[self.type][1]:
            if field not in self.model_fields_set:
                raise InvalidRequestError(field, f"a {self.type} item needs it")
        return self

    @property
    def hosted(self) -> bool:
        return self.type in _HOSTED

    def as_json(self) -> dict[str, Any]:
        """With an id of its own, since a list of items is paged by id and a client's may repeat."""
        fields: dict[str, Any]
        if self.type == "message":
            kind = "output_text" if self.role == "assistant" else "input_text"
            fields = {"role": self.role, "content": [part.as_json(kind) for part in self.content]}
        elif self.type == "reasoning":
            fields = {
                "content": [part.as_json("reasoning_text") for part in self.content],
                "summary": [part.as_json("summary_text") for part in self.summary],
            }
        elif self.type.endswith("_output"):
            parts = [part.as_json("input_text") for part in self.output]
            fields = {"call_id": self.call_id, "output": self.output[0].text if len(parts) == 1 else parts}
        else:
            fields = self.model_dump(include={"namespace", *_KINDS[self.type][1]}, exclude_none=True)
        return {"type": self.type, "id": item_id(self.type), "status": "completed"} | fields

    def as_call(self) -> PastCall:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        function = CalledFunction(name=flat_name(self.namespace, self.name), arguments=arguments)
        return PastCall(id=self.call_id, function=function)


def as_messages(items: Iterable[Item]) -> Iterator[Message]:
    """The items of one reply become one message again, which renders to the tokens that were generated."""
    turn: list[Item] = []
    for item in items:
        is_result = item.type.endswith("_output")
        by_model = not is_result and (item.type != "message" or item.role == "assistant")
        if turn and (not by_model or item.type == turn[-1].type == "message"):
            yield _reply(turn)
            turn = []
        if by_model:
            turn.append(item)
        elif is_result:
            yield Message(role="tool", content=[p.as_text() for p in item.output], tool_call_id=item.call_id)
        else:
            yield Message(role=item.role, content=[part.as_text() for part in item.content])
    if turn:
        yield _reply(turn)


def _reply(turn: list[Item]) -> Message:
    def joined(items: list[Item]) -> str:
        return "".join("\n".join(part.text for part in item.content or item.summary) for item in items)

    said = [item for item in turn if item.type == "message"]
    parts = said[0].content if len(said) == 1 else [Part(text=joined(said))]
    return Message(
        role="assistant",
        content=[part.as_text() for part in parts],
        reasoning_content=joined([item for item in turn if item.type == "reasoning"]),
        tool_calls=[item.as_call() for item in turn if item.type.endswith("_call")],
    )
