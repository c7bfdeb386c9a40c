"""From a user's schema, regex or grammar to the expression that enforces it: the right side of a rule.

Schemas and grammars can be costly, so they are only wrapped here. `actors.engine.grammar_trial` finds them by
`x-field`, which is what an error calls them, such as `tools[edit]`.
"""

import json
from typing import Any

from llguidance import regex_to_lark

# With free white space, a model that wants to say something else says spaces until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def json_expression(
    schema: dict[str, Any], field: str, *, strict: bool, whitespace: str | None = None
) -> str:
    """Unless it is `strict`, what cannot be enforced is left out. `whitespace` is a regex."""
    options = _ONE_LINE if whitespace is None else {"whitespace_pattern": whitespace}
    ours = {"x-field": field, "x-guidance": options | {"lenient": not strict}}
    return f"%json {json.dumps(ours | schema | ours, separators=(',', ':'))}"


def grammar_expression(text: str, field: str) -> str:
    """For a grammar in GBNF or Lark."""
    return f"%ebnf {json.dumps({'x-field': field, 'text': text})}"


def regex_expression(pattern: str) -> str:
    r"""`\d` and `\w` are ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def choice_expression(choices: list[str]) -> str:
    """One terminal, since the parser cannot weigh thousands at a time."""
    return f"%lark {{\nstart: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}\n}}"


def closed(schema: Any) -> Any:
    """The schema, where an object that lists its properties has no others unless it says so."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    result = schema | {key: closed(schema[key]) for key in _HOLD_SCHEMAS if key in schema}
    for key in _NAME_SCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: closed(each) for name, each in schema[key].items()}
    if "properties" in schema or "patternProperties" in schema:
        result.setdefault("additionalProperties", False)
    return result
