"""One lease's pages in one layer group, for each kind of group."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvcache.copies import PageCopy
from kvcache.groups import LayerGroup, blocks_for
from kvcache.keys import PUBLIC_TENANT, TOKEN_BYTES, Chain, Owner
from kvcache.page import NO_SLOT, Page
from kvcache.retention import DEFAULT_PRIORITY, PLAIN_USE, BlockClaims
from kvcache.sequence.matching import Found
from kvcache.state.claims import Claims
from kvcache.state.page_store import PageStore
from kvcache.tiers import Tier

_ANY_LENGTH = 2**31 - 1


@dataclass(slots=True)
class LeaseContext:
    """What all the tables of one lease share."""

    store: PageStore
    claims: Claims
    chain: Chain
    wishes: BlockClaims
    prompt_tokens: int
    has_retention: bool
    owner: Owner
    order: int
    # Token counts at which a later request is likely to resume, in rising order.
    landmarks: list[int]
    fresh: list[tuple[int, Page]] = field(default_factory=list)  # Just published, with their blocks.
    pinned: bool = False  # A later step is using the slots, so no page may be swapped for another.


class BlockTable:
    """A page for each block of a full-attention group."""

    recurrent = False
    _covers = True  # A page also serves every shorter run of its tokens.

    def __init__(self, context: LeaseContext, index: int, found: Found, publishes: bool) -> None:
        self.context = context
        self.index = index
        self.size = context.chain.tokens_per_block
        self.publishes = publishes
        self.pages = list(found.pages)
        self.slots: list[int] = []  # Of the leading pages that are known to be on the device.
        self.source = found.source  # Locked and not claimed, until the first step has copied it.
        self._done = len(self.pages)  # The leading blocks that are published, or never will be.
        self._claimed: list[Page] = []  # Others' pages of blocks that this lease computed again.

    def live(self) -> list[Page]:
        return self.pages  # type: ignore[return-value]  # Only a window leaves holes.

    def start(self) -> None:
        """Claim what was found."""
        context = self.context
        context.claims.claim(self.live()[: self._done], context.wishes.first(self._done), context.order)
        self._learn_tokens()

    def lacking(self, tokens: int, later_tokens: int) -> int:
        """How many new pages it takes to compute up to `tokens` now and `later_tokens` in the end."""
        return max(0, blocks_for(max(tokens, later_tokens), self.size) - len(self.pages))

    def wanted(self, count: int, resumes: bool) -> list[int]:
        """For each shard, the device slots that it takes to grow by `count` pages, and to resume."""
        shards, first = self.context.store.shards, len(self.pages)
        slots = [len(range((shard - first) % shards, count, shards)) for shard in range(shards)]
        for page in (*self.live(), self.source) if resumes else ():
            if page is not None and not page.locks:
                slots[page.shard] += 1
        return slots

    def grow(self, count: int) -> None:
        self.pages += [self._new_page(len(self.pages) + offset) for offset in range(count)]

    def add_block(self, tokens: int) -> Page | None:
        """The page that it lacks to compute up to `tokens`, with no slot yet. None if the pool is in use."""
        block, store = len(self.pages), self.context.store
        device = store.device[self.index][block % store.shards]
        if self.room_tokens() >= tokens or block > len(self.slots) or device.in_use >= device.total:
            return None
        self.pages.append(page := self._new_page(block))
        return page

    def unplaced(self) -> list[Page]:
        """The pages that are not on the device yet. Brings `slots` up to date."""
        rest = self.pages[len(self.slots) :]
        away = [page for page in (*rest, self.source) if page and not _usable(page)]
        if not away:
            self.slots += [page.slot if page else NO_SLOT for page in rest]
        return away

    def copies(self, computed: int) -> list[PageCopy]:
        if self.source is None:
            return []
        return [PageCopy(self.index, self.source.slot, self.slots[computed // self.size])]

    def commit(self, computed: int) -> None:
        self.drop_source()
        while self._done < computed // self.size:
            if self.publishes:
                page = self.pages[self._done]
                assert page is not None
                page = self.pages[self._done] = self._publish(page, self._done)
                self.slots[self._done] = page.slot
            self._done += 1

    def room_tokens(self) -> int:
        """How far the sequence can go with no page to add."""
        return len(self.slots) * self.size

    def next_event(self, computed: int) -> int:
        """The first count after this one at which a commit has a page to publish or let go."""
        return computed - computed % self.size + self.size

    def release_duplicates(self) -> int:
        """Stop referring to the pages of which this lease has a copy of its own. Returns how many."""
        claimed, self._claimed = self._claimed, []
        self.context.claims.release(claimed)
        return len(claimed)

    def drop_source(self) -> None:
        if self.source is not None:
            self.context.store.unlock([self.source], None)
            self.source = None

    def suspend(self) -> None:
        self.context.store.unlock(self.live(), self.context.store.stamps)
        self.slots.clear()

    def release(self, computed: int, running: bool) -> None:
        """`computed` is 0 if nothing more may be published."""
        block, rest = divmod(computed, self.size)
        if rest and self.publishes and self.source is None and (page := self.pages[block]):
            self._publish_tail(page, block, rest)
        self.drop_source()
        self.context.claims.release(self.live())
        self.context.claims.release(self._claimed)
        if running:
            self.suspend()

    def fork(self, tokens: int, computed: int) -> Found | None:
        whole, rest = divmod(tokens, self.size)
        return Found(self.pages[:whole], self.pages[whole] if rest else None)

    def priorities(self) -> list[int | None]:
        return [page.priority if page else None for page in self.pages]

    def _learn_tokens(self) -> None:
        """Let pages that came from disk or from a peer serve matches that end inside them."""
        for page, label in zip(self.pages[: self._done], self.context.chain.blocks, strict=False):
            if page and page.label != label and page.published:
                self.context.store.trees[self.index].relabel(page, label)

    def _new_page(self, block: int) -> Page:
        priority = self.context.wishes[block].priority
        priority = DEFAULT_PRIORITY if priority is None else priority
        page = Page(self.index, self._owner(block), priority, block % self.context.store.shards)
        page.refs = 1
        self.context.store.lock([page])
        return page

    def _owner(self, block: int) -> Owner:
        public = self.context.chain.public
        return Owner(PUBLIC_TENANT, public.root) if block < public.blocks else self.context.owner

    def _let_go(self, pages: list[Page], stamps: Iterable[int]) -> None:
        self.context.claims.release(pages)
        self.context.store.unlock(pages, stamps)

    def _publish(self, own: Page, block: int) -> Page:
        """Returns the page that serves the block from now on: one that exists already is adopted."""
        context, store, chain = self.context, self.context.store, self.context.chain
        tree = store.trees[self.index]
        page = tree.find(chain.keys[block])
        if page is None:
            store.publish(own, chain.keys[block], chain.parent_key(block), chain.blocks[block], computed=True)
            context.claims.create(own, context.wishes[block], context.order)
            context.fresh.append((block, own))
            return own
        context.claims.claim([page], [context.wishes[block]], context.order)
        # While a fork is about to copy this page its slot stays in use, and adopting would take a second.
        if context.pinned or own.locks > 1 or (page.tier is not Tier.DEVICE and page.busy):
            self._claimed.append(page)
            return own
        store.lock([page])
        if page.tier is not Tier.DEVICE:
            store.take_over_slot(page, own)
        if page.label != chain.blocks[block]:
            tree.relabel(page, chain.blocks[block])
        self._let_go([own], store.stamps)
        return page

    def _publish_tail(self, own: Page, block: int, tokens: int) -> None:
        context, store = self.context, self.context.store
        if own.published or own.busy or own.refs > 1 or own.tier not in (Tier.DEVICE, Tier.HOST):
            return
        tree, claim = store.trees[self.index], context.wishes[block]
        parent, label = context.chain.parent_key(block), context.chain.encoded(block)[: tokens * TOKEN_BYTES]
        key = context.chain.key_at(block * self.size + tokens)
        if page := tree.find(key):
            context.claims.claim([page], [claim], context.order)
            self._claimed.append(page)
            store.touch(page)
        elif not (claim is PLAIN_USE and self._covers and tree.closest_child(parent, label)[1] == tokens):
            store.publish(own, key, parent, label, computed=True, partial=True)
            context.claims.create(own, claim, context.order)
            shorter = tree.previous_sibling(own)
            if self._covers and own.plain and shorter and shorter.plain and label.startswith(shorter.label):
                store.forget(shorter)


class WindowTable(BlockTable):
    """Lets go of each page as the window passes it."""

    def __init__(
        self, context: LeaseContext, index: int, found: Found, publishes: bool, group: LayerGroup
    ) -> None:
        super().__init__(context, index, found, publishes)
        self._group = group
        self._passed = 0

    def live(self) -> list[Page]:
        return [page for page in self.pages if page]

    def start(self) -> None:
        context = self.context
        wishes = [context.wishes[block] for block, page in enumerate(self.pages[: self._done]) if page]
        context.claims.claim(self.live()[: len(wishes)], wishes, context.order)
        self._learn_tokens()

    def lacking(self, tokens: int, later_tokens: int) -> int:
        return super().lacking(tokens, 0)

    def commit(self, computed: int) -> None:
        super().commit(computed)
        store = self.context.store
        passed = self._group.passed_blocks(computed, self.size)
        for block in range(max(passed.start, self._passed), passed.stop):
            if page := self.pages[block]:
                self.pages[block], self.slots[block] = None, NO_SLOT
                # Or one long prompt would flush the windows of all other conversations with its own past.
                self._let_go([page], store.stamps if self._near_landmark(block) else store.early_stamps)
        self._passed = passed.stop

    def next_event(self, computed: int) -> int:
        return min(super().next_event(computed), self._group.next_slide(computed, self.size))

    def release(self, computed: int, running: bool) -> None:
        # A match of whole blocks ends a little sooner, and may need a block that the window has passed.
        store, earlier = self.context.store, computed - computed % self.size
        for block in range(self._group.passed_blocks(earlier, self.size).stop, min(self._passed, self._done)):
            if page := store.trees[self.index].pages.get(self.context.chain.keys[block]):
                store.touch(page)
        super().release(computed, running)

    def fork(self, tokens: int, computed: int) -> Found | None:
        if all(self.pages[block] for block in self._group.needed_blocks(tokens, self.size)):
            return super().fork(tokens, computed)
        return None

    def _near_landmark(self, block: int) -> bool:
        return any(
            self._group.passed_blocks(tokens, self.size).stop <= block < blocks_for(tokens, self.size)
            for tokens in self.context.landmarks
        )


class StateTable(BlockTable):
    """One private state. A snapshot is a copy of it that the next step makes before it computes."""

    recurrent = True
    _covers = False

    def __init__(self, context: LeaseContext, index: int, found: Found, publishes: bool, tokens: int) -> None:
        super().__init__(context, index, found, publishes)
        self._computed = tokens
        self._snapshot_due = False

    def start(self) -> None:
        if self.source is not None and self.source.published:
            wish = self.context.wishes[(self._computed - 1) // self.size]
            self.context.claims.claim([self.source], [wish], self.context.order)
            self.context.claims.release([self.source])
            self.context.store.touch(self.source)

    def lacking(self, tokens: int, later_tokens: int) -> int:
        return 0 if self.pages else 1

    def grow(self, count: int) -> None:
        super().grow(count)
        (device,) = self.context.store.device[self.index]
        if self._snapshot_due and len(self.pages) == 1 and device.in_use < device.total:
            self.pages.append(self._new_page(self._computed // self.size - 1))

    def add_block(self, tokens: int) -> Page | None:
        return None

    def copies(self, computed: int) -> list[PageCopy]:
        if self.source is not None:
            return [PageCopy(self.index, self.source.slot, self.slots[0])]
        return [PageCopy(self.index, self.slots[0], slot) for slot in self.slots[1:]]

    def commit(self, computed: int) -> None:
        self.drop_source()
        if len(self.pages) > 1:
            self._keep(self.pages.pop(), self._computed // self.size - 1)
            del self.slots[1:]
        self._computed = computed
        self._snapshot_due = (
            self.publishes and computed in self.context.landmarks and computed % self.size == 0
        )

    def room_tokens(self) -> int:
        return 0 if self._snapshot_due else _ANY_LENGTH

    def suspend(self) -> None:
        if len(self.pages) > 1:
            self._let_go(self.live()[1:], self.context.store.stamps)
            del self.pages[1:]
        super().suspend()

    def release(self, computed: int, running: bool) -> None:
        state = self.pages[0] if self.pages else None
        private = computed > self.context.chain.public.blocks * self.size
        if private and self.publishes and self.source is None and state and state.locks <= running:
            block, rest = divmod(computed, self.size)
            priority = self.context.wishes[(computed - 1) // self.size].priority
            state.priority = DEFAULT_PRIORITY if priority is None else priority
            if rest:
                self._publish_tail(state, block, rest)
            elif running and _usable(state):
                self.pages[0] = self._publish(state, block - 1)
        self.drop_source()
        self.context.claims.release((*self.live(), *self._claimed))
        if running:
            super().suspend()

    def fork(self, tokens: int, computed: int) -> Found | None:
        return Found([], self.pages[0]) if tokens == computed else None

    def priorities(self) -> list[int | None]:
        priority = self.context.wishes[max(0, self._computed - 1) // self.size].priority
        return [DEFAULT_PRIORITY if priority is None else priority]

    def _owner(self, block: int) -> Owner:
        # The first page is the state itself.
        return super()._owner(block) if self.pages else self.context.owner

    def _keep(self, snapshot: Page | None, block: int) -> None:
        assert snapshot is not None
        self._let_go(
            [self._publish(snapshot, block) if self.publishes else snapshot], self.context.store.stamps
        )


def _usable(page: Page) -> bool:
    # A private page that is being copied out must not be written, or the copy would be torn.
    return page.tier is Tier.DEVICE and (page.published or not page.busy)


def table_for(
    context: LeaseContext, index: int, group: LayerGroup, found: Found, tokens: int, publishes: bool
) -> BlockTable:
    if group.recurrent:
        return StateTable(context, index, found, publishes, tokens)
    if group.slides:
        return WindowTable(context, index, found, publishes, group)
    return BlockTable(context, index, found, publishes)
