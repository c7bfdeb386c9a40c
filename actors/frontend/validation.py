"""The base of every model that validates a request."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from actors.requests import InvalidRequestError


class Options(BaseModel):
    """Strict about types. A null is the same as leaving the field out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as invalid:
            error = invalid.errors(include_url=False, include_input=False)[0]
        cause = error.get("ctx", {}).get("error")
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        if isinstance(cause, InvalidRequestError):
            raise InvalidRequestError(f"{path}.{cause.field}".lstrip("."), cause.reason)
        reason = "unknown option" if error["type"] == "extra_forbidden" else str(cause or error["msg"])
        raise InvalidRequestError(path.lstrip(".") or "body", reason)


class Lenient(Options):
    """An object of another vendor's API, to which that vendor may add fields."""

    model_config = ConfigDict(extra="ignore")
