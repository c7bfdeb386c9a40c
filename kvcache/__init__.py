"""A paged KV cache."""
