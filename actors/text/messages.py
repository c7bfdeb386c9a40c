"""Chat messages in OpenAI's form, and their way through a chat template."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from actors.options import Options
from actors.requests import InvalidRequestError
from actors.text.tokenizer import Tokenizer

# transformers takes a template's variables in the same keywords as its own arguments, such as the template.
_RESERVED_VARIABLES = frozenset(
    """add_generation_prompt chat_template continue_final_message conversation conversations documents
    max_length messages padding return_assistant_tokens_mask return_dict return_tensors
    sanitize_control_tokens self tokenize tokenizer_kwargs tools truncation""".split()  # noqa: SIM905
)


class TextPart(Options):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        if isinstance(kind, str) and kind != "text":
            raise InvalidRequestError("type", f"only text is supported, not {kind[:40]!r}")
        return part


class Message(Options):
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | None = Field(default=None, fail_fast=True)
    name: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("must be text or a list of content parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="before")
    @classmethod
    def _no_tool_calls(cls, message: Any) -> Any:
        for field in ("tool_calls", "function_call", "audio"):
            if isinstance(message, dict) and message.get(field):
                raise InvalidRequestError(field, "is not supported")
        return message

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("content", f"a {self.role} message needs it")
        return self

    def for_template(self, knows_developer: bool) -> dict[str, str]:
        role = "system" if self.role == "developer" and not knows_developer else self.role
        content = "\n".join(part.text for part in self.content or ())
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class Chat(Options):
    """The fields of a request that decide how its messages become a prompt."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    add_generation_prompt: bool | None = None  # Unless the final message is continued.
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError("continue_final_message", "cannot go with add_generation_prompt")
        if reserved := _RESERVED_VARIABLES.intersection(self.chat_template_kwargs):
            raise InvalidRequestError("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        return self

    def render(self, tokenizer: Tokenizer) -> str:
        knows_developer = "developer" in (tokenizer.chat_template or "")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return tokenizer.render_chat(
            [message.for_template(knows_developer) for message in self.messages],
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            variables=effort | self.chat_template_kwargs,
        )
