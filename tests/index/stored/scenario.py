"""What make.py stores and the test asks for. It imports only what every release has under the same name."""

import numpy as np
from safetensors.numpy import load_file, save_file

from actors.requests import CachePolicy, GenerateRequest, Sampling
from kvcache.keys import Owner, Scope
from kvcache.purges import Purge
from tests.model.checkpoints import tiny_llama

KV_CACHE = {"max_tokens": 256, "disk_cache_size": "1MiB"}
PROMPT = list(range(3, 36))  # Two blocks and a token.
PURGE = Purge(Scope(*Owner.of("acme", "purged")), 1_700_000_000.0)
SCOPE, REPLICA = "session/saltern", "replica"


def fixed_model(folder):
    """Its weights come from arithmetic, since torch's random numbers may change with its version."""
    file = tiny_llama(folder, num_key_value_heads=1, head_dim=8) / "model.safetensors"
    weights = {}
    for index, (name, old) in enumerate(sorted(load_file(file).items())):
        steps = (np.arange(old.size, dtype=np.int64) + 1000 * index) ** 2 * 7919 % 1021
        weights[name] = ((steps - 510) / 2048 + (old.ndim == 1)).astype(np.float32).reshape(old.shape)
    save_file(weights, file, {"format": "pt"})
    return str(folder)


async def ask(engine, salt, **policy):
    """The tokens that hit, and the answer."""
    cache = CachePolicy(tenant="acme", salt=salt, **policy)
    request = GenerateRequest(PROMPT, 8, sampling=Sampling(temperature=0), cache=cache)
    updates = [update async for update in engine.stream(request)]
    return updates[0].report.cached_tokens, [token for update in updates for token in update.tokens]
