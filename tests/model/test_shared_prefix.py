"""Decoding sequences that share pages are attended together on the CPU, and no bit shows it."""

import pytest
import torch

from actors.step import Span
from tests.model.checkpoints import tiny_architecture
from tests.model.harness import Harness, random_tokens


@pytest.mark.parametrize(
    ("name", "heads", "head_dim"), [("llama", 2, 64), ("llama", 8, 20), ("gemma3_text", 4, 64)]
)
def test_sharing_changes_no_bit_and_spreads_no_nan(tmp_path, name, heads, head_dim):
    model = tiny_architecture(name, tmp_path, num_attention_heads=heads, head_dim=head_dim)
    harness = Harness(model, "cpu", tokens_per_block=8, slots=512, threads=1)
    spans = []
    for seed, forks in enumerate([[(160, 0), (160, 9), (152, 20), (160, 3), (8, 90)], [(96, 7)] * 9]):
        prefix, shared = random_tokens(160, seed), harness.tables(160)
        harness.run(Span(prefix, 0, shared))
        for common, own in forks:
            tables = [a[: common // 8] + b for a, b in zip(shared, harness.tables(own + 1), strict=True)]
            *tokens, last = random_tokens(own + 1, 100 + len(spans))
            if tokens:
                harness.run(Span(tokens, common, tables))
            spans.append(harness.span([last], common + own, tables))
    spans = spans[::2] + spans[1::2]
    broken = next(span for span in spans if span.start == 169)
    harness.pools[0][broken.page_tables[0][20]] = 0xFF
    spans.append(harness.span(random_tokens(5), 0, harness.tables(5)))

    together = harness.run(*spans)
    tiles = torch.from_numpy(harness.runner._shard.ops._planned[1][0][0])
    assert tiles[tiles[:, 3] > 0, 1].sum() >= 8 * heads // 2  # Most of the rows did share a tile.
    assert [result.error is not None for result in together] == [span is broken for span in spans]
    for span, result in zip(spans, together, strict=True):
        assert harness.run(span) == [result]
