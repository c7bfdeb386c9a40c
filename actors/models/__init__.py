"""Checkpoints, and the architectures that Saltern runs."""
