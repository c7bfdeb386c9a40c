"""Tools in OpenAI's form, and how to show them to a model whose chat template has no place for them."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from actors.frontend.formats.table import Format
from actors.frontend.formats.writing import write_calls
from actors.frontend.json_text import load_json
from actors.frontend.options import CacheControl, Lenient
from actors.requests import InvalidRequestError

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

_INSTRUCTIONS = "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n{call}"
_EXAMPLE = {
    "id": "a1b2c3d4e",
    "function": {"name": "the function's name", "arguments": {"a parameter": "its value"}},
}

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class InputGrammar(Lenient):
    syntax: Literal["lark", "regex"]
    definition: str = Field(min_length=1)  # A constrained string must also be valid Unicode.


class Function(Lenient):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    input_grammar: InputGrammar | None = None  # Of a custom tool, whose one parameter is the text `input`.


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function
    cache_control: CacheControl | None = None

    def for_template(self) -> dict[str, Any]:
        function = self.function.model_dump(
            exclude={"strict", "parameters", "input_grammar"}, exclude_none=True
        )
        parameters = self.function.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": function | {"parameters": parameters}}


class ToolChoice(Lenient):
    """All of OpenAI's ways to write it, as one."""

    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None  # The tools that may be called, if not all.
    once: bool = False

    @classmethod
    def of(cls, choice: object) -> "ToolChoice":
        match choice:
            case ToolChoice():
                return choice
            case "none" | "auto" | "required":
                return cls.model_validate({"mode": choice})
            case {"type": "function", "function": {"name": str(name)}}:
                return cls(mode="required", names=[name], once=True)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
            }:
                return cls(mode=mode, names=list(map(_name_of, tools)))
        raise ValueError("must be none, auto, required, a named function, or allowed_tools")


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError("each of allowed_tools must name a function")


class CalledFunction(Lenient):
    name: str
    arguments: dict[str, Any] | str = Field(default={})

    @field_validator("arguments", mode="before")
    @classmethod
    def _one_error(cls, arguments: object) -> object:
        if not isinstance(arguments, str | dict):
            raise ValueError("must be JSON text")
        return arguments

    def unparsed_values(self) -> int:
        """At most how many values parsing the arguments would make."""
        return sum(map(self.arguments.count, "[{,")) if isinstance(self.arguments, str) else 0

    def parsed(self) -> dict[str, Any] | str:
        """Templates want an object. Text that is none, such as a call that was cut short, stays text."""
        value = json_object(self.arguments or "{}") if isinstance(self.arguments, str) else None
        return self.arguments if value is None else value


class PastCall(Lenient):
    """A tool call in an earlier message."""

    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _of_a_function(cls, call: Any) -> Any:
        if isinstance(call, dict) and call.get("type") not in (None, "function"):
            raise InvalidRequestError("type", "only calls of functions are supported")
        return call

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.parsed()}
        return {"id": self.id, "type": "function", "function": function}


def json_object(text: str) -> dict[str, Any] | None:
    try:
        value = load_json(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def spelled_out(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], form: Format
) -> list[dict[str, Any]]:
    """The same chat in plain messages, with tools, calls and results as text."""
    plain: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # They become one message, since some templates insist that roles alternate.
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            calls = write_calls(form, message["tool_calls"]) if "tool_calls" in message else ""
            plain.append(message | {"content": form.lead.join(filter(None, [message["content"], calls]))})
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed, call=write_calls(form, [_EXAMPLE]))
    if plain[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *plain]
    return [plain[0] | {"content": f"{instructions}\n\n{plain[0]['content']}"}, *plain[1:]]
