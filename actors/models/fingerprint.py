"""Names for all that decides a model's answers, and the contents of its pages."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from actors.backends.groups import GroupSpecs
from actors.models.layout import ModelLayout

# Change it with the order of a page's contents, so that stored pages of the old order are never read.
_PAGE_LAYOUT = "layers, key or value, tokens, heads, dim; layers, history then heads, state, dim"


def fingerprint(layout: ModelLayout, weights_digest: str) -> str:
    facts = _model_facts(layout, weights_digest)
    facts["pages"] = [_PAGE_LAYOUT, str(layout.dtype), layout.tokens_per_block]
    if layout.sharding.ranks > 1:  # One rank keeps the fingerprint under which its pages are stored.
        facts["sharding"] = [layout.sharding.tensor, layout.sharding.context]
    return _hash(facts)


def weights_id(layout: ModelLayout, weights_digest: str) -> str:
    """The same for engines that compute the same model, however they cut and shard its pages."""
    return _hash(_model_facts(layout, weights_digest))


def _group_facts(groups: GroupSpecs) -> dict[str, Any]:
    """Stored pages were hashed with a "mamba" of None in every model that has no such layers."""
    others = {group.kind: asdict(group) for group in groups if group not in groups.attention}
    assert len(others) + len(groups.attention) == len(groups), "a second group of one kind would go unhashed"
    return {"attention": list(map(asdict, groups.attention)), "mamba": None} | others


def _model_facts(layout: ModelLayout, weights_digest: str) -> dict[str, Any]:
    architecture = layout.architecture
    if architecture.spec is None:
        from actors.models.screening import settings

        model = settings(architecture.config)
    else:
        # YaRN and LongRoPE take their factor from the context length when it is not given.
        rope = architecture.config.rope_parameters, layout.max_position_tokens
        model = asdict(architecture.spec) | {"rope": rope}
    return {
        "weights": [weights_digest, str(layout.weight_dtype)],
        "model": model,
        "layers": [_group_facts(architecture.groups), architecture.places],
    }


def _hash(facts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]
