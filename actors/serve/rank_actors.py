"""Followers as Ray actors, each in its own bundle of the replica's placement group."""

import os
import time
from pathlib import Path
from typing import Any

import ray
from ray.util import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.worker.ranks.follower import follow

_GRACE_S = 3.0


def _leave(status: int) -> None:
    time.sleep(_GRACE_S)  # Ray is about to end this actor, and would report an exit of its own as a crash.
    os._exit(status)


class Rank:
    """Ray starts and ends it. Its one call lasts as long as the replica does."""

    def follow(self, folder: Path, rank: int) -> None:
        # Serve would take minutes over a frozen replica, and all its GPUs would wait.
        follow(folder, rank, _leave, kills_frozen_leader=True)


class ActorRank:
    def __init__(self, folder: Path, rank: int) -> None:
        group = get_current_placement_group()
        if group is None or group.bundle_count <= rank:
            raise ValueError(
                "the Replica deployment needs one of placement_group_bundles for each rank, "
                "which is tensor_parallel_size times context_parallel_size"
            )
        bundle = group.bundle_specs[rank]
        actor: Any = ray.remote(Rank).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank),
        )
        self._actor = actor.remote()
        self._call = self._actor.follow.remote(folder, rank)

    def exited(self) -> bool:
        return bool(ray.wait([self._call], timeout=0)[0])

    def kill(self) -> None:
        ray.kill(self._actor)
