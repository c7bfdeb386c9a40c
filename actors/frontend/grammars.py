"""Writes the grammar that holds a reply to its format and its tools."""

from actors.frontend.argument_rules import arguments_rule, enforces_input
from actors.frontend.constraints import Constraint
from actors.frontend.formats.lark import ANY_TEXT, Rules
from actors.frontend.formats.table import LLAMA, SHORT_ID, Tags
from actors.frontend.model_format import model_format
from actors.frontend.shape import ReplyShape
from actors.frontend.tokenizer import Tokenizer
from actors.frontend.tools import Function
from actors.requests import Grammar, InvalidRequestError
from actors.threads import checkpoint

_GAP = r"/[ \n]{1,2}/"
_PROSE = r"/\s*[^{\s](?s:.*)/"


def reply_grammar(tokenizer: Tokenizer, shape: ReplyShape, wanted: Constraint | None) -> Grammar | None:
    """None if the model is free to write anything."""
    holds_calls = any(tool.strict or enforces_input(shape.format, tool) for tool in shape.tools)
    if wanted is None and not shape.must_call and not holds_calls:
        return None
    field = "tools" if shape.tools or wanted is None else wanted.field
    if wanted and shape.must_call and wanted.field != "response_format":
        raise InvalidRequestError(wanted.field, "cannot go with a forced call; use tool_choice auto or none")
    if shape.continued:
        raise InvalidRequestError(field, "cannot be enforced on a message that is continued")
    answer = wanted.expression(tokenizer.added_tokens) if wanted and not shape.must_call else None
    return Grammar(_Reply(tokenizer, shape, field).grammar(answer), field)


class _Reply:
    def __init__(self, tokenizer: Tokenizer, shape: ReplyShape, field: str) -> None:
        model = model_format(tokenizer)
        tokens = (*model.call_tokens, *model.reasoning_tokens)
        self._rules = Rules({token: tokenizer.added_tokens[token] for token in tokens}, field)
        self._shape = shape
        self._format = shape.format

    def grammar(self, answer: str | None) -> str:
        """`answer` is the right side of a rule for a reply that is no call. None allows any text."""
        rules, shape, form = self._rules, self._shape, self._format
        calls = self._calls() if shape.tools else None
        cases = []
        if calls:
            lead = f"{rules.markup(form.lead)}? " if form.lead else ""
            cases.append(f"{lead}{rules.markup(form.marker)} {calls}")
        if not shape.must_call:
            opening = "" if shape.thinking == "never" else rules.markup(shape.reasoning.answer)
            cases.append(f"{opening} {rules.rule(answer or self._free_text(calls))}")
        return rules.grammar(f"{self._thinking()} ({' | '.join(cases)})")

    def _thinking(self) -> str:
        rules, reasoning = self._rules, self._shape.reasoning
        if self._shape.thinking == "never":
            return ""
        rest = f"{rules.up_to(reasoning.close)} {rules.markup(reasoning.resume) or f'{_GAP}?'}"
        if self._shape.thinking == "begun":
            return rest
        newline = r'"\n"?' if self._format.name == "glm" else ""  # GLM 4.5 begins with one.
        return f"({newline} {rules.markup(reasoning.open)} {rest})?"

    def _calls(self) -> str:
        """All that follows the marker."""
        rules, form = self._rules, self._format
        call = rules.rule(" | ".join(map(self._call, self._shape.tools)))
        # Some templates end every call with one. A model that writes it must not be forced to call again.
        newline = r'"\n"?' if isinstance(form.arguments, Tags) and form.separator else ""
        is_single = self._shape.one_call or form.separator is None
        more = "" if is_single else f"({rules.markup(form.separator or '')} {call})*"
        return rules.rule(f"{rules.markup(form.open)} {call} {more} {rules.markup(form.close)} {newline}")

    def _call(self, tool: Function) -> str:
        checkpoint()
        form = self._format
        heads = " | ".join(self._filled(head, tool) for head in (form.head, form.other_head) if head)
        return f"({heads}) {arguments_rule(self._rules, form, tool)} {self._filled(form.tail, tool)}"

    def _filled(self, markup: str, tool: Function) -> str:
        parts = markup.replace("$name", tool.name).split("$id")
        return f" /{SHORT_ID.pattern}/ ".join(map(self._rules.markup, parts))

    def _free_text(self, calls: str | None) -> str:
        rules, marker = self._rules, self._format.marker
        if marker:
            return f"{rules.without(marker)} | {rules.up_to(marker)} {calls}"
        return _PROSE if self._format == LLAMA else ANY_TEXT
