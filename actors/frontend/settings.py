"""The settings that decide how a chat becomes a prompt, and how a reply is read."""

from pathlib import Path
from typing import Any

from kvcache.config import Settings


class ChatSettings(Settings):
    chat_template: Path | None = None  # A file, in place of the checkpoint's own.
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 - Defaults, which a request's own override.
    tool_call_format: str = "auto"
    stop_in_thinking: bool = True  # False: stop strings end the answer only.
