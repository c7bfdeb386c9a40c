"""A model's files on this machine, and what they say, without loading torch or the weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.models.errors import ModelError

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


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path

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

    def missing_weights(self) -> list[str]:
        return [file.name for file in self.weight_files if not file.is_file()]

    def check_supported(self) -> None:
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
