"""Small arrays to and from a device. On a GPU they pass through pinned memory, so the host never waits."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor for the device to read. torch reuses pinned memory only after its copies have run."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory()


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host tensor that may be read once the device has done the work queued so far."""
    return tensor.to("cpu", non_blocking=True)
