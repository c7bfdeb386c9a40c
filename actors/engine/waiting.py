"""The jobs that have not started, with a line for each tenant."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from actors.engine.job import Job
from actors.requests import QueueFullError


class WaitingRoom:
    """Tenants take turns, and each one's jobs keep their order."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lines: dict[str, deque[Job]] = {}  # The tenant whose turn it is comes first.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Job]:
        for turn in zip_longest(*self._lines.values()):
            yield from filter(None, turn)

    def __contains__(self, job: Job) -> bool:
        return job in self._lines.get(job.policy.tenant, ())

    def line(self, tenant: str) -> Iterable[Job]:
        return self._lines.get(tenant, ())

    def add(self, job: Job) -> Job | None:
        """When the room is full, the longest line gives up its last job, which is returned."""
        line = self._lines.get(job.policy.tenant, deque())
        turned_away = None
        if self._count >= self._capacity:
            longest = max(self._lines.values(), key=len)
            if len(longest) <= len(line) + 1:
                raise self.full()
            turned_away = longest[-1]
            self.remove(turned_away)
        self._lines.setdefault(job.policy.tenant, line).append(job)
        self._count += 1
        return turned_away

    def remove(self, job: Job, *, served: bool = False) -> None:
        tenant = job.policy.tenant
        line = self._lines[tenant]
        line.remove(job)
        self._count -= 1
        if served or not line:
            del self._lines[tenant]
        if served and line:
            self._lines[tenant] = line

    def full(self) -> QueueFullError:
        return QueueFullError(f"{self._capacity} requests are waiting already")
