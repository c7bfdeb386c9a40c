"""Copies of pages between tiers, and to and from peers."""
