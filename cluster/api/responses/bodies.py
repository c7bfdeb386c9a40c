"""The request, and the chat and options that it amounts to."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from actors.frontend.constraints import ResponseFormat
from actors.frontend.messages import Chat, Message, TextPart
from actors.frontend.options import Lenient
from actors.requests import InvalidRequestError
from cluster.api.generation import GenerationBody
from cluster.api.responses.items import Item, as_messages
from cluster.api.responses.tools import ResponseTool, Toolbox

# Fields of other routes, each with the values at which it would change nothing.
_ELSEWHERE: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "use_beam_search": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
}


def _as_items(given: object) -> object:
    if not isinstance(given, str | list):
        raise ValueError("must be text or a list of items")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.definition is None:
            raise InvalidRequestError("schema", "is needed when the type is json_schema")
        return self

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextOptions(Lenient):
    format: TextFormat = TextFormat()


class Reasoning(Lenient):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponseBody(GenerationBody):
    unsupported = GenerationBody.unsupported | {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        "moderation": (),
        "truncation": ("disabled",),
        "echo": (False,),
        "chat_template": (),
    }

    input: Annotated[
        list[Item], Field(fail_fast=True), BeforeValidator(_as_items, json_schema_input_type=str | list[Item])
    ] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[ResponseTool] = Field(default=[], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_tokens: int | None = Field(default=None, ge=1)
    max_output_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    include: list[str] = Field(default=[], fail_fast=True)
    metadata: dict[str, str] = Field(default={}, max_length=16)
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _one_plain_choice(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in _ELSEWHERE.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise InvalidRequestError(name, "is not supported here; use /v1/chat/completions")
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError("include", "logprobs are not supported here; use /v1/chat/completions")
        if self.text.format.type != "text" and (other := self.constraint()):
            raise InvalidRequestError(other.field, "cannot go with text.format")
        self.input = [item for item in self.input if not item.hosted]
        if not (self.input or self.previous_response_id):
            raise InvalidRequestError("input", "must not be empty")
        return self

    def as_chat(self, items: list[Item], toolbox: Toolbox) -> Chat:
        system = [TextPart(type="text", text=self.instructions)] if self.instructions else []
        return Chat.parse(
            {
                "messages": [
                    *(Message(role="system", content=[part]) for part in system),
                    *as_messages(items),
                ],
                "chat_template_kwargs": self.chat_template_kwargs,
                "reasoning_effort": self.reasoning.effort,
                "tools": toolbox.functions,
                "tool_choice": toolbox.choice(self.tool_choice),
                "parallel_tool_calls": self.parallel_tool_calls,
            }
        )

    def as_generation(self) -> GenerationBody:
        """With the options that this route spells its own way under their common names."""
        common: dict[str, Any] = {"max_tokens": self.max_output_tokens or self.max_tokens, "logprobs": None}
        if (wanted := self.text.format).type != "text":
            schema = wanted.as_json() if wanted.type == "json_schema" else None
            common["response_format"] = ResponseFormat.parse({"type": wanted.type, "json_schema": schema})
        return self.model_copy(update=common)

    def own_name(self, field: str) -> str:
        """This API's name for a field of a chat."""
        if field.startswith("messages"):
            return "input"
        if field.startswith("response_format") and self.text.format.type != "text":
            return "text.format"
        return "max_output_tokens" if field == "max_tokens" and self.max_output_tokens else field

    def echoed(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        plain = (
            "instructions", "previous_response_id", "tool_choice", "parallel_tool_calls", "max_output_tokens",
            "temperature", "top_p", "metadata", "prompt_cache_key", "prompt_cache_retention",
        )  # fmt: skip
        return {name: getattr(self, name) for name in plain} | {
            "tools": [tool.as_json() for tool in self.tools if tool.offered],
            "text": {"format": self.text.format.as_json()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "background": False,
        }
