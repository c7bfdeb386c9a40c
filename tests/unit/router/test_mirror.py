import random
from itertools import takewhile

from kvcache import Tier
from router.index.mirror import Match
from router.index.records import REMOVED
from tests.sim.cluster_parts import status
from tests.unit.router.kit import Ingress, keys_of


def test_matches_equal_a_walk_through_each_replica_while_replicas_come_and_go():
    rng, keys = random.Random(0), keys_of(12)
    ingress, held = Ingress(""), {}
    for step in range(400):
        if len(held) < 40:
            held[str(step)] = dict.fromkeys(keys[: rng.randrange(13)], Tier.DEVICE)
            ingress.hear(**{str(step): status()})
            ingress.store(str(step), held[str(step)])
        name, key, code = rng.choice(list(held)), rng.choice(keys), rng.choice([*Tier, REMOVED])
        ingress.store(name, [key], code)
        held[name][key] = code
        if rng.random() < 0.1:
            del held[name], ingress.statuses[name]
            ingress.hear()
        if rng.random() < 0.2:
            ingress.mirror.sweep()

        expected = {}
        for name, codes in held.items():
            if tiers := list(takewhile(lambda code: code != REMOVED, (codes.get(k, REMOVED) for k in keys))):
                expected[name] = Match(len(tiers), tiers.count(Tier.HOST), tiers.count(Tier.DISK))
        assert ingress.mirror.match(keys) == expected


def test_the_pages_of_a_departed_replica_are_swept_in_slices():
    ingress = Ingress()
    ingress.store("a", [number.to_bytes(16) for number in range(20_000)])
    ingress.store("b", keys_of(3))
    del ingress.statuses["a"]
    ingress.hear()
    assert ingress.mirror.sweep() and 3 < len(ingress.mirror) < 20_000
    while ingress.mirror.sweep():
        pass
    assert len(ingress.mirror) == 3
