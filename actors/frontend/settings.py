"""The settings that decide how a chat becomes a prompt, and how a reply is read."""

import os
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from actors.frontend.formats.table import FORMAT_NAMES
from kvcache.config import Settings

# transformers takes a template's variables in the same keywords as its own arguments, such as the template.
RESERVED_VARIABLES = frozenset(
    """add_generation_prompt chat_template continue_final_message conversation conversations documents
    max_length messages padding return_assistant_tokens_mask return_dict return_tensors
    sanitize_control_tokens self tokenize tokenizer_kwargs tools truncation""".split()  # noqa: SIM905
)


class ChatSettings(Settings):
    # Given as a file or as text, and kept as text, so that no other process or node needs the file.
    chat_template: str | None = Field(default=None, repr=False)
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 - Defaults, which a request's own override.
    tool_call_format: str = "auto"
    stop_in_thinking: bool = True  # False: stop strings end the answer only.

    @field_validator("chat_template", mode="before")
    @classmethod
    def _read(cls, given: object) -> object:
        if not isinstance(given, str | os.PathLike) or (isinstance(given, str) and "{{" in given):
            return given
        try:
            text = Path(given).expanduser().read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ValueError(f"cannot read {given}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"cannot read {given}; save it as UTF-8 text") from None
        if "{{" not in text:
            raise ValueError(f"{given} is not a Jinja template in UTF-8: it has no {{{{ expression }}}}")
        return text

    @field_validator("tool_call_format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        if name not in ("auto", *FORMAT_NAMES):
            raise ValueError(f"must be auto or one of {', '.join(FORMAT_NAMES)}")
        return name

    @field_validator("chat_template_kwargs")
    @classmethod
    def _not_reserved(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES.intersection(variables):
            raise ValueError(f"{min(reserved)} cannot be set here")
        return variables
