"""Files from the Hugging Face hub, by way of its local cache."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from actors.models.checkpoint import ModelError

# Everything but the weights. Repositories often hold the same weights again in other formats.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)


def cached(model: str, revision: str | None = None) -> Path | None:
    """The model's folder in the cache, if its small files are there. The hub is not contacted."""
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except errors.HFValidationError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # Another program, or a download that was interrupted, may have fetched only some.
    has_vocabulary = (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
    return folder if has_vocabulary and (folder / "tokenizer_config.json").exists() else None


def download(model: str, files: Sequence[str] = _SMALL_FILES, revision: str | None = None) -> Path:
    """Fetch files with a progress bar, and return their folder."""
    try:
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=list(files)))
    except errors.HFValidationError:
        raise ModelError(f"{model!r} is neither a folder nor a hub name such as owner/model") from None
    except errors.GatedRepoError:
        raise ModelError(f"{model} is gated; accept its terms on the hub and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{model} is neither a folder nor a model on the hub; "
            "check the name, or set HF_TOKEN if it is private"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise ModelError(
            f"{model} is not a folder, is not in the local cache, and could not be fetched from the hub; "
            "check the name and the network"
        ) from None
    except Exception as error:  # The hub's client lets through its HTTP library's errors, and the disk's.
        raise ModelError(f"cannot download {model}: {error}") from error
