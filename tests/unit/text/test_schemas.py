"""What is enforced of a schema that llguidance does not take as it is."""

import enum
import json
import random
from pathlib import Path

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from actors.engine import grammar_schemas
from actors.engine.grammar_trial import prepare
from actors.frontend.schemas import json_expression

BYTES = LLTokenizer("byte")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
OVERLAPPING = {"patternProperties": {"^a": INTEGER, "b$": INTEGER}, "additionalProperties": False}


def verdict(schema, strict=False):
    return prepare(f"start: {json_expression(schema, 'tools[f]', strict=strict)}")


def allows(ready, value):
    assert not ready.cause
    matcher = LLMatcher(BYTES, ready.lark, log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def test_what_pydantic_writes_is_taken_and_the_rest_is_enforced():
    class Tide(enum.Enum):
        LOW = "low"
        HIGH = "high"

    class Port(pydantic.BaseModel):
        berths: set[int]
        chart: Path
        key: pydantic.UUID4
        depths: dict[Tide, int]

    ready = verdict(Port.model_json_schema())
    good = {"berths": [1], "chart": "a", "key": "0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a", "depths": {"low": 1}}
    assert allows(ready, good)
    wrong = [("berths", ["a"]), ("chart", 1), ("key", "a"), ("depths", {"low": "a"}), ("depths", {"ebb": 1})]
    assert not any(allows(ready, good | {name: value}) for name, value in wrong)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^(?!(x|\)))[a-z(]+\b$"}, ["a("], ["A"]),
        ({"pattern": r"^(a)\1$", "maxLength": 2}, ["aa"], ["aaa"]),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, [1, 2.5], [1.5]),
        ({"oneOf": [INTEGER, {"minimum": 2}], "anyOf": [{"maximum": 5}]}, [1], [1.5, 6]),
        (OVERLAPPING, [{"a": 1}, {"b": 1}], [{"a": "x"}]),
        (
            {"properties": {"a": INTEGER, "b": {}, "c": {}}, "minProperties": 2},
            [{"a": 1, "c": 1}],
            [{"a": ""}],
        ),
        ({"properties": {"a": {"$ref": "far.json"}, "b": INTEGER}}, [{"a": [], "b": 1}], [{"b": ""}]),
        ({"properties": {"a": INTEGER | {"required": True}}}, [{"a": 1}], [{"a": ""}]),
        ({"$schema": "urn:ours", "type": "integer"}, [1], [""]),
        ({"type": "number", "minimum": 0, "maximum": 1e308}, [5], [-1]),
        ({"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}, {"b": 1}, 1], [{"a": 1}]),
        ({"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, 1]),
        ({"propertyNames": {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
        ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": True}, [[[], [[]]]], [[[1]]]),
        ({"not": {"enum": [0], "x/y": INTEGER}, "$ref": "#/not/x~1y"}, [1], [""]),
        ({"$id": "urn:a", "$ref": "#b", "$defs": {"b": INTEGER | {"$anchor": "b"}}, "if": {}}, [1], [""]),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(schema, good, bad):
    ready = verdict(schema)
    assert [value for value in good + bad if allows(ready, value)] == good


@pytest.mark.parametrize(
    ("inner", "keyword"),
    [
        ({"pattern": "(?=a)"}, "pattern"),
        ({"format": "path"}, "format"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"$ref": "far.json"}, "$ref"),
        ({"oneOf": [INTEGER, {"minimum": 2}]}, "oneOf"),
        (OVERLAPPING, "patternProperties"),
        ({"dependentRequired": {name: ["z"] for name in "abcd"}}, "dependentRequired"),
    ],
)
def test_a_strict_refusal_names_the_tool_the_place_and_the_keyword(inner, keyword):
    fine = {"oneOf": [INTEGER, STRING]}
    refused = verdict({"properties": {"fine": fine, "a": {"items": inner}}}, strict=True)
    assert refused.field == "tools[f]"
    assert refused.cause.startswith(f"`{keyword}` at #/properties/a/items: ")


@pytest.mark.parametrize("schema", [{"type": "text"}, INTEGER | {"minimum": 2, "maximum": 1, "if": {}}])
def test_a_schema_that_is_wrong_is_refused_though_it_is_not_strict(schema):
    assert verdict(schema).cause


def test_a_search_that_runs_out_keeps_the_outer_part(monkeypatch):
    monkeypatch.setattr(grammar_schemas, "_MAX_TRIES", 8)
    ready = verdict({"type": "object", "properties": {name: dict(OVERLAPPING) for name in "abcdefgh"}})
    assert allows(ready, {"h": {"b": 1}}) and not allows(ready, [])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if depth else rng.choice([INTEGER, STRING, {}])

    makers = {
        "type": lambda: rng.sample(["object", "array", "string", "integer"], 3),
        "properties": lambda: {"a": inner()},
        "patternProperties": lambda: {key: inner() for key in rng.sample(["^a", "b$", "^(?=b)"], 2)},
        "propertyNames": lambda: rng.choice([{"enum": ["a"]}, {"pattern": "b"}, {"maxLength": 1}]),
        "dependentRequired": lambda: {"a": ["b"]},
        "dependentSchemas": lambda: {"b": inner()},
        "pattern": lambda: rng.choice(["^(?!b)", "^a(?=b)", "a"]),
        "prefixItems": lambda: [inner()],
        "uniqueItems": lambda: True,
        "maxProperties": lambda: 1,
    }
    makers |= dict.fromkeys(["additionalProperties", "items", "not", "contains"], inner)
    makers |= dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [inner(), inner()])
    return {key: makers[key]() for key in rng.sample(sorted(makers), 3)}


def test_no_valid_value_is_forbidden_and_a_strict_schema_allows_no_other():
    rng, scalars, exact = random.Random(0), [1, "a", "ab", "b"], 0
    values = [*scalars, [], {}, [1, 1], ["a", 1]]
    values += [{key: value} for key in ("a", "b", "ab") for value in (1, "a", {}, [1])]
    for _ in range(60):
        schema = random_schema(rng, 1)
        valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, values))
        loose, strict = verdict(schema), verdict(schema, strict=True)
        assert all(allows(loose, value) for value in valid), schema
        if not strict.cause:
            exact += 1
            assert [value for value in values if allows(strict, value)] == valid, schema
    assert exact
