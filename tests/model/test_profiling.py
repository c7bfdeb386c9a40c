import pytest
import torch

from actors.step import PageCopy, Span
from actors.worker import profiling
from tests.model.checkpoints import tiny_llama
from tests.model.harness import Harness


def test_a_profile_shows_the_parts_of_a_step(tmp_path):
    harness = Harness(tiny_llama(tmp_path), "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        harness.run(Span([1], 0, [[0]]), copies=[PageCopy(0, 1, 2)])
    assert {"copy pages", "plan", "forward", "sample"} <= {event.name for event in profile.events()}


def test_nvtx_ranges_nest_and_close_on_an_error(monkeypatch):
    marks = []
    monkeypatch.setattr(profiling, "_HAS_NVTX", True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", marks.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: marks.append("end"))
    with pytest.raises(KeyError), profiling.marked("outer"), profiling.marked("inner"):
        raise KeyError
    assert marks == ["outer", "inner", "end", "end"]
