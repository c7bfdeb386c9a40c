"""The CUDA backend, on FlashInfer's kernels."""
