"""A router over a mirror that the test fills by hand."""

from kvcache import Chain, Tier, namespace_key
from router.index.mirror import Mirror
from router.index.records import IndexedReplica, Position, pack_move, page_id
from router.layout import PageLayout
from router.policy import Candidates, Router
from tests.sim.cluster_parts import status

SIZE = 16


def keys_of(blocks, salt=None, suffix=()):
    return Chain(namespace_key("model", salt=salt), SIZE, [*range(blocks * SIZE), *suffix]).keys


class Ingress:
    def __init__(self, names="ab", policy="cost", peer_fetch=True, **layout):
        self.now = 100.0
        self.mirror = Mirror()
        self.router = Router(self.mirror, policy, peer_fetch=peer_fetch)
        self.layout = PageLayout(SIZE, **layout)
        self.statuses = dict.fromkeys(names, status())
        self.hear()

    def hear(self, age_s=0.0, **statuses):
        self.statuses |= statuses
        members = [
            IndexedReplica(
                name, Position("", 0), b"" if name in self.mirror.replicas else None, each.encode(), age_s
            )
            for name, each in self.statuses.items()
        ]
        for member in self.mirror.update(members, self.now):
            self.mirror.loaded(member)

    def store(self, name, keys, tier=Tier.DEVICE, group=0):
        self.mirror.apply(name, b"".join(pack_move(page_id(group, key), tier) for key in keys))

    def route(self, keys, among=None, short_key=None, **options):
        candidates = Candidates(among or self.mirror.replicas, self.layout, keys, short_key)
        return self.router.route([candidates], len(keys) * SIZE + 5, self.now, **options)

    def finish(self, route, decode_s=0.1):
        self.now += route.expected_s
        self.router.first_token(route, self.now)
        self.now += decode_s
        self.router.finish(route, self.now)

    def serve(self, keys, **options):
        route = self.route(keys, **options)
        self.finish(route)
        return route
