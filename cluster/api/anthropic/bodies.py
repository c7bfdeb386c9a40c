"""The requests, and the chats and options that they amount to."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from actors.frontend.constraints import refuse_constraints
from actors.frontend.messages import Chat, DeferredTool, Message, TextPart, as_parts
from actors.frontend.options import CacheControl, CacheOptions, GenerateOptions, Lenient
from actors.frontend.tools import Function, Tool, ToolChoice, ToolName
from actors.requests import InvalidRequestError
from cluster.api.anthropic.blocks import Block, as_text
from cluster.api.endpoint import Body

Texts = Annotated[
    list[TextPart],
    Field(fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[TextPart]),
]

_ROLES = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}
_TEXTS = ("text", "document", "search_result", "tool_reference")


class AnthropicMessage(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(fail_fast=True),
        BeforeValidator(as_parts, json_schema_input_type=str | list[Block]),
    ]

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for index, block in enumerate(self.content):
            if _ROLES.get(block.type, self.role) != self.role:
                raise InvalidRequestError(f"content[{index}].type", f"is not for the role {self.role}")
            if not block.is_readable:
                reason = "only text and plain-text documents are supported, except in a tool's result"
                raise InvalidRequestError(f"content[{index}].type", reason)
        return self

    def as_messages(self, unloaded: dict[str, Tool]) -> list[Message]:
        """Each result of a tool is a message of its own, ahead of the turn's text."""
        results = [block.as_result(unloaded) for block in self._blocks("tool_result")]
        texts, calls = self._blocks(*_TEXTS), self._blocks("tool_use")
        if results and not texts:
            return results
        markers = [call.cache_control for call in calls if call.cache_control]
        message = Message(
            role=self.role,
            content=as_text(texts, unloaded),
            reasoning_content="\n".join(block.thinking for block in self._blocks("thinking")),
            tool_calls=[call.as_call() for call in calls],
            cache_control=markers[-1] if markers else None,
        )
        return [*results, message]

    def _blocks(self, *kinds: str) -> list[Block]:
        return [block for block in self.content if block.type in kinds]


class CustomTool(Lenient):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False
    cache_control: CacheControl | None = None

    def as_tool(self) -> Tool:
        function = Function(
            name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict
        )
        kind = DeferredTool if self.defer_loading else Tool
        return kind(function=function, cache_control=self.cache_control)


class ToolUse(Lenient):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice(mode="required", names=[self.name], once=True)
        mode: Any = "required" if self.type == "any" else self.type
        return ToolChoice(mode=mode, once=self.disable_parallel_tool_use)


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Lenient):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    """All that shapes the prompt."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "container": (),
        "mcp_servers": ([],),
        "output_format": (),
    }

    messages: list[AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: Texts = Field(default=[])
    tools: list[CustomTool] = Field(default=[], fail_fast=True)
    tool_choice: ToolUse = ToolUse(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    cache_control: CacheControl | None = None

    def as_chat(self) -> Chat:
        tools = [tool.as_tool() for tool in self.tools]
        unloaded: dict[str, Tool] = {t.function.name: t for t in tools if isinstance(t, DeferredTool)}
        if self.tools and all(tool.defer_loading for tool in self.tools):
            raise InvalidRequestError("tools", "all have defer_loading, so the model could find none of them")
        has_system = any(part.text for part in self.system)
        messages = [Message(role="system", content=self.system)] if has_system else []
        messages += [message for turn in self.messages for message in turn.as_messages(unloaded)]
        last = messages[-1]
        last.cache_control = self.cache_control or last.cache_control
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Chat.parse(
            {
                "messages": messages,
                "continue_final_message": last.role == "assistant" and not last.tool_calls,
                "chat_template_kwargs": thinks,
                "reasoning_effort": self.output_config.effort,
                "tools": tools,
                "tool_choice": self.tool_choice.as_choice(),
            }
        )


class _Options(GenerateOptions):
    may_only_read = True


class MessagesBody(CacheOptions, CountTokensBody):
    model_config = ConfigDict(extra="ignore")

    max_tokens: int = Field(ge=0)
    stop_sequences: list[Annotated[str, Field(min_length=1)]] = Field(default=[], fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _no_other_constraint(cls, body: dict[str, Any]) -> dict[str, Any]:
        refuse_constraints(body, "output_config.format")
        return body

    def as_options(self, room_tokens: int) -> GenerateOptions:
        """This API cuts a reply off at the end of the context, where OpenAI's refuses the request."""
        shared = (*CacheOptions.model_fields, "temperature", "top_p", "top_k", "seed")
        options = {name: getattr(self, name) for name in shared}
        options |= {"max_tokens": min(self.max_tokens, max(1, room_tokens)), "stop": self.stop_sequences}
        if self.thinking and self.thinking.type != "disabled":
            options["thinking_token_budget"] = self.thinking.budget_tokens
        if wanted := self.output_config.format:
            schema = {"schema": wanted.definition, "strict": True}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        return _Options.parse(options)
