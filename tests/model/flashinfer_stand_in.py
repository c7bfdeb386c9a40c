"""Runs FlashInfer's own Python wrappers on the CPU, with torch in place of the module that nvcc compiles.

The real kernel casts raw pointers and checks little. This one refuses whatever that one would misread.
It patches private names, which is why FlashInfer's version is pinned.
"""

import os
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch

NON_CAUSAL, CAUSAL, MULTI_ITEM = 0, 1, 3
FREE_BYTES = 1 << 30


class Kernel:
    """The fa2 batch prefill module, which tensor-core decode uses too."""

    ragged_run = None

    def __init__(self, name, calls):
        self._name = name
        self._calls = calls

    def plan(self, floats, ints, pinned, qo_indptr, kv_indptr, kv_lens, rows, spans, *settings):
        query_heads, kv_heads, page_size, graph, head_dim, value_dim, _, window_left, *_ = settings
        self._calls["plan"] += 1
        assert floats.dtype == torch.uint8 and floats.numel() >= 128 << 20
        check_array(qo_indptr, torch.int32, spans + 1)
        check_array(kv_indptr, torch.int32, spans + 1)
        assert qo_indptr[0] == kv_indptr[0] == 0 and qo_indptr[-1] == rows
        assert (qo_indptr.diff() > 0).all() and (qo_indptr.diff() <= kv_lens).all()
        assert head_dim == value_dim and head_dim in (64, 128, 256) and query_heads % kv_heads == 0
        assert not graph and f"use_swa_{window_left >= 0}" in self._name
        return SimpleNamespace(
            window_left=window_left,
            indices=[qo_indptr.tolist(), kv_indptr.tolist()],
            query_shape=(rows, query_heads, head_dim),
            page_shape=(page_size, kv_heads, head_dim),
        )

    def paged_run(self, floats, ints, plan, q, k, v, qo_indptr, kv_indptr, slots, last_lens, out, *rest):
        lse, mode, layout, window_left, _, custom_mask, _, _, prefixes, positions, longest, *rest = rest
        key_scales, value_scales, soft_cap, scale, _, _, positions_stride = rest
        self._calls["run"] += 1
        assert (lse, custom_mask, key_scales, value_scales) == (None,) * 4
        assert (layout, window_left, soft_cap) == (0, plan.window_left, 0)
        self._check_tensors(plan, q, k, v, out)
        spans = len(plan.indices[0]) - 1
        assert [qo_indptr.tolist(), kv_indptr.tolist()] == plan.indices
        check_array(slots, torch.int32, int(kv_indptr[-1]))
        check_array(last_lens, torch.int32, spans)
        assert slots.min() >= 0 and slots.max() < len(k)
        assert last_lens.min() >= 1 and last_lens.max() <= k.shape[1]
        assert mode in (NON_CAUSAL, CAUSAL, MULTI_ITEM)
        if mode == MULTI_ITEM:
            self._calls["multi-item run"] += 1
            check_array(prefixes, torch.uint32, spans)
            check_array(positions, torch.uint16, spans * positions_stride)
            check_array(longest, torch.uint16, spans)

        for span in range(spans):
            rows = slice(qo_indptr[span], qo_indptr[span + 1])
            table = slots[kv_indptr[span] : kv_indptr[span + 1]]
            length = (len(table) - 1) * k.shape[1] + int(last_lens[span])
            key = torch.arange(length)
            query = key[length - len(q[rows]) :, None]
            visible = (key <= query) | (mode == NON_CAUSAL)
            if window_left >= 0:
                visible &= key >= query - window_left
            if mode == MULTI_ITEM:
                prefix = int(prefixes[span])
                own = positions.long().view(spans, -1)[span, : length - prefix]
                assert len(own) == length - prefix and own.max() <= int(longest[span])
                reach = torch.cat([key[:prefix] + 1, own])[query]
                visible &= (key < prefix) | (key > query - reach)
            keys, values = (pages[table].flatten(0, 1)[:length] for pages in (k, v))
            out[rows] = attention(q[rows], keys, values, visible, scale)

    def _check_tensors(self, plan, q, k, v, out):
        short_name = {torch.float16: "f16", torch.bfloat16: "bf16"}[q.dtype]
        assert q.dtype == k.dtype == v.dtype == out.dtype
        assert all(f"dtype_{part}_{short_name}_" in self._name for part in ("q", "kv", "o"))
        assert "dtype_idx_i32_" in self._name and "posenc_0_" in self._name
        assert q.shape == out.shape == plan.query_shape and out.is_contiguous()
        assert k.shape[1:] == v.shape[1:] == plan.page_shape and k.stride() == v.stride()
        for tensor in q, k, v, out:  # The kernel loads sixteen bytes at a time.
            assert tensor.data_ptr() % 16 == 0 and tensor.stride(-1) == 1
            assert all(stride % 8 == 0 for stride in tensor.stride()[:-1])


def check_array(tensor, dtype, length):
    assert (tensor.dtype, tensor.shape) == (dtype, (length,)) and tensor.is_contiguous()


def attention(queries, keys, values, visible, scale):
    keys, values = (x.float().repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), values)


def lazy_zeros(*shape, zeros=torch.zeros, **options):
    """The workspace is never touched here, and numpy's zeros cost nothing until they are."""
    if options.get("dtype") == torch.uint8 and shape == (128 << 20,):
        return torch.from_numpy(np.zeros(shape, np.uint8))
    return zeros(*shape, **options)


def emulate_gpu(monkeypatch):
    """Make the cuda backend run on the CPU. Returns a count of the calls that reach the kernel."""
    os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
    from flashinfer import decode, prefill
    from flashinfer.jit.core import JitSpec

    calls = Counter()
    kernels = {}
    empty = torch.empty
    build_module = prefill.get_batch_prefill_module.__wrapped__  # Past the cache, which outlives this patch.

    def module(*settings):
        if settings not in kernels:
            assert settings[0] == "fa2"
            calls["compile"] += 1
            kernels[settings] = build_module(*settings)
        return kernels[settings]

    monkeypatch.setattr(JitSpec, "build_and_load", lambda spec: Kernel(spec.name, calls))
    for wrappers in prefill, decode:
        monkeypatch.setattr(wrappers, "get_batch_prefill_module", module)
        monkeypatch.setattr(wrappers, "device_support_pdl", lambda device: False)
    monkeypatch.setattr("flashinfer.jit.core.check_cuda_arch", lambda: None)
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
    monkeypatch.setattr(torch, "zeros", lazy_zeros)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (FREE_BYTES, 2 * FREE_BYTES))
    stream = SimpleNamespace(synchronize=lambda: calls.update(["synchronize"]))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
    monkeypatch.setattr("actors.backends.cuda.current_device", lambda: torch.device("cpu"))
    return calls
