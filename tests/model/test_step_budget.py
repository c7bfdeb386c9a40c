"""The engine tells its scheduler what attention costs in this model."""

from contextlib import aclosing, closing

import pytest

from actors.config import EngineConfig
from actors.engine.core import EngineCore
from actors.requests import GenerateRequest
from tests.model.checkpoints import tiny_llama


@pytest.mark.parametrize(("intermediate_size", "whole_steps"), [(96, False), (8192, True)])
async def test_a_prompt_beside_a_chat_is_cut_finer_only_where_attention_outweighs_the_weights(
    tmp_path, monkeypatch, intermediate_size, whole_steps
):
    model = tiny_llama(tmp_path, intermediate_size=intermediate_size)
    with closing(EngineCore(EngineConfig(model=str(model), max_num_tokens=256))) as core:
        chunks, apply = [], core._scheduler.apply

        def record(batch, results):
            chunks.extend(entry.tokens for entry in batch.scheduled if entry.tokens > 1)
            return apply(batch, results)

        monkeypatch.setattr(core._scheduler, "apply", record)
        async with aclosing(core.stream(GenerateRequest([3], 2000))) as chat:
            await anext(chat)
            [_ async for _ in core.stream(GenerateRequest([4] * 8 * 255, 1))]
    assert (chunks == [255] * 8) == whole_steps
