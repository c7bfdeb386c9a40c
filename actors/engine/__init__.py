"""The loop that plans, runs and applies steps."""
