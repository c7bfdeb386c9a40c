"""The operations that a model is made of, for each kind of processor."""
