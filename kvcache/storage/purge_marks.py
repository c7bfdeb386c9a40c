"""A shared folder's record of the purges whose files are not all gone: an empty file for each.

With the scope in the name there is nothing to tear, and writers need no lock between them.
"""

import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from kvcache.keys import Scope
from kvcache.storage.files import sync_folder, write_synced

_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32}|all)-[0-9a-f]+")


class PurgeMarks:
    def __init__(self, root: Path) -> None:
        self._path = root / "purges-v1"

    def add(self, scopes: Iterable[Scope]) -> None:
        self._path.mkdir(mode=0o700, exist_ok=True)
        for tenant, namespace in scopes:
            # A name of its own, or a scan that began earlier would take this mark away with the one it saw.
            name = f"{tenant.hex()}-{namespace.hex() if namespace else 'all'}-{secrets.token_hex(8)}"
            write_synced(self._path / name, b"")
        sync_folder(self._path)
        sync_folder(self._path.parent)

    def read(self) -> dict[str, Scope]:
        """By the mark's name."""
        try:
            names = filter(None, map(_NAME.fullmatch, os.listdir(self._path)))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {
            name[0]: Scope(bytes.fromhex(name[1]), None if name[2] == "all" else bytes.fromhex(name[2]))
            for name in names
        }

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._path / name).unlink(missing_ok=True)
