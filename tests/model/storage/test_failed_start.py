"""A start that fails gives back the disk tier's lock, its threads and the connector."""

import threading

import pytest

from actors import Engine
from kvcache.storage import SharedFolderConnector
from tests.model.checkpoints import tiny_llama

PROMPT = list(range(3, 36))


class Counted(SharedFolderConnector):
    open = 0

    def __init__(self, **arguments):
        super().__init__(**arguments)
        Counted.open += 1

    def close(self):
        super().close()
        Counted.open -= 1


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    model, folder = tiny_llama(tmp_path_factory.mktemp("tiny")), tmp_path_factory.mktemp("pages")
    connector = {
        "import_path": f"{__name__}:Counted",
        "args": {"path": folder / "shared", "max_size": "1MiB"},
    }
    disk = {"disk_cache_path": folder / "disk", "disk_cache_size": "1MiB"}

    def start():
        return Engine(model, kv_cache={"max_tokens": 256, "connector": connector, **disk})

    with start() as engine:
        engine.generate(PROMPT, max_tokens=1)
    return start


def fails_cleanly(start, monkeypatch):
    threads = set(threading.enumerate())
    with pytest.raises(RuntimeError, match="planted"):
        start()
    monkeypatch.undo()
    left = [
        thread.name for thread in set(threading.enumerate()) - threads if thread.name.startswith("saltern")
    ]
    assert (left, Counted.open) == ([], 0)
    with start() as engine:
        assert [block.tier for block in engine.lookup(PROMPT)] == ["disk"] * 2


def fail(*_, **__):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    "step",
    [
        "actors.engine.startup.ModelRunner",
        "kvcache.storage.tiered.PurgeRecords",
        "actors.worker.runner.ModelRunner.attach",
        "kvcache.storage.shared_folder.Volume",
        "actors.engine.startup._time_steps",
        "actors.engine.core.EngineLoop.start",
        "actors.library.Encoder",
    ],
)
def test_a_second_start_finds_the_cache_warm_wherever_the_first_failed(start, monkeypatch, step):
    monkeypatch.setattr(step, fail)
    fails_cleanly(start, monkeypatch)


@pytest.mark.parametrize(("name", "nth"), [("read", 2), ("copy", 1), ("finish", 1), ("fetch", 3)])
def test_likewise_when_a_thread_cannot_be_started(start, monkeypatch, name, nth):
    begin, outcomes = threading.Thread.start, [fail] + [threading.Thread.start] * (nth - 1)
    monkeypatch.setattr(
        threading.Thread,
        "start",
        lambda thread: (outcomes.pop() if thread.name == f"saltern-{name}" else begin)(thread),
    )
    fails_cleanly(start, monkeypatch)
