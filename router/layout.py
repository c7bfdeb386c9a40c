"""How much of a prompt each replica can reuse, given how its cache cuts prompts into pages."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from kvcache.groups import HeldBlocks, LayerGroup, common_prefix
from kvcache.keys import Key
from kvcache.tiers import Tier
from router.index.mirror import Match, Mirror

_ONE_GROUP = (LayerGroup("full", 1),)


class PageLayout:
    def __init__(self, tokens_per_block: int, groups: Sequence[LayerGroup] = _ONE_GROUP) -> None:
        self.tokens_per_block = tokens_per_block
        required = [(index, group) for index, group in enumerate(groups) if not group.optional]
        self._chained = [index for index, group in required if group.reach_blocks(tokens_per_block) is None]
        self._unchained = [(index, group) for index, group in required if index not in self._chained]
        self.pages_per_block = len(self._chained)  # Of the groups that keep every block.

    def match(self, mirror: Mirror, keys: Sequence[Key]) -> dict[str, Match]:
        """By replica. A prefix counts only where every required layer group can resume after it."""
        matches = None
        for index in self._chained:
            found = mirror.match(keys, index)
            matches = (
                found if matches is None else {n: min(m, found[n]) for n, m in matches.items() if n in found}
            )
        if matches is None:
            matches = dict.fromkeys(mirror.replicas, Match(len(keys)))
        if self._unchained:
            matches = {name: self._narrow(mirror, keys, name, match) for name, match in matches.items()}
        return matches

    def _narrow(self, mirror: Mirror, keys: Sequence[Key], replica: str, match: Match) -> Match:
        """The groups that keep every block can resume anywhere within `match`. The others may not."""
        size = self.tokens_per_block
        views = [
            (group, HeldBlocks(partial(mirror.tier_plus_one, replica, index, keys), size))
            for index, group in self._unchained
        ]
        tokens, _ = common_prefix(views, match.blocks * size)
        host, disk = match.host_blocks, match.disk_blocks
        for group, held in views:
            tiers = Counter(map(held.has, group.needed_blocks(tokens, size)))
            host, disk = max(host, tiers[Tier.HOST + 1]), max(disk, tiers[Tier.DISK + 1])
        return Match(blocks := tokens // size, min(blocks, host), min(blocks, disk))
