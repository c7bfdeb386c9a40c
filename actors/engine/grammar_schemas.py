"""Rewrites a JSON schema that llguidance refuses into the closest one that it takes.

The schema is taken apart into clauses, about one for each keyword. Leaving a clause out never forbids a
value, and llguidance itself says which have to go.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any]

# All that constrain a value. Of two that llguidance cannot enforce together, the later is left out.
_KEYWORDS = (
    *("$ref", "type", "const", "enum", "properties", "required", "patternProperties", "additionalProperties"),
    *("prefixItems", "items", "additionalItems", "allOf", "anyOf", "oneOf", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("pattern", "format", "minProperties", "maxProperties", "propertyNames", "not", "dependencies"),
    *("dependentRequired", "dependentSchemas", "if", "contains", "uniqueItems", "unevaluatedProperties"),
    *("unevaluatedItems", "$dynamicRef", "$recursiveRef"),
)
# These apply to what others do not cover, and would forbid too much without them.
_NEEDS = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
    "additionalItems": ("items",),
}
_MAX_DEPENDENCIES = 3  # For one object, whose grammar doubles with each.
_OUTLINE_CLAUSES = 256
_MAX_TRIES = 200
_MAX_TRIED_CHARS = 2**21
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class SchemaError(ValueError):
    """Says what cannot be enforced, where, and why."""


def fit(schema: Schema, error_of: Callable[[Schema], str], *, strict: bool) -> Schema:
    """A schema that allows all that this one does, and if `strict` no more.

    `error_of` gives llguidance's objection to a schema, or "".
    """
    if not error_of(schema):
        return schema
    clauses = _Clauses(schema, strict)
    return _Search(clauses.root, error_of, strict).run(clauses.all)


def outline(schema: Schema, error_of: Callable[[Schema], str]) -> Schema:
    """As `fit`, but of the outermost clauses only, for a schema that costs too much."""
    clauses = _Clauses(schema, strict=False)
    return _Search(clauses.root, error_of, strict=False).run(clauses.all[:_OUTLINE_CLAUSES])


@dataclass(eq=False, slots=True)
class _Node:
    """A subschema."""

    place: str
    clauses: list["_Clause"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Clause:
    place: str
    keyword: str
    says: Schema  # With nodes in the place of subschemas, and of the target of a `$ref`.
    apart: bool = False  # It is said in other keywords, which must not mix with its neighbours'.


class _Clauses:
    """All that can be reached from a schema's root, the outermost first."""

    def __init__(self, schema: Schema, strict: bool) -> None:
        self._strict = strict
        self._named: dict[str, tuple[Schema, str]] = {"": (schema, "#")}  # By URI, with the place.
        self._bases: dict[int, str] = {}
        self._index(schema, "", "#")
        self._nodes: dict[int, _Node] = {}
        self._unread: deque[tuple[_Node, Schema]] = deque()
        self.root: _Node = self._node(schema, "#")
        self.all: list[_Clause] = []
        while self._unread:
            node, source = self._unread.popleft()
            for keyword in filter(source.__contains__, _KEYWORDS):
                node.clauses += self._read(source, node.place, keyword)
            self.all += node.clauses
        self.all.sort(key=lambda clause: clause.apart)

    def _index(self, value: Any, base: str, place: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                with suppress(ValueError):  # It is no URI.
                    base, anchor = _locate(base, name)
                    self._named.setdefault(f"{base}#{anchor}" if anchor else base, (value, place))
                    self._named.setdefault(base, (value, place))
            if isinstance(name := value.get("$anchor"), str):
                self._named.setdefault(f"{base}#{name}", (value, place))
            self._bases[id(value)] = base
        if isinstance(value, dict | list):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                self._index(child, base, f"{place}/{key}")

    def _resolve(self, source: Schema) -> tuple[Any, str] | None:
        """What a `$ref` points at and its place, if that is in this document."""
        with suppress(LookupError, TypeError, ValueError):
            uri, fragment = _locate(self._bases[id(source)], str(source["$ref"]))
            if not fragment.startswith("/"):
                return self._named[f"{uri}#{fragment}" if fragment else uri]
            value: Any
            value, place = self._named[uri]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                value = value[int(key) if isinstance(value, list) else key]
            return value, place + fragment
        return None

    def _node(self, source: Any, place: str) -> Any:
        if not isinstance(source, dict):
            if self._strict and not isinstance(source, bool):
                raise SchemaError(f"{place} is not a schema")
            return source is not False
        if id(source) not in self._nodes:
            self._nodes[id(source)] = _Node(place)
            self._unread.append((self._nodes[id(source)], source))
        return self._nodes[id(source)]

    def _read(self, source: Schema, place: str, keyword: str) -> Iterator[_Clause]:
        value, here = source[keyword], f"{place}/{keyword}"

        def plain(said: Any) -> _Clause:
            return _Clause(place, keyword, {keyword: said})

        def reworded(says: Schema) -> _Clause:
            return _Clause(place, keyword, says, apart=True)

        match keyword, value:
            case ("uniqueItems", False) | ("type", "any"):
                pass
            case "$ref", _ if target := self._resolve(source):
                node = self._node(*target)
                yield plain(node) if isinstance(node, _Node) else reworded({"allOf": [node]})
            case "$ref", _:
                yield plain("#/nowhere")
            case "properties", dict():
                yield plain({name: self._node(each, f"{here}/{name}") for name, each in value.items()})
            case "patternProperties", dict():
                yield from (plain({key: self._node(each, f"{here}/{key}")}) for key, each in value.items())
            case "prefixItems" | "items" | "allOf" | "anyOf" | "oneOf", list():
                cases = [self._node(each, f"{here}/{index}") for index, each in enumerate(value)]
                # llguidance takes a `oneOf` only where it means the same as an `anyOf`.
                yield _Clause(place, keyword, {"anyOf" if keyword == "oneOf" else keyword: cases})
                if keyword == "oneOf" and self._strict:
                    yield reworded({keyword: cases})
            case "additionalProperties" | "items" | "additionalItems", _:
                yield plain(self._node(value, here))
            case "pattern", str() if not self._strict:
                yield plain(_without_lookarounds(value))
            case "format", "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8":
                pattern = f"^X{{8}}-X{{4}}-{value[-1]}X{{3}}-[89abAB]X{{3}}-X{{12}}$"
                yield reworded({"pattern": pattern.replace("X", "[0-9a-fA-F]")})
            case "propertyNames", dict() if says := self._names(value):
                yield reworded(says)
            case "not", {"required": [str(), *_] as names} if _keywords(value) == {"required"}:
                lacking = [{"properties": {str(name): False}} for name in names]
                yield reworded({"type": "object", "anyOf": lacking})
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                for name, then in islice(value.items(), _MAX_DEPENDENCIES):
                    met = {"required": then} if isinstance(then, list) else self._node(then, f"{here}/{name}")
                    present = {"type": "object", "required": [name], "allOf": [met]}
                    yield reworded({"anyOf": [{"properties": {name: False}}, present]})
                if len(value) > _MAX_DEPENDENCIES:
                    yield plain(value)
            case _:
                yield plain(value)

    def _names(self, names: Schema) -> Schema | None:
        """A `propertyNames` in other keywords."""
        if _keywords(names) == {"$ref"} and (target := self._resolve(names)) and isinstance(target[0], dict):
            names = target[0]
        said = {key: names[key] for key in _keywords(names) if (key, names[key]) != ("type", "string")}
        match said:
            case {"enum": list(values)} if len(said) == 1:
                allowed = {each: True for each in values if isinstance(each, str)}
                return {"properties": allowed, "additionalProperties": False}
            case {"pattern": str(pattern)} if len(said) == 1:
                return {"patternProperties": {pattern: True}, "additionalProperties": False}
        return None if said else {"properties": {}}


class _Search:
    def __init__(self, root: _Node, error_of: Callable[[Schema], str], strict: bool) -> None:
        self._root = root
        self._error_of = error_of
        self._strict = strict
        self._errors_alone: dict[str, str] = {}
        self._kept: set[_Clause] = set()
        self._tries = self._tried_chars = 0

    def run(self, clauses: list[_Clause]) -> Schema:
        candidates = list(filter(self._works_alone, clauses))
        whole = _write(self._root, set(candidates))
        error = self._error_of(whole)
        if not error or "Unsatisfiable" in error:  # Then the schema is at fault, and is to be refused.
            return whole
        self._add(candidates)
        return _write(self._root, self._kept)

    def _works_alone(self, clause: _Clause) -> bool:
        if "oneOf" in clause.says:  # That depends on its cases.
            return True
        text = json.dumps({"anyOf": [clause.says, {"type": "null"}]}, default=_stand_in(clause))
        if text not in self._errors_alone:
            self._errors_alone[text] = self._error_of(json.loads(text) | {"$defs": {"any": {}}})
        if error := self._errors_alone[text]:
            self._leave_out(clause, error)
        return not error

    def _add(self, clauses: list[_Clause]) -> None:
        """Keep those that go with the ones before them, which halving finds."""
        if self._tries >= _MAX_TRIES or self._tried_chars >= _MAX_TRIED_CHARS:
            if self._strict:
                raise SchemaError("it is too complex")
            return
        schema = _write(self._root, self._kept.union(clauses))
        self._tries += 1
        self._tried_chars += len(json.dumps(schema))
        if not (error := self._error_of(schema)):
            self._kept.update(clauses)
        elif len(clauses) == 1:
            self._leave_out(clauses[0], error)
        else:
            self._add(clauses[: len(clauses) // 2])
            self._add(clauses[len(clauses) // 2 :])

    def _leave_out(self, clause: _Clause, error: str) -> None:
        if self._strict or error.startswith("Invalid type"):
            cause = "its target is not in this schema" if clause.says == {"$ref": "#/nowhere"} else error
            raise SchemaError(f"`{clause.keyword}` at {clause.place}: {cause}")


def _stand_in(clause: _Clause) -> Callable[[_Node], Any]:
    return lambda _: "#/$defs/any" if clause.keyword == "$ref" else True


def _write(root: _Node, kept: set[_Clause]) -> Schema:
    targets, numbers = [root], {root: 0}

    def value(said: Any) -> Any:
        if isinstance(said, dict):
            return {key: value(each) for key, each in said.items()}
        if isinstance(said, list):
            return list(map(value, said))
        return subschema(said) if isinstance(said, _Node) else said

    def subschema(node: _Node) -> Schema:
        schema: Schema = {}
        missing = {clause.keyword for clause in node.clauses if clause not in kept}
        for clause in node.clauses:
            if clause not in kept or missing.intersection(_NEEDS.get(clause.keyword, ())):
                continue
            if isinstance(target := clause.says.get("$ref"), _Node):
                if target not in numbers:
                    numbers[target] = len(targets)
                    targets.append(target)
                schema["$ref"] = f"#/$defs/{numbers[target]}"
            elif clause.keyword == "patternProperties":
                schema.setdefault(clause.keyword, {}).update(value(clause.says[clause.keyword]))
            elif clause.apart or schema.keys() & clause.says.keys():
                schema.setdefault("allOf", []).append(value(clause.says))
            else:
                schema |= value(clause.says)
        return schema

    definitions = {str(number): subschema(node) for number, node in enumerate(targets)}  # The list grows.
    return {"$ref": "#/$defs/0", "$defs": definitions}


def _locate(base: str, reference: str) -> tuple[str, str]:
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri), fragment


def _keywords(schema: Schema) -> set[str]:
    return schema.keys() & _KEYWORDS


def _without_lookarounds(pattern: str) -> str:
    pieces, depth = [], 0
    for piece in _REGEX_PIECE.findall(pattern):
        if depth:
            depth += piece.startswith("(") - (piece == ")")
        elif piece.startswith("(?") or piece in (r"\b", r"\B"):
            depth = int(piece.startswith("("))
            pieces.append("(?:)")
        else:
            pieces.append(piece)
    return pattern if depth else "".join(pieces)
