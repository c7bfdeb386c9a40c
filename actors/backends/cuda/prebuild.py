"""Compiles FlashInfer's kernels into its cache, without a GPU. The Dockerfile runs this.

python -m actors.backends.cuda.prebuild bfloat16:128 bfloat16:256:window
"""

import re
import sys

import torch


def prebuild_attention(kernel: str) -> None:
    """Makes the call that a wrapper makes on its first plan. Hopper has a second kernel, for prompts."""
    from flashinfer.compilation_context import CompilationContext
    from flashinfer.prefill import get_batch_prefill_module

    parts = re.fullmatch(r"(b?float16):(\d+)(:window)?", kernel)
    if parts is None:
        sys.exit(f"{kernel!r} names no kernel; write DTYPE:HEAD_DIM or DTYPE:HEAD_DIM:window")
    dtype, head_dim, window = getattr(torch, parts[1]), int(parts[2]), bool(parts[3])
    hopper = any(major == 9 for major, _ in CompilationContext().TARGET_CUDA_ARCHS)
    for backend in ("fa2", "fa3") if hopper else ("fa2",):
        # The rest: rotary positions are applied beforehand, no soft cap, and no reduction in 16 bits.
        get_batch_prefill_module(
            backend, dtype, dtype, dtype, torch.int32, head_dim, head_dim, 0, window, False, False
        )


def prebuild_small_kernels() -> None:
    """Those of `FusedOps`, which suit every model."""
    from flashinfer import activation, norm, rope

    norm.get_norm_module()
    rope.get_rope_module()
    for name in ("silu", "gelu_tanh"):
        activation.get_act_and_mul_module(name)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        prebuild_attention(argument)
    prebuild_small_kernels()
