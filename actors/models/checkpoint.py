"""A model's files on this machine, and what they say, without loading torch or the weights."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

_DECODER_ENDINGS = ("ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration")
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_DEFAULT_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


class ModelError(ValueError):
    """This model cannot be served. The message is one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def is_path(model: str) -> bool:
    """Otherwise it is a name on the hub."""
    return model.startswith(("/", ".", "~")) or Path(model).exists()


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path

    @classmethod
    def open(
        cls, model: str, revision: str | None = None, *, weights: bool = True, patience_s: float = 0.0
    ) -> "Checkpoint":
        """Find a folder or a hub model. Only what is missing from the hub's local cache is downloaded.

        An outage of the hub is waited out for `patience_s`.
        """
        folder = Path(model).expanduser()
        if not is_path(model):
            from actors.models import hub

            checkpoint = hub.outlast_outage(partial(cls._from_hub, model, revision, weights), patience_s)
        elif not folder.is_dir():
            raise ModelError(f"{model} is not a folder; give a checkpoint's folder or its name on the hub")
        elif revision:
            raise ModelError(f"revision is for a model on the hub, and {model} is a folder")
        else:
            checkpoint = cls(model, folder.resolve())
        checkpoint._check_supported()
        if weights and (missing := checkpoint._missing_weights()):
            raise ModelError(f"{model} has no {missing[0]}; only safetensors weights can be loaded")
        return checkpoint

    @classmethod
    def _from_hub(cls, model: str, revision: str | None, weights: bool, retry: bool) -> "Checkpoint":
        from actors.models import hub

        folder = (
            None if retry else hub.cached(model, revision)
        )  # A failed try may have fetched only some files.
        if folder is None or (weights and cls(model, folder)._missing_weights()):
            folder = hub.download(model, revision=revision)
        checkpoint = cls(model, folder)
        checkpoint._check_supported()
        if weights and (missing := checkpoint._missing_weights()):
            from actors.models.architecture import Architecture

            Architecture.of(checkpoint)  # It may refuse, before gigabytes are fetched in vain.
            hub.download(model, missing, revision=checkpoint.path.name)
        return checkpoint

    @property
    def config(self) -> dict[str, Any]:
        return self._json("config.json")

    @property
    def weight_files(self) -> list[Path]:
        shards = self._json(_WEIGHTS_INDEX).get("weight_map")
        if not isinstance(shards, dict) or (self.path / _WEIGHTS).is_file():
            return [self.path / _WEIGHTS]
        names = sorted({str(name) for name in shards.values()})
        if any(Path(name).name != name for name in names):
            raise ModelError(f"{_WEIGHTS_INDEX} of {self.name} names files outside its own folder")
        return [self.path / name for name in names]

    @property
    def end_tokens(self) -> frozenset[int]:
        """Chat models often name their end of turn in only one of three places, so all three count."""
        tokens = self._tokenizer_end_tokens()
        for settings in (self.config, self._json("generation_config.json")):
            ids = settings.get("eos_token_id")
            tokens += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in tokens if isinstance(token, int) and token >= 0)

    @property
    def defaults(self) -> dict[str, float]:
        """The generation settings that the authors chose, under the names that requests use."""
        stated = self._json("generation_config.json")
        defaults = {
            ours: stated[theirs]
            for theirs, ours in _DEFAULT_NAMES.items()
            if isinstance(stated.get(theirs), int | float)
        }
        if stated.get("do_sample") is False:
            defaults["temperature"] = 0.0
        return defaults

    def _tokenizer_end_tokens(self) -> list[Any]:
        settings = self._json("tokenizer_config.json")
        end = settings.get("eos_token")
        text = end.get("content") if isinstance(end, dict) else end
        if text is None:
            return []
        if added := settings.get("added_tokens_decoder"):
            return [int(token) for token, entry in added.items() if entry.get("content") == text]
        added = self._json("tokenizer.json").get("added_tokens", [])
        return [entry.get("id") for entry in added if entry.get("content") == text]

    def _missing_weights(self) -> list[str]:
        return [file.name for file in self.weight_files if not file.is_file()]

    def _check_supported(self) -> None:
        config = self.config
        if not config:
            raise ModelError(f"{self.name} has no config.json, so it is not a transformers checkpoint")
        if quantization := config.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise ModelError(
                f"{self.name} is quantized ({method or 'quantization_config'}), which is not supported; "
                "use a checkpoint in bfloat16, float16 or float32"
            )
        stated = config.get("architectures")
        if stated and not (isinstance(stated, list) and str(stated[0]).endswith(_DECODER_ENDINGS)):
            name = stated[0] if isinstance(stated, list) else stated
            raise ModelError(f"{self.name} has the architecture {name}, which is not a text decoder")

    def _json(self, name: str) -> dict[str, Any]:
        """The object in one of the checkpoint's files; empty if there is no such file."""
        try:
            content = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name} of {self.name}: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"cannot read {name} of {self.name}: it is not a JSON object")
        return content
