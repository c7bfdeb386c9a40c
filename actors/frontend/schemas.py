"""From a JSON schema to the expression that enforces it in a grammar."""

import json
from typing import Any

# With free white space, a model that wants to say something else says spaces until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}


def json_expression(schema: dict[str, Any], field: str, *, strict: bool) -> str:
    """The right side of a rule. `field` is what an error calls the schema, such as `tools[edit]`."""
    options = _ONE_LINE if strict else _ONE_LINE | _BEST_EFFORT
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
