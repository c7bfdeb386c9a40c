"""Followers as threads. They speak real gloo, and save the seconds that a process spends importing torch."""

import threading

from actors.worker.ranks.follower import follow


class ThreadRank:
    def __init__(self, folder, rank):
        self._thread = threading.Thread(target=follow, args=(folder, rank, lambda status: None), daemon=True)
        self._thread.start()

    def exited(self):
        return not self._thread.is_alive()

    def kill(self):
        """It ends by itself once the leader hangs up."""
