"""A program that compiles the grammar on its standard input, and is killed if that costs too much.

llguidance has no limit on some schemas: a few thousand chained `$ref`s overflow its stack, and as many
`patternProperties` take minutes. Neither can be survived in the process that holds the model.
"""

import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher

_CPU_S = 0.5
_MEMORY_BYTES = 512 * 2**20
_STACK_BYTES = 2**20  # Well below that of the thread that will compile it in earnest.


def main() -> None:
    grammar = LLMatcher.grammar_from_lark(sys.stdin.read())
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (most, most))
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=(grammar,)).start()


if __name__ == "__main__":
    main()
