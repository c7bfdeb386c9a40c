"""The media that a page can lie on."""

from enum import IntEnum


class Tier(IntEnum):
    """Ordered from fast to slow."""

    DEVICE = 0
    HOST = 1
    DISK = 2

    @property
    def label(self) -> str:
        """The name in configuration, replies and events."""
        return self.name.lower()
