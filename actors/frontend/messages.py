"""Chat messages in OpenAI's form, and their way through a chat template."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from actors.frontend.history import fitted
from actors.frontend.model_format import model_format
from actors.frontend.options import CacheBreakpoint, CacheControl, Lenient, Options
from actors.frontend.settings import RESERVED_VARIABLES
from actors.frontend.tokenizer import Tokenizer
from actors.frontend.tools import PastCall, Tool, ToolChoice
from actors.frontend.traits import Traits
from actors.requests import InvalidRequestError

_MAX_ARGUMENT_VALUES = 2**18  # They are JSON within JSON, which the limits on a body do not see.
_IMAGE_PARTS = ("image_url", "image", "input_image")
IMAGE_PLACEHOLDER, FILE_PLACEHOLDER = "[image omitted]", "[file omitted]"


_ChoiceOfTools = Annotated[
    ToolChoice,
    PlainValidator(
        ToolChoice.of, json_schema_input_type=Literal["none", "auto", "required"] | dict[str, Any]
    ),
]


def as_parts(content: object) -> object:
    if not isinstance(content, str | list | None):
        raise ValueError("must be text or a list of content parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Lenient):
    type: Literal["text"]
    text: str
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: CacheBreakpoint | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        if isinstance(kind, str) and kind != "text":
            raise InvalidRequestError("type", f"only text is supported, not {kind[:40]!r}")
        return part


def _without_image(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS:
        return part | {"type": "text", "text": IMAGE_PLACEHOLDER}
    return part


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | None = Field(default=None, fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # The same, under vLLM's newer name.
    tool_calls: list[PastCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    cache_control: CacheControl | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return as_parts(content)

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, message: Any) -> Any:
        for field in ("function_call", "audio"):
            if isinstance(message, dict) and message.get(field):
                raise InvalidRequestError(field, "is not supported")
        return message

    @model_validator(mode="before")
    @classmethod
    def _without_images_from_tools(cls, message: Any) -> Any:
        """An agent cannot help what a tool returns, and a refusal would end its run."""
        match message:
            case {"role": "tool", "content": list(parts)}:
                return message | {"content": list(map(_without_image, parts))}
        return message

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("content", f"a {self.role} message needs it")
        return self

    def for_template(self) -> dict[str, Any]:
        content = "\n".join(part.text for part in self.content or ())
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": self.role, "content": content} | {
            key: value for key, value in optional.items() if value
        }


class DeferredTool(Tool):
    """It may be called, and is not listed in the prompt. A message brings its definition when needed."""


class Chat(Options):
    """The fields of a request that decide how its messages become a prompt."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    add_generation_prompt: bool | None = None  # Unless the final message is continued.
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: str | None = None
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: _ChoiceOfTools = Field(default_factory=lambda: ToolChoice(mode="auto"))
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError("continue_final_message", "cannot go with add_generation_prompt")
        if reserved := RESERVED_VARIABLES.intersection(self.chat_template_kwargs):
            raise InvalidRequestError("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        calls = (call.function for message in self.messages for call in message.tool_calls)
        if sum(call.unparsed_values() for call in calls) > _MAX_ARGUMENT_VALUES:
            raise InvalidRequestError("messages", f"tool calls hold over {_MAX_ARGUMENT_VALUES} values")
        return self

    @model_validator(mode="after")
    def _chosen_tools_exist(self) -> Self:
        names, choice = {tool.function.name for tool in self.tools}, self.tool_choice
        if len(names) < len(self.tools):
            raise InvalidRequestError("tools", "two have the same name")
        if unknown := set(choice.names or ()) - names:
            raise InvalidRequestError("tool_choice", f"{min(unknown)[:128]!r} is not among the tools")
        if choice.mode == "required" and (not names or choice.names == []):
            raise InvalidRequestError("tool_choice", "requires a call, and there is no tool to call")
        return self

    def render(self, tokenizer: Tokenizer) -> str:
        tools = [tool.for_template() for tool in self.tools if not isinstance(tool, DeferredTool)]
        traits = tokenizer.traits(with_tools=bool(tools))
        turns = [message.for_template() for message in self.messages]
        messages, tools = fitted(turns, tools, traits, model_format(tokenizer).format)
        return tokenizer.render_chat(
            messages,
            tools=tools,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            variables=self._variables(traits),
        )

    def _variables(self, traits: Traits) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = traits.effort(self.reasoning_effort)
        if self.reasoning_effort == "none":
            variables["enable_thinking"] = False
        variables |= self.chat_template_kwargs
        if "enable_thinking" in variables:
            variables.setdefault(traits.thinking_switch, variables["enable_thinking"])
        return variables
