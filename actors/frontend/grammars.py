"""Writes the grammar that holds a reply to its format and its tools, in llguidance's dialect of Lark."""

import json
from typing import Any

from actors.frontend.constraints import Constraint
from actors.frontend.schemas import json_expression
from actors.frontend.shape import THINK_CLOSE, THINK_OPEN, ReplyShape
from actors.frontend.tokenizer import Tokenizer
from actors.frontend.tools import CALL_CLOSE, CALL_OPEN, NO_PARAMETERS, Function
from actors.requests import Grammar, InvalidRequestError

_MAX_CHARS = 2**19
_TERMINALS = [r"TEXT: /(?s:.*)/", r"PROSE: /\s*[^{\s](?s:.*)/", r"GAP: /[ \n]{1,2}/"]


def reply_grammar(tokenizer: Tokenizer, shape: ReplyShape, wanted: Constraint | None) -> Grammar | None:
    """None if the model is free to write anything."""
    if wanted is None and not shape.must_call and not any(tool.strict for tool in shape.tools):
        return None
    field = "tools" if shape.tools or wanted is None else wanted.field
    if wanted and shape.must_call and wanted.field != "response_format":
        raise InvalidRequestError(wanted.field, "cannot go with a forced call; use tool_choice auto or none")
    if shape.continued:
        raise InvalidRequestError(field, "cannot be enforced on a message that is continued")
    lark = _Rules(tokenizer, shape).write(wanted)
    if len(lark) > _MAX_CHARS:
        raise InvalidRequestError(field, f"is too large to enforce; the limit is {_MAX_CHARS} characters")
    return Grammar(lark, field)


class _Rules:
    def __init__(self, tokenizer: Tokenizer, shape: ReplyShape) -> None:
        self._tokenizer = tokenizer
        self._shape = shape
        self._lines = list(_TERMINALS)

    def write(self, wanted: Constraint | None) -> str:
        shape, answers = self._shape, []
        if shape.tools:
            self._calls()
            answers.append("calls")
        if not shape.must_call:
            answers.append("value" if wanted else self._free_text())
            self._lines += [f"value: {wanted.expression(self._tokenizer.added_tokens)}"] if wanted else []
        return "\n".join([f"start: {self._thinking()} ({' | '.join(answers)})", *self._lines])

    def _thinking(self) -> str:
        if self._shape.thinking == "never":
            return ""
        rest = f"{self._text_up_to('thought', THINK_CLOSE)} GAP?"
        return rest if self._shape.thinking == "begun" else f"({self._tag(THINK_OPEN)} {rest})?"

    def _calls(self) -> None:
        shape = self._shape
        self._lines.append("call: " + " | ".join(map(self._call, range(len(shape.tools)), shape.tools)))
        if shape.bare_calls:  # Llama 3's templates take one call in a message.
            self._lines.append("calls: call")
            return
        self._lines.append(rf'body: "\n" call "\n" {self._tag(CALL_CLOSE)}')
        more = "" if shape.one_call else rf'("\n" {self._tag(CALL_OPEN)} body)*'
        self._lines += [f"bodies: body {more}", f"calls: {self._tag(CALL_OPEN)} bodies"]

    def _call(self, index: int, tool: Function) -> str:
        key = "parameters" if self._shape.bare_calls else "arguments"
        schema = (tool.parameters or NO_PARAMETERS) | {"type": "object"}
        arguments = self._json(f"arguments_{index}", schema, f"tools[{tool.name}]", strict=tool.strict)
        head = f'{{"name": "{tool.name}", "{key}": '
        return f'{json.dumps(head)} {arguments} "}}"'

    def _free_text(self) -> str:
        if self._shape.bare_calls:
            return "PROSE"
        return f"TEXT | {self._text_up_to('preamble', CALL_OPEN)} bodies"

    def _json(self, rule: str, schema: dict[str, Any], field: str, *, strict: bool) -> str:
        self._lines.append(f"{rule}: {json_expression(schema, field, strict=strict)}")
        return rule

    def _text_up_to(self, rule: str, tag: str) -> str:
        if tag in self._tokenizer.added_tokens:
            return f"TEXT {self._tag(tag)}"
        self._lines.append(f"{rule}[lazy]: TEXT {self._tag(tag)}")
        return rule

    def _tag(self, tag: str) -> str:
        """To llguidance, a tag that has a token of its own is not text."""
        token = self._tokenizer.added_tokens.get(tag)
        return json.dumps(tag) if token is None else f"<[{token}]>"
