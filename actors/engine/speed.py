"""What a step costs on this machine, as a line through the steps that it has run."""

_MEMORY = 0.98


class StepClock:
    """Fits `seconds = step_s + tokens * token_s` through the means of small steps and of large ones.

    Each mean forgets only when it is fed, so a long run of decoding does not erase the speed of prefill.
    """

    LARGE_TOKENS = 32

    def __init__(self) -> None:
        self._sums = {False: [0.0, 0.0, 0.0], True: [0.0, 0.0, 0.0]}  # Steps, tokens and seconds.

    def record(self, tokens: int, seconds: float) -> None:
        sums = self._sums[tokens >= self.LARGE_TOKENS]
        sums[:] = [_MEMORY * old + new for old, new in zip(sums, (1, tokens, seconds), strict=True)]

    def line(self) -> tuple[float, float]:
        """`step_s` and `token_s`."""
        means = [(tokens / steps, seconds / steps) for steps, tokens, seconds in self._sums.values() if steps]
        (few, short_s), (many, long_s) = means[0], means[-1]
        # On a fast device both can take the same time, and noise must not make tokens look free.
        token_s = max((long_s - short_s) / max(1.0, many - few), long_s / many / 4, 1e-9)
        return max(0.0, short_s - few * token_s), token_s
