"""The grammar of a tool's arguments, in a format's own syntax.

llguidance enforces schemas on JSON only. Where tags or Gemma's syntax cannot be held to all of a schema, the
arguments are a JSON object inside the format's call, which the parser reads as well.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from actors.frontend.formats.arguments import GEMMA_KEY
from actors.frontend.formats.lark import ANY_TEXT, Rules, literal
from actors.frontend.formats.reader import KEY
from actors.frontend.formats.table import GEMMA_QUOTE, Format, Tags
from actors.frontend.formats.value_types import allowed_types, referred
from actors.frontend.schemas import grammar_expression, json_expression, regex_expression
from actors.frontend.tools import NO_PARAMETERS, Function, InputGrammar

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"$schema", "$comment", "title", "description", "default", "examples", "deprecated", *_DEFINITIONS}
_MAX_STEPS = 2**12  # References may form a circle, or double at each level.
_MAX_DEPTH = 16
_MAX_LENGTH = 2**31 - 1  # That a regex can count to.
_MAX_COPIED_CHARS = 2**14  # Each property gets a copy of the definitions that it refers to.
_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')


class _NeedsJsonError(Exception):
    pass


def enforces_input(form: Format, tool: Function) -> bool:
    """A Lark grammar cannot be applied to text that is escaped as a JSON string."""
    return tool.input_grammar is not None and (
        form.arguments != "json" or tool.input_grammar.syntax == "regex"
    )


def arguments_rule(rules: Rules, form: Format, tool: Function) -> str:
    schema = (tool.parameters or NO_PARAMETERS) | {"type": "object"}
    grammar, field = tool.input_grammar, f"tools[{tool.name}]"
    if grammar and form.arguments != "json":
        return _input(rules, form, grammar, field)
    if grammar and grammar.syntax == "regex":
        text = {"type": "string", "pattern": f"^(?:{grammar.definition})$"}
        schema = NO_PARAMETERS | {"properties": {"input": text}, "required": ["input"]}
    if form.arguments != "json":
        values = _Values(rules, tool, schema)
        try:
            return values.tagged(form.arguments) if isinstance(form.arguments, Tags) else values.gemma(schema)
        except _NeedsJsonError:
            pass
    return rules.rule(json_expression(schema, field, strict=tool.strict or enforces_input(form, tool)))


def _input(rules: Rules, form: Format, grammar: InputGrammar, field: str) -> str:
    if isinstance(tags := form.arguments, Tags):
        head, closer, rest = _head(tags, "input", is_string=True), *_tail(tags)
    else:
        head, closer, rest = "{input:" + GEMMA_QUOTE, GEMMA_QUOTE, "}"
    if grammar.syntax == "regex":
        text = rules.up_to(closer, regex_expression(grammar.definition))
    else:
        nested = rules.rule(grammar_expression(grammar.definition, field))
        text = f"{nested} {rules.markup(closer)}"
    return f"{rules.markup(head)} {text} {rules.markup(rest)}"


def _head(tags: Tags, key: str, *, is_string: bool) -> str:
    return tags.head.replace("$string", json.dumps(is_string)).replace("$key", key)


def _tail(tags: Tags) -> tuple[str, str]:
    closer = tags.tail.rstrip()
    return closer, tags.tail.removeprefix(closer)


class _Values:
    def __init__(self, rules: Rules, tool: Function, root: Schema) -> None:
        self._rules = rules
        self._tool = tool
        self._root = root
        self._steps = 0
        self._key = ""  # Of the property at hand, for errors.

    def tagged(self, tags: Tags) -> str:
        members = []
        for key, schema, required in _members(self._root):
            if not KEY.fullmatch(key) or key != key.strip():
                raise _NeedsJsonError
            self._key = key
            cases = list(self._cases(schema))
            types = allowed_types(schema, self._root)
            if "string" in types and types - {"string", "null"}:  # Its text would not show its type.
                raise _NeedsJsonError
            member = self._rules.rule(" | ".join(self._tagged(tags, key, case) for case in cases))
            members.append(member if required else f"{member}?")
        return " ".join(members)

    def _tagged(self, tags: Tags, key: str, schema: Schema) -> str:
        markup, types = self._rules.markup, allowed_types(schema, self._root)
        closer, rest = _tail(tags)
        is_string = not types or "string" in types
        if is_string:
            value = self._string(schema, closer)
        elif tags.python_scalars and _keywords(schema) == {"type"} and types in ({"boolean"}, {"null"}):
            value = ('"None" ' if types == {"null"} else '("True" | "False") ') + markup(closer)
        else:
            value = f"{self._json(schema)} {markup(closer)}"
        return f"{markup(_head(tags, key, is_string=is_string))} {value} {markup(rest)}"

    def gemma(self, schema: object, depth: int = 0) -> str:
        return self._rules.rule(
            " | ".join(self._gemma(case, depth + 1) for case in self._cases(schema, depth))
        )

    def _gemma(self, schema: Schema, depth: int) -> str:
        types = allowed_types(schema, self._root)
        if types == {"string"}:
            return f"{self._rules.markup(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
        if types and types <= {"number", "boolean", "null"}:
            return self._json(schema)
        if types == {"object"}:
            return self._gemma_object(schema, depth)
        least = schema.get("minItems", 0)
        if types != {"array"} or _keywords(schema) - {"type", "items", "minItems"} or least not in (0, 1):
            raise _NeedsJsonError
        item = self.gemma(schema.get("items"), depth)
        return f'"[" ({item} ("," {item})*){"" if least else "?"} "]"'

    def _gemma_object(self, schema: Schema, depth: int) -> str:
        """Its keys are sorted, as the template will write them."""
        first, later = '""', '""'  # The members from here on, if none and if one has been written.
        for key, value, required in sorted(_members(schema), key=lambda member: member[0].lower())[::-1]:
            if not GEMMA_KEY.fullmatch(key):
                raise _NeedsJsonError
            self._key = key
            member = f"{literal(key + ':')} {self.gemma(value, depth)}"
            first = self._rules.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self._rules.rule(f'("," {member}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _cases(self, schema: object, depth: int = 0) -> Iterator[Schema]:
        """The schema as alternatives, each of one type."""
        self._steps += 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            raise _NeedsJsonError
        keywords, cases = _keywords(schema), list[object]()
        if keywords == {"$ref"}:
            cases = [referred(str(schema["$ref"]), self._root)]
        elif keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            cases = schema["anyOf"]
        elif isinstance(schema.get("type"), list):
            cases = [schema | {"type": name} for name in schema["type"]]
        if not cases:
            yield schema
        for case in cases:
            yield from self._cases(case, depth + 1)

    def _string(self, schema: Schema, closer: str) -> str:
        """With its closer."""
        keywords = _keywords(schema) - {"type"}
        if keywords in ({"enum"}, {"const"}):
            options = schema.get("enum", [schema.get("const")])
            if not options or not isinstance(options, list) or {type(each) for each in options} != {str}:
                raise _NeedsJsonError
            return self._rules.up_to(closer, " | ".join(map(literal, options)))
        least, most = schema.get("minLength", 0), schema.get("maxLength", _MAX_LENGTH)
        is_range = type(least) is type(most) is int and 0 <= least <= most <= _MAX_LENGTH
        if keywords - {"minLength", "maxLength"} or not is_range:
            raise _NeedsJsonError
        sized = f"/(?s:.{{{least},{schema.get('maxLength', '')}}})/"
        return self._rules.up_to(closer, sized if keywords else ANY_TEXT)

    def _json(self, schema: Schema) -> str:
        field = f"tools[{self._tool.name}].{self._key}"
        return self._rules.rule(json_expression(schema | self._used(schema), field, strict=self._tool.strict))

    def _used(self, schema: Schema) -> dict[str, Schema]:
        """The definitions that a part of the schema needs to stand alone."""
        used: dict[str, Schema] = {}
        references, chars = _REFERENCE.findall(json.dumps(schema)), 0
        while references:
            match references.pop().split("/"):
                case ["#", key, name] if key in _DEFINITIONS:
                    if (definition := referred(f"#/{key}/{name}", self._root)) is None:
                        raise _NeedsJsonError
                    if name not in used.setdefault(key, {}):
                        used[key][name] = definition
                        references += _REFERENCE.findall(text := json.dumps(definition))
                        chars += len(text)
                case _:  # It would refer to another place, now that its root has changed.
                    raise _NeedsJsonError
            if chars > _MAX_COPIED_CHARS:
                raise _NeedsJsonError
        return used


def _keywords(schema: Schema) -> set[str]:
    return schema.keys() - _NOTES


def _members(schema: Schema) -> list[tuple[str, object, bool]]:
    """An object's properties, and whether each is required. No others are written."""
    others = schema.get("additionalProperties", True)
    properties, required = schema.get("properties", None if others else {}), schema.get("required", [])
    if (
        _keywords(schema) - {"type", "properties", "required", "additionalProperties"}
        or not (isinstance(properties, dict) and isinstance(required, list) and isinstance(others, bool))
        or not (names := set(map(str, required))) <= properties.keys()
    ):
        raise _NeedsJsonError
    return [(key, value, key in names) for key, value in properties.items()]
