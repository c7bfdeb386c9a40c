"""Times first tokens on an engine with no cluster: a prompt in each line of input, seconds in each of output.

It is run by its path, and uses only the released library, so that `PYTHONPATH` can choose any checkout.
"""

import asyncio
import json
import sys
import time

from actors import Engine


async def _first_token_s(engine: Engine, prompt: str) -> float:
    start = time.perf_counter()
    times = [time.perf_counter() async for _ in engine.astream(prompt, max_tokens=1, temperature=0)]
    return times[0] - start


def main(model: str, settings: str) -> None:
    with Engine(model, **json.loads(settings)) as engine, asyncio.Runner() as runner:
        for prompt in sys.stdin:
            print(runner.run(_first_token_s(engine, prompt.rstrip("\n"))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
