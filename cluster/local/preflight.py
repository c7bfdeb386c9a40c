"""Checks the memory plan before Ray starts. It runs in a child, because planning loads torch and an ingress
should not carry that."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from actors.config import EngineConfig
from actors.worker.importing import long_lived
from cluster.local.processes import StartError


class Findings(NamedTuple):
    gpus: int  # 0: the model runs on the processors.
    notes: list[str]


@contextmanager
def preflight(config: EngineConfig, replicas: int) -> Iterator[Callable[[], Findings]]:
    """Starts the check, and gives a function that waits for it."""
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        config.model_dump_json(exclude_unset=True),
        str(replicas),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as child:

        def findings() -> Findings:
            output, errors = child.communicate()
            if child.returncode:
                raise StartError(
                    errors.strip().rpartition("\n")[2] or "the check of the memory plan was killed"
                )
            return Findings(*json.loads(output.splitlines()[-1]))

        try:
            yield findings
        finally:
            child.kill()


def _check(config: EngineConfig, replicas: int) -> Findings:
    with long_lived():
        import torch

        from actors.engine.planning import layout_for, plan_memory_for

    layout = layout_for(config)
    gpus = torch.cuda.device_count() if layout.on_gpu else 0
    if (gpus or config.backend == "cuda") and replicas * config.ranks > gpus:
        own = "a GPU" if config.ranks == 1 else f"{config.ranks} GPUs"
        raise ValueError(f"replicas: each of {replicas} needs {own} of its own, and this machine has {gpus}")
    return Findings(gpus, list(plan_memory_for(config, layout, replicas_on_host=replicas).notes))


if __name__ == "__main__":
    try:
        print(json.dumps(_check(EngineConfig.model_validate_json(sys.argv[1]), int(sys.argv[2]))))
    except ValueError as error:
        sys.exit(" ".join(str(error).split()))
