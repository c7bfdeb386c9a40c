"""One sequence's use of the cache: its prefix match, its lease and its block tables."""
