"""Replicas that span several GPUs. Rank 0 leads: it has the scheduler, the cache's books and the disk."""
