"""Compiles each Triton launch for an H100 instead of running it. It needs no GPU, and no interpreter.

As a script, it prints what the sampler compiles for calls of every shape.
"""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from actors.requests import Sampling
from actors.step import NewRow, SampleSpec
from actors.worker.samplers.device import DeviceSampler


def compile_launches():
    """Returns a list that gains the compiled kernel of each launch."""
    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def launch(kernel, grid, *arguments, **options):
        compiled.append(kernel.warmup(*arguments, grid=grid, **options))

    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(launch, kernel, grid)
    return compiled


def launch_sampler(vocab_size):
    sampler, logits = DeviceSampler(vocab_size, torch.device("cpu")), torch.zeros(17, vocab_size)
    for count, sampling, allowed in (1, Sampling(), {}), (16, Sampling(presence_penalty=1), {0: b"\1"}):
        sampler.admit([NewRow(row, (), sampling, [1], 1, 0) for row in range(count)])
        rows = np.arange(count, dtype=np.int32)
        sampler.draw_rows(logits[:count], rows, rows + 2, allowed)
        sampler.draw_spans(logits[1 : 1 + count], [SampleSpec(sampling, [1], 1)] * count)


if __name__ == "__main__":
    compiled = compile_launches()
    launch_sampler(50257)  # Odd, so that slices of the logits are not aligned.
    variants = {kernel.hash: kernel for kernel in compiled}.values()
    print(
        json.dumps([(each.name, ".target sm_90a" in each.asm["ptx"], len(each.kernel)) for each in variants])
    )
