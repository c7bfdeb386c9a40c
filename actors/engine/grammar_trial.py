"""A program that makes a grammar ready to compile, and is killed if that costs too much.

llguidance has no limit on some schemas: a few thousand chained `$ref`s overflow its stack, and as many
`patternProperties` take minutes. Neither can be survived in the process that holds the model.

It reads the arguments of `prepare` and prints its verdict, both as JSON. The expressions that it rewrites are
those of `actors.frontend.schemas`.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from actors.engine.grammar_schemas import Schema, fit, outline

LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
TOO_COMPLEX = "it is too complex"

_COMPILE_CPU_S = 0.5
_REWRITE_CPU_S = 2.0
_MEMORY_BYTES = 512 * 2**20
_STACK_BYTES = 2**20  # Well below that of the thread that will compile it in earnest.
_ERROR_CHARS = 300
_EXPRESSION = re.compile(r'%(json|ebnf) (?=\{"x-field":)')

_Rewrite = Literal["fit", "outline"] | None


class Verdict(NamedTuple):
    lark: str = ""
    cause: str = ""  # Why it cannot be enforced.
    field: str | None = None  # The part that is at fault, where that is known.


class _RefusedError(Exception):
    """Has the cause and the field."""


def prepare(lark: str, *, in_outline: bool = False) -> Verdict:
    """Only where the process may be lost. `in_outline` cuts down the schemas that are not strict."""
    try:
        if not in_outline and not _error_of(ready := _expand(lark, None)):
            return Verdict(ready)
        _allow(_REWRITE_CPU_S)
        ready = _expand(lark, "outline" if in_outline else "fit")
        _allow(_COMPILE_CPU_S)
        error = _error_of(ready)
    except _RefusedError as refused:
        return Verdict("", *refused.args)
    return Verdict(cause=error) if error else Verdict(ready)


def has_outline(lark: str) -> bool:
    return '"lenient":true' in lark


def cause_of(error: str) -> str:
    """llguidance's message, without its place in a grammar that the caller never saw."""
    detail = re.search(r"^error: (.*)", error, re.MULTILINE)  # A bad regex is quoted before its fault.
    line = detail[1] if detail else error.partition("\n")[0]
    line = re.sub(r"^(at \d+\(\d+\): )*(failed to compile JSON schema: )?", "", line)[:_ERROR_CHARS]
    return "no text matches it" if line.startswith("NoExtension") else line


def _expand(lark: str, rewrite: _Rewrite) -> str:
    pieces, position = [], 0
    while found := _EXPRESSION.search(lark, position):
        pieces.append(lark[position : found.start()])
        field = None
        try:
            source, position = json.JSONDecoder().raw_decode(lark, found.end())
            field = str(source.pop("x-field"))
            pieces.append(_json(source, rewrite) if found[1] == "json" else _ebnf(source["text"]))
        except (RecursionError, MemoryError):
            raise _RefusedError(TOO_COMPLEX, field) from None
        except (ValueError, KeyError) as error:
            raise _RefusedError(ascii(str(error)[: 2 * _ERROR_CHARS])[1:-1], field) from None
    return "".join([*pieces, lark[position:]])


def _json(schema: Schema, rewrite: _Rewrite) -> str:
    options: dict[str, Any] = schema.pop("x-guidance")
    strict = not options.pop("lenient", False)  # llguidance's own leniency covers too little.

    def expression(schema: Schema) -> str:
        return f"%json {json.dumps(schema | {'x-guidance': options})}"

    def error_of(schema: Schema) -> str:
        return _error_of(f"start: {expression(schema)}")

    if rewrite:
        if error := error_of({}):  # The options are at fault.
            raise ValueError(error)
        cut = rewrite == "outline" and not strict
        schema = outline(schema, error_of) if cut else fit(schema, error_of, strict=strict)
        if error := error_of(schema):
            raise ValueError(error)
    return expression(schema)


def _ebnf(text: str) -> str:
    try:
        lark = any_to_lark(text)
    except Exception as error:  # The converter raises plain ones too.
        raise ValueError(str(error)) from None
    if cause := _error_of(lark):
        raise ValueError(cause)
    return f"%lark {{\n{lark}\n}}"


def _error_of(lark: str) -> str:
    return cause_of(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark), limits=LIMITS))


def _allow(cpu_s: float) -> None:
    """Start the limit anew, if there is one."""
    if signal.getitimer(signal.ITIMER_PROF)[0]:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)


def main() -> None:
    arguments = json.load(sys.stdin)
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (most, most))
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_CPU_S)
    threading.stack_size(_STACK_BYTES)
    verdict = ThreadPoolExecutor(1).submit(prepare, **arguments).result()
    signal.setitimer(signal.ITIMER_PROF, 0)
    json.dump(verdict, sys.stdout)


if __name__ == "__main__":
    main()
