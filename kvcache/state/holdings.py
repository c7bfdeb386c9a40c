"""The published pages by owner, so that a purge takes effect without visiting any of them."""

from weakref import WeakValueDictionary

from kvcache.keys import Key, Owner, Scope
from kvcache.page import Holding


class Holdings:
    def __init__(self) -> None:
        self._tenants: WeakValueDictionary[Key, WeakValueDictionary[Key, Holding]] = WeakValueDictionary()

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
