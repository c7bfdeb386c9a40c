"""The options that hold a reply to a form: OpenAI's `response_format`, and other servers' words for it."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from actors.frontend.json_text import load_json
from actors.frontend.schemas import (
    choice_expression,
    closed,
    grammar_expression,
    json_expression,
    regex_expression,
)
from actors.frontend.structural_tags import StructuralTag, Text
from actors.frontend.validation import Lenient, Options
from actors.requests import InvalidRequestError

_MAX_CHOICES = 2**16
_MAX_JSON_CHARS = 2**20
# Each option, and its name in `structured_outputs`.
_SYNONYMS = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_regex": "regex",
    "regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "grammar": "grammar",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}
_NAMES = ("response_format", "structured_outputs", *_SYNONYMS)
# Where other APIs take a constraint, and where one lands if a client's own keywords are sent as they are.
_STRAY = ("choice", "guided_decoding", "output_format", "response_schema")
_HOLDERS = ("text", "output_config", "extra_body", "sampling_params", "nvext")


class Constraint(NamedTuple):
    field: str
    expression: Callable[[Mapping[str, int]], str]  # The right side of a rule, given the added tokens.


def _from_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_JSON_CHARS:
        raise ValueError("is too large to enforce")
    try:
        return load_json(value)
    except (ValueError, RecursionError):
        raise ValueError("must be an object, or JSON text that holds one") from None


_Schema = Annotated[dict[str, Any], BeforeValidator(_from_text, json_schema_input_type=dict[str, Any] | str)]
_Tag = Annotated[StructuralTag, BeforeValidator(_from_text, json_schema_input_type=StructuralTag | str)]
_Choices = Annotated[list[Text], Field(min_length=1, max_length=_MAX_CHOICES, fail_fast=True)]


class JsonSchema(Lenient):
    definition: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = Field(default=False, strict=False)  # Some clients send "true".

    @model_validator(mode="before")
    @classmethod
    def _wraps_the_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("schema") is None:
            for key in ("type", "properties", "$ref", "enum", "anyOf", "oneOf", "allOf", "parameters"):
                if key in data:
                    raise InvalidRequestError(key, "is not read here; put the schema under `schema`")
        return data


class ResponseFormat(StructuralTag):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text", "json_object", "json_schema", "structural_tag"]  # type: ignore[assignment]
    json_schema: JsonSchema | None = None
    strict: bool = Field(default=False, strict=False)  # Where some clients put it.

    @model_validator(mode="before")
    @classmethod
    def _all_is_read(cls, data: Any) -> Any:
        if isinstance(data, dict):
            kind = data.get("type")
            if kind == "json_schema" and data.get("json_schema") is None:
                raise InvalidRequestError("json_schema", "is needed when the type is json_schema")
            unread = {"schema": "json_schema.schema, with the type json_schema"}
            unread |= dict.fromkeys(_SYNONYMS, "structured_outputs, beside response_format")
            unread["json_schema"] = "the type json_schema"
            if kind == "json_schema":
                del unread["json_schema"]
            if kind != "structural_tag":
                unread |= dict.fromkeys(("format", "structures"), "the type structural_tag")
            for name, instead in unread.items():
                if data.get(name):
                    raise InvalidRequestError(name, f"is not read here; use {instead}")
        return data

    def constraint(self) -> Constraint | None:
        field = "response_format"
        if self.type == "structural_tag":
            return Constraint(field, lambda tokens: self.expression(field, tokens))
        if self.type == "text":
            return None
        wanted = self.json_schema or JsonSchema(schema={"type": "object"})
        strict = wanted.strict or self.strict
        return Constraint(field, lambda _: json_expression(wanted.definition, field, strict=strict))


class StructuredOutputs(Options):
    """vLLM's."""

    json_: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Text | None = None
    choice: _Choices | None = None
    grammar: Text | None = None
    structural_tag: _Tag | None = None
    disable_any_whitespace: bool = False  # There is none to disable, unless `whitespace_pattern` asks for it.
    disable_additional_properties: bool = False
    whitespace_pattern: Text | None = None
    disable_fallback: bool = False  # There is only one backend.

    def constraints(self) -> dict[str, Any]:
        """Those that are set, by name."""
        given = {name: getattr(self, name) for name in ("regex", "choice", "grammar", "structural_tag")}
        given |= {"json": self.json_, "json_object": {"type": "object"} if self.json_object else None}
        return {name: value for name, value in given.items() if value is not None}


class ConstraintOptions(Options):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older names.
    guided_json: _Schema | None = None
    guided_regex: Text | None = None
    guided_choice: _Choices | None = None
    guided_grammar: Text | None = None
    guided_whitespace_pattern: Text | None = None
    structural_tag: _Tag | None = None
    # SGLang's and llama.cpp's.
    json_schema: _Schema | None = None
    regex: Text | None = None
    ebnf: Text | None = None
    grammar: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _none_astray(cls, data: Any) -> Any:
        if isinstance(data, dict):
            unread = {
                key: data[key]
                for key in (*_STRAY, *_HOLDERS, "format")
                if key not in cls.model_fields and key in data
            }
            refuse_constraints(unread, "response_format or structured_outputs")
            # llama.cpp's clients send an empty grammar to mean none.
            return {
                key: value for key, value in data.items() if key not in ("grammar", "ebnf") or value != ""
            }
        return data

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if len(fields := [each.field for each in self._constraints()]) > 1:
            raise InvalidRequestError(fields[1], f"cannot go with {fields[0]}; a reply has one constraint")
        return self

    def constraint(self) -> Constraint | None:
        return next(iter(self._constraints()), None)

    def _constraints(self) -> list[Constraint]:
        nested = self.structured_outputs.constraints()
        given = [(f"structured_outputs.{kind}", kind, value) for kind, value in nested.items()]
        given += [(name, kind, getattr(self, name)) for name, kind in _SYNONYMS.items()]
        found = [self._constraint(field, kind, value) for field, kind, value in given if value is not None]
        if not any(kind.startswith("json") for _, kind, value in given if value is not None):
            self._refuse_json_options()
        return [*filter(None, [self.response_format.constraint()]), *found]

    def _refuse_json_options(self) -> None:
        nested = self.structured_outputs
        for field, value in (
            ("guided_whitespace_pattern", self.guided_whitespace_pattern),
            ("structured_outputs.whitespace_pattern", nested.whitespace_pattern),
            ("structured_outputs.disable_additional_properties", nested.disable_additional_properties),
        ):
            if value:
                raise InvalidRequestError(field, "needs a schema in structured_outputs.json")

    def _constraint(self, field: str, kind: str, value: Any) -> Constraint:
        def expression(added_tokens: Mapping[str, int]) -> str:
            match kind:
                case "regex":
                    return regex_expression(value)
                case "choice":
                    return choice_expression(value)
                case "grammar":
                    return grammar_expression(value, field)
                case "structural_tag":
                    return StructuralTag.expression(value, field, added_tokens)
            nested = self.structured_outputs
            whitespace = nested.whitespace_pattern or self.guided_whitespace_pattern
            try:
                schema = closed(value) if nested.disable_additional_properties else value
                return json_expression(schema, field, strict=True, whitespace=whitespace)
            except RecursionError:
                raise InvalidRequestError(field, "is nested too deeply") from None

        return Constraint(field, expression)


def refuse_constraints(body: Mapping[str, Any], instead: str) -> None:
    """For a body that reads no constraint but `instead`, so that none is silently ignored."""
    places = [(name, body.get(name)) for name in (*_NAMES, *_STRAY)]
    if body.get("format") == "json" or isinstance(body.get("format"), dict):  # Ollama's.
        places.append(("format", True))
    for holder in _HOLDERS:
        if isinstance(inner := body.get(holder), dict):
            places += [(f"{holder}.{name}", inner.get(name)) for name in (*_NAMES, "format")]
    for place, value in places:
        if value and value != {"type": "text"} and place != instead:
            raise InvalidRequestError(place, f"is not read here; use {instead}")
