"""Structural tags: text in which some parts, such as calls of tools, have a form."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from actors.frontend.schemas import grammar_expression, json_expression, regex_expression
from actors.frontend.validation import Options
from actors.requests import InvalidRequestError

_MAX_ITEMS = 1024
_MAX_TRIGGERS = 64
_TOKEN_LIKE = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")

Text = Annotated[str, Field(max_length=2**19)]
_Triggers = Annotated[list[Annotated[Text, Field(min_length=1)]], Field(max_length=_MAX_TRIGGERS)]


class _Constant(Options):
    type: Literal["const_string"]
    value: Text


class _Json(Options):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] | Literal[True]
    style: Literal["json"] = "json"


class _Regex(Options):
    type: Literal["regex"]
    pattern: Text


class _Grammar(Options):
    type: Literal["grammar"]
    grammar: Text


class _AnyText(Options):
    type: Literal["any_text"]
    excludes: _Triggers = Field(default=[])


class _Group(Options):
    type: Literal["sequence", "or"]
    elements: list["_Format"] = Field(min_length=1, max_length=_MAX_ITEMS, fail_fast=True)


class _Tag(Options):
    type: Literal["tag"] = "tag"
    begin: Text
    content: "_Format"
    end: Text


class _Tags(Options):
    tags: list[_Tag] = Field(min_length=1, max_length=_MAX_ITEMS, fail_fast=True)
    at_least_one: bool = False
    stop_after_first: bool = False


class _Triggered(_Tags):
    type: Literal["triggered_tags"]
    triggers: _Triggers


class _Separated(_Tags):
    type: Literal["tags_with_separator"]
    separator: Text


_Format = Annotated[
    _Constant | _Json | _Regex | _Grammar | _AnyText | _Group | _Tag | _Triggered | _Separated,
    Field(discriminator="type"),
]


class _Structure(Options):
    begin: Text
    definition: dict[str, Any] = Field(default={}, alias="schema")
    end: Text

    def as_tag(self) -> _Tag:
        content = _Json(type="json_schema", json_schema=self.definition)
        return _Tag(begin=self.begin, content=content, end=self.end)


class StructuralTag(Options):
    """Has a `format`, or in the older form `structures` and `triggers`."""

    type: Literal["structural_tag"] = "structural_tag"
    format: _Format | None = None
    structures: list[_Structure] = Field(default=[], max_length=_MAX_ITEMS, fail_fast=True)
    triggers: _Triggers = Field(default=[])

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        older = self.structures or self.triggers
        if self.type == "structural_tag" and (older if self.format else not self.structures):
            raise InvalidRequestError("format", "is needed, or else structures and triggers, but not both")
        return self

    def expression(self, field: str, added_tokens: Mapping[str, int]) -> str:
        whole = self.format or _Triggered(
            type="triggered_tags", triggers=self.triggers, tags=[each.as_tag() for each in self.structures]
        )
        writer = _Writer(field, added_tokens)
        return "\n".join(["%lark {", f"start: {writer.write(whole)}", *writer.rules, "}"])


class _Writer:
    def __init__(self, field: str, added_tokens: Mapping[str, int]) -> None:
        self._field = field
        self._added_tokens = added_tokens
        self.rules = ["TEXT: /(?s:.*)/"]

    def write(self, form: _Format) -> str:
        """The name of its rule."""
        return self._rule(self._expression(form))

    def _expression(self, form: _Format) -> str:
        match form:
            case _Constant():
                return self._literal(form.value)
            case _Json():
                schema = {} if form.json_schema is True else form.json_schema
                return json_expression(schema, self._field, strict=True)
            case _Regex():
                return regex_expression(form.pattern)
            case _Grammar():
                return grammar_expression(form.grammar, self._field)
            case _AnyText():
                return self._text_without(form.excludes)
            case _Group(type="or"):
                return " | ".join(map(self.write, form.elements))
            case _Group():
                return self._sequence(form.elements)
            case _Tag():
                return self._tag(form, form.begin)
            case _Triggered():
                return self._triggered(form)
            case _Separated():
                tag = self._rule(" | ".join(map(self.write, form.tags)))
                more = "" if form.stop_after_first else f" ({self._literal(form.separator)} {tag})*"
                return tag + more if form.at_least_one else f"({tag}{more})?"

    def _sequence(self, elements: list[_Format]) -> str:
        """Free text ends at the fixed text that follows it."""
        parts, rest = [], elements[::-1]
        while rest:
            match rest.pop(), rest[-1] if rest else None:
                case _AnyText() as text, _Constant(value=end) if end:
                    parts.append(self._up_to(self._text_without(text.excludes), end))
                    rest.pop()
                case _AnyText() as text, _Tag() as tag if tag.begin:
                    parts += [self._up_to(self._text_without(text.excludes), tag.begin), self._tag(tag, "")]
                    rest.pop()
                case _AnyText(), following if following:
                    raise InvalidRequestError(self._field, "any_text must be followed by a string or a tag")
                case element, _:
                    parts.append(self.write(element))
        return " ".join(parts)

    def _tag(self, tag: _Tag, begin: str) -> str:
        end = _Constant(type="const_string", value=tag.end)
        inside = tag.content.elements if tag.content.type == "sequence" else [tag.content]
        return f"{self._literal(begin)} {self._sequence([*inside, end] if tag.end else inside)}"

    def _triggered(self, form: _Triggered) -> str:
        first, later = [], []
        for tag in form.tags:
            triggers = [each for each in form.triggers if tag.begin.startswith(each)]
            if len(triggers) != 1:
                raise InvalidRequestError(
                    self._field, f"{tag.begin[:100]!r} must start with exactly one trigger"
                )
            head = triggers[0]
            if (token := _TOKEN_LIKE.match(tag.begin)) and token[0] in self._added_tokens:
                head = max(head, token[0], key=len)  # A token cannot be cut in two.
            rest = self._rule(self._tag(tag, tag.begin.removeprefix(head)))
            first.append(f"{self._literal(head)} {rest}")
            later.append(f"{self._up_to('TEXT', head)} {rest}")
        opening, following = self._rule(" | ".join(first)), self._rule(" | ".join(later))
        if form.stop_after_first:
            return opening if form.at_least_one else f"{following} | TEXT"
        return f"{opening if form.at_least_one else ''} {following}* TEXT"

    def _up_to(self, text: str, end: str) -> str:
        first, *rest = self._pieces(end)
        if first.startswith("<"):
            return " ".join([text, first, *rest])
        return " ".join([self._rule(f"{text} {first}", "[lazy]"), *rest])

    def _text_without(self, excluded: list[str]) -> str:
        if not excluded:
            return "TEXT"
        name = f"TEXT_{len(self.rules)}"
        self.rules.append(f"{name}: TEXT & ~(TEXT ({' | '.join(map(json.dumps, excluded))}) TEXT)")
        return name

    def _literal(self, text: str) -> str:
        return " ".join(self._pieces(text)) or '""'

    def _pieces(self, text: str) -> list[str]:
        """To llguidance, a tag that has a token of its own is not text."""
        pieces, start = [], 0
        for found in _TOKEN_LIKE.finditer(text):
            if found[0] in self._added_tokens:
                pieces += [json.dumps(text[start : found.start()]), f"<[{self._added_tokens[found[0]]}]>"]
                start = found.end()
        return [piece for piece in [*pieces, json.dumps(text[start:])] if piece != '""']

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"part_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {expression}")
        return name
