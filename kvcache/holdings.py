"""The published pages by owner, so that a purge takes effect without visiting any of them."""

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from kvcache.keys import Key, Owner, Scope

if TYPE_CHECKING:
    from kvcache.page import Page

_ByNamespace = WeakValueDictionary[Key, "Holding"]


class Holding:
    """What one owner has published since its last purge. It lasts while a page or a ghost refers to it."""

    __slots__ = ("__weakref__", "_siblings", "pages", "purged")

    def __init__(self, siblings: _ByNamespace | None = None) -> None:
        self.pages: dict[Page, None] = {}  # Oldest first.
        self.purged = False
        self._siblings = siblings  # Keeps its tenant's entry alive.

    def discard(self, page: "Page") -> None:
        self.pages.pop(page, None)
        if not self.pages:
            self.pages.clear()  # A dict keeps its largest size otherwise, and ghosts keep the dict.


UNPUBLISHED = Holding()


class Holdings:
    def __init__(self) -> None:
        self._tenants: WeakValueDictionary[Key, _ByNamespace] = WeakValueDictionary()

    def of(self, owner: Owner) -> Holding:
        if (namespaces := self._tenants.get(owner.tenant)) is None:
            namespaces = self._tenants[owner.tenant] = WeakValueDictionary()
        if (holding := namespaces.get(owner.namespace)) is None:
            holding = namespaces[owner.namespace] = Holding(namespaces)
        return holding

    def purge(self, scope: Scope) -> list[Holding]:
        """Mark the scope's holdings, and return them. What it publishes from now on goes into new ones."""
        if scope.namespace is None:
            namespaces = self._tenants.pop(scope.tenant, None)
            holdings = list(namespaces.values()) if namespaces else []
        else:
            namespaces = self._tenants.get(scope.tenant)
            holdings = [holding] if namespaces and (holding := namespaces.pop(scope.namespace, None)) else []
        for holding in holdings:
            holding.purged = True
        return holdings
