"""The settings of one engine."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from kvcache.config import KvCacheConfig, Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class EngineConfig(Settings):
    model: str = Field(DEFAULT_MODEL, min_length=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    backend: Literal["auto", "reference", "cpu", "cuda"] = "auto"
    max_seq_len: int | None = Field(None, ge=2)
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    max_queued_requests: PositiveInt = 1024
    overlap_steps: bool | None = None  # Plan a step while the last one computes. None is on a GPU only.
    step_timeout_s: PositiveFloat = 300.0  # A step that takes longer makes the engine unhealthy.
    tensor_parallel_size: int = 1
    context_parallel_size: int = 1
    kv_cache: KvCacheConfig = Field(default_factory=KvCacheConfig)

    @field_validator("tensor_parallel_size", "context_parallel_size")
    @classmethod
    def _one_gpu(cls, size: int) -> int:
        if size != 1:
            raise ValueError("must be 1: a replica runs on one GPU")
        return size
