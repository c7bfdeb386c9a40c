"""What was released stays. The records beside this file were made by running the released commit."""

import asyncio
import json
from operator import attrgetter
from pathlib import Path

import pytest

import actors
import kvcache
from tests.model.checkpoints import tiny_llama
from tests.released.page_names import CASES, page_names
from tests.released.surface import surface

HERE = Path(__file__).parent


def test_every_released_name_is_still_offered():
    assert sorted(set((HERE / "surface.txt").read_text().splitlines()) - surface()) == []


@pytest.mark.parametrize("case", CASES)
def test_fingerprints_and_page_keys_are_those_of_stored_pages(case, tmp_path):
    assert page_names(case, tmp_path) == json.loads((HERE / "page_names.json").read_text())[case]


def test_the_engines_results_and_errors_have_their_documented_attributes(tmp_path):
    prompt, model = list(range(3, 40)), tiny_llama(tmp_path)
    tool = {
        "type": "function",
        "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}},
    }
    with actors.Engine(model) as engine:
        reply = engine.generate(prompt, max_tokens=2, logprobs=1, ignore_eos=True)
        *_, chunk = engine.stream(prompt, max_tokens=2)
        called = engine.chat(
            [{"role": "user", "content": "Hi"}], tools=[tool], tool_choice=tool, temperature=0
        )
        usage = "prompt_tokens completion_tokens cached_tokens cache_write_tokens"
        choice = "index text reasoning tool_calls token_ids logprobs finish_reason stop_reason"
        results = [
            (reply, "choices usage text"),
            (chunk, "choice usage"),
            (reply.choices[0], choice),
            (called.choices[0].tool_calls[0], "index id name arguments"),
            (reply.choices[0].logprobs[0], "token logprob top text_offset"),
            (chunk.usage, f"{usage} kv_cache.hit_tokens kv_cache.miss_reason"),
            (asyncio.run(engine.ascore([5], [[6]], [7])), "scores usage"),
            (engine.lookup(prompt)[0], "tier priority expires_in_ms"),
        ]
        for result, names in results:
            attrgetter(*names.split())(result)
        assert (chunk.usage.cached_tokens, called.choices[0].tool_calls[0].name) == (36, "tide")
        with pytest.raises(actors.InvalidRequestError) as refusal:
            engine.generate(prompt, temperature=-1)
        assert refusal.value.field == "temperature" and refusal.value.reason
    with pytest.raises(actors.UnavailableError):
        engine.generate(prompt)
    with pytest.raises(kvcache.InsufficientQuotaError):
        actors.Engine(model, kv_cache={"max_gpu_total_bytes": 1})
