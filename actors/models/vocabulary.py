"""A checkpoint's tokenizer, as transformers builds it from whichever files there are."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import TokenizersBackend


def load_tokenizer(checkpoint: Path) -> "TokenizersBackend":
    from transformers import AutoTokenizer, TokenizersBackend  # Seconds to import.

    tokenizer = AutoTokenizer.from_pretrained(checkpoint, local_files_only=True, trust_remote_code=False)
    if not isinstance(tokenizer, TokenizersBackend):
        raise ValueError(f"{checkpoint} has no tokenizer that the tokenizers library can run")
    return tokenizer
