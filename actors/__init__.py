"""All that runs on a GPU host."""
