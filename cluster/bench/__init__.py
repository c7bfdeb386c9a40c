"""Load for any OpenAI-compatible server: the benchmark and the soak."""
