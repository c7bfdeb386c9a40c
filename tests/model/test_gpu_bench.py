"""The code that measures a GPU, on a tiny shape and without one."""

import math

import torch

from cluster.bench.gpu import H100_TARGETS, measure
from cluster.bench.gpu_workloads import Sizes
from cluster.bench.random_llama import Shape


def test_the_default_shape_has_the_parameters_of_llama_3_8b():
    shape = Shape()
    embedding, norms = shape.vocab_size * shape.hidden_size, 65 * shape.hidden_size
    assert shape.bytes_read_per_token // 2 + embedding + norms == 8_030_261_248


def test_every_workload_gets_a_measurement():
    sizes = Sizes(3, 8, 200, prefill_tokens=64, copied_pages=8, stream_bytes=1 << 14, matrix_size=32)
    results = measure(Shape(2, 64, 96, 4, 2, 64, 300, 512), sizes, torch.device("cpu"), lambda: 0.5)
    assert results.keys() == {*H100_TARGETS, "batch", "suffix", "mixed"}
    assert all(0 < value < math.inf for result in results.values() for value in result.values())
    assert results["busy"]["share"] == 0.5
