"""CUDA's graphs, streams and events on the CPU.

Like a real graph, this one replays operations on the very tensors that it captured and runs no Python of the
model's, so a buffer that was replaced instead of refilled gives a wrong answer here too.
"""

import os
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from actors.distributed.mesh import Mesh
from actors.worker.samplers.host import HostSampler

FREE_BYTES = 1 << 30
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# What makes the host wait for a GPU, because it needs a value or a size.
WAITING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select", "_unique2"}


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in WAITING, f"{operation} waits for the device"
        return operation(*args, **kwargs or {})

    def launch(self, call):
        with _disable_current_modes():
            call()


class Graph(NoWaiting):
    def __init__(self, calls):
        super().__init__()
        self._calls, self._recorded = calls, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        self._recorded.append((partial(operation, *args, **kwargs or {}), result))
        return result

    def launch(self, call):
        super().launch(call)
        self._recorded.append((call, None))

    def replay(self):
        self._calls["replay"] += 1
        with _disable_current_modes():
            for call, result in self._recorded:
                for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def kernel(function):
    """The function stands for one launch: what it does inside is the device's business."""

    @wraps(function)
    def launch(*args):
        mode = _get_current_dispatch_mode()
        return mode.launch(partial(function, *args)) if mode else function(*args)

    return launch


_sum_over_gloo = kernel(Mesh.sum)


def sum_as_kernel(mesh, x):
    """NCCL's sum is a kernel, which a graph holds like any other."""
    _sum_over_gloo(mesh, x)
    return x


def emulate_cuda(monkeypatch, calls):
    @contextmanager
    def capturing(graph, pool, capture_error_mode):
        calls.update(["capture", "capturing"])
        with graph:
            yield
        del calls["capturing"]

    event = SimpleNamespace(record=lambda stream: None, synchronize=lambda: calls.update(["wait for event"]))
    stream = SimpleNamespace(synchronize=lambda: calls.update(["synchronize"]), record_event=lambda: event)
    for name, stand_in in {
        "is_available": lambda: True,
        "mem_get_info": lambda device: (FREE_BYTES, 2 * FREE_BYTES),
        "current_stream": lambda device=None: stream,
        "synchronize": lambda device=None: stream.synchronize(),
        "Event": lambda: event,
        "CUDAGraph": partial(Graph, calls),
        "graph": capturing,
        "graph_pool_handle": object,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("actors.backends.cuda.backend.current_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(Mesh, "sum", sum_as_kernel)
    if not INTERPRETED:  # Beside a GPU, Triton compiles, and takes no tensor of the host's.
        monkeypatch.setattr("actors.worker.samplers.device.DeviceSampler", lambda size, _: HostSampler(size))
