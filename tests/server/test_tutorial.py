"""Runs the tutorial's commands, and the README's example, as they are written."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from cluster.local.processes import free_port
from tests.server.client import eventually

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def code_blocks(page, port):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / page).read_text().replace("8000", str(port)))


@contextmanager
def first_terminal(commands, folder):
    script = commands.replace("saltern serve", "exec saltern serve")
    with (log := folder / "log").open("w") as output:
        server = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=ENVIRONMENT, stderr=output)
    try:
        eventually(lambda: "Ready at" in log.read_text() or server.poll() is not None, 240)
        assert server.poll() is None, log.read_text()
        assert "Tool call format: hermes (detected)" in log.read_text()
        yield
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(120)


@pytest.mark.timeout(900)
def test_the_tutorial_and_the_readmes_example_print_what_they_say(tmp_path):
    port, functions, printed, checked = free_port(), "", None, 0
    with ExitStack() as server:
        for language, text in code_blocks("docs/tutorial.md", port):
            if language == "text":
                assert printed == text
                checked += 1
            elif "saltern serve" in text:
                server.close()
                server.enter_context(first_terminal(text, tmp_path))
            elif "() {" in text:
                functions += text
            else:
                printed = subprocess.check_output(
                    ["bash", "-c", functions + text], env=ENVIRONMENT, text=True
                )
        assert checked == 5

        (example,) = [text for language, text in code_blocks("README.md", port) if language == "python"]
        first, second = (
            subprocess.check_output([sys.executable, "-c", example], text=True) for _ in range(2)
        )
        assert "'miss_reason': 'new'" in first and "'device': 35" in second
