"""A request's tools, and the flat list of functions that the model sees of them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from actors.frontend.options import Lenient
from actors.frontend.tools import Function, InputGrammar, Tool, ToolChoice, ToolName
from actors.requests import InvalidRequestError

_OFFERED = ("function", "custom", "namespace")
_INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """What a call of a custom tool says, even if it was cut short or does not keep to its one parameter."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
    return arguments


class InputFormat(Lenient):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise InvalidRequestError("definition" if self.syntax else "syntax", "a grammar needs it")
        return self


class ResponseTool(Lenient):
    """Of a hosted tool, only the type is read."""

    type: str
    name: ToolName = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat | None = None
    tools: list["ResponseTool"] = Field(default=[], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _hosted(cls, tool: Any) -> Any:
        return (
            {"type": tool.get("type")}
            if isinstance(tool, dict) and tool.get("type") not in _OFFERED
            else tool
        )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.offered and not self.name:
            raise InvalidRequestError("name", f"a {self.type} tool needs it, beside its type")
        if any(tool.type == "namespace" for tool in self.tools):
            raise InvalidRequestError("tools", "a namespace cannot hold another")
        return self

    @property
    def offered(self) -> bool:
        return self.type in _OFFERED

    def as_json(self) -> dict[str, Any]:
        head = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "namespace":
            tools = [tool.as_json() for tool in self.tools if tool.offered]
            return head | {"description": self.description or "", "tools": tools}
        if self.type == "custom":
            return head | {"format": self.format and self.format.model_dump(exclude_none=True)}
        return head | {"parameters": self.parameters, "strict": self.strict}

    def as_function(self, name: str, preface: str | None) -> Function:
        notes = [preface, self.description]
        fields: dict[str, Any] = {"parameters": self.parameters, "strict": self.strict}
        if self.type == "custom":
            fields = {"parameters": _INPUT_SCHEMA}
            if self.format and self.format.syntax and self.format.definition:
                grammar = InputGrammar(syntax=self.format.syntax, definition=self.format.definition)
                fields |= {"input_grammar": grammar, "strict": True}
                notes.append(f"The input must match this {grammar.syntax} grammar:\n{grammar.definition}")
        return Function.parse(
            {"name": name, "description": "\n\n".join(filter(None, notes)) or None} | fields
        )


class Toolbox:
    def __init__(self, tools: list[ResponseTool]) -> None:
        self.functions: list[Tool] = []
        self._calls: dict[str, dict[str, str]] = {}
        for space, tool in _members(tools):
            name = flat_name(space.name if space else None, tool.name)
            first = space and space.tools[0] is tool  # A namespace is described once.
            try:
                function = tool.as_function(name, space.description if space and first else None)
            except InvalidRequestError:
                raise InvalidRequestError("tools", f"{name!r} is too long a name for a function") from None
            self.functions.append(Tool(function=function))
            kind = "custom_tool_call" if tool.type == "custom" else "function_call"
            self._calls[name] = {"type": kind, "name": tool.name} | (
                {"namespace": space.name} if space else {}
            )

    def call_of(self, function: str) -> dict[str, str]:
        """The fields that tell the client which of its tools the model has called."""
        return self._calls.get(function, {"type": "function_call", "name": function})

    def choice(self, asked: object) -> ToolChoice:
        match asked:
            case "none" | "auto" | "required":
                return ToolChoice.of(asked)
            case {"type": "function" | "custom", "name": str()}:
                return ToolChoice(mode="required", names=self._named([asked]), once=True)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                return ToolChoice(mode=mode, names=self._named(tools))
        reason = "must be none, auto, required, a function or custom tool by its name, or allowed_tools"
        raise InvalidRequestError("tool_choice", reason)

    def _named(self, tools: list[object]) -> list[str]:
        names, spaces = set[str](), set[str]()
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(space)}:
                    spaces.add(space)
                case {"type": "function" | "custom", "name": str(name), "namespace": str(space)}:
                    names.add(flat_name(space, name))
                case {"type": "function" | "custom", "name": str(name)}:
                    names.add(name)
                case {"type": str(kind)} if kind not in _OFFERED:
                    pass
                case _:
                    raise InvalidRequestError("tool_choice", "each of allowed_tools needs a type and a name")
        return sorted(
            names.union(name for name, call in self._calls.items() if call.get("namespace") in spaces)
        )


def _members(tools: list[ResponseTool]) -> Iterator[tuple[ResponseTool | None, ResponseTool]]:
    """Each tool that the model can call, after its namespace."""
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool, member) for member in tool.tools if member.offered)
        elif tool.offered:
            yield None, tool
