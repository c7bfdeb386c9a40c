"""Which pages exist, where they lie, and who refers to them."""
