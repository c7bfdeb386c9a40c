"""Models that run in transformers' own code, with paged attention plugged into it."""
