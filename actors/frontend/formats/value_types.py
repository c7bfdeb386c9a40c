"""What a tool's schema says about the type of a value that was written without quotes."""

from typing import Any

_MAX_SCHEMAS = 64  # References may form a circle.
_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "null")


def allowed_types(schema: object, root: dict[str, Any]) -> set[str]:
    """Empty if the schema does not say. An integer counts as a number."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_SCHEMAS):
        if not pending:
            break
        match pending.pop():
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names[:_MAX_SCHEMAS]))
            case {"const": value}:
                types.add(type_of(value))
            case {"enum": list(values)}:
                types.update(map(type_of, values[:_MAX_SCHEMAS]))
            case {"$ref": str(reference)}:
                pending.append(referred(reference, root))
            case {"anyOf": list(cases)} | {"oneOf": list(cases)} | {"allOf": list(cases)}:
                pending += cases[:_MAX_SCHEMAS]
    return {"number" if name == "integer" else name for name in types}


def referred(reference: str, root: dict[str, Any]) -> object:
    """None if there is no such part of the schema."""
    part: object = {"#": root}
    for step in reference.split("/"):
        part = part.get(step) if isinstance(part, dict) else None
    return part
