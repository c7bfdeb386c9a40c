"""Replays a trace through the real router, index and cache on simulated time."""
