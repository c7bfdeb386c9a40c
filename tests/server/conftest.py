"""Running clusters. A start takes many seconds, so share `server` unless a test needs other settings."""

from contextlib import contextmanager

import pytest
import yaml

from cluster.local.processes import RedisProcess, ServerProcess

START_TIMEOUT_S = 240


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """`with start_server(replicas=2, ...) as server` runs `saltern serve` with those settings in its file."""

    @contextmanager
    def start(*arguments, environment=None, **settings):
        folder = tmp_path_factory.mktemp("server")
        config = folder / "config.yaml"
        config.write_text(yaml.safe_dump(settings))
        server = ServerProcess(["--config", str(config), *arguments], folder / "log", environment=environment)
        try:
            server.wait_until_ready(START_TIMEOUT_S)
            yield server
        finally:
            server.stop()
            print(server.log.read_text())

    return start


@pytest.fixture(scope="session")
def server(start_server):
    """The default model with the default settings. Its address is `server.url`."""
    with start_server() as running:
        yield running


@pytest.fixture(scope="module")
def redis_server():
    running = RedisProcess()
    yield running
    running.stop()


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Random weights, slow enough that a stream lasts a while and that moving a page beats computing it."""
    from tests.model.checkpoints import tiny_llama

    return str(tiny_llama(tmp_path_factory.mktemp("small"), hidden_size=256, intermediate_size=4096))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.model.checkpoints import tiny_llama

    return str(tiny_llama(tmp_path_factory.mktemp("tiny")))
