"""Metrics, the status page and request ids."""
