"""How likely each kind of idle page is to be used again at each age, estimated from what has happened."""

from bisect import bisect_right
from itertools import pairwise
from math import exp, prod

import numpy as np
from numpy.typing import NDArray

# Ages in seconds, two buckets to an octave, from a quarter of a second to some weeks.
_EDGES_S = [0.0, *(2 ** (half_octave / 2 - 2) for half_octave in range(48))]
_WIDTHS_S = [end - start for start, end in pairwise(_EDGES_S)]
_BUCKETS = len(_WIDTHS_S)

_Floats = NDArray[np.float64]


def _bucket(age_s: float) -> int:
    return min(_BUCKETS, bisect_right(_EDGES_S, age_s)) - 1


class Hazards:
    """A life table: returns over time at risk, so that pages which are still waiting count too.

    A kind is a flat index into `shape`, whose axes are the traits of a page. The first is its family.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._shape = shape
        cells = (prod(shape), _BUCKETS)
        self._returns = np.zeros(cells)
        # Time at risk is kept by where it ends, which makes recording it one step at any age.
        self._ends = np.zeros(cells)
        self._partial_s = np.zeros(cells)
        self._rates = np.zeros(cells)
        self._values: dict[int, list[float]] = {}

    def add_returns(self, kind: int, blocks: int, age_s: float) -> None:
        self._returns[kind, _bucket(age_s)] += blocks

    def add_wait(self, kind: int, blocks: int, from_age_s: float, to_age_s: float) -> None:
        for age_s, count in ((to_age_s, blocks), (from_age_s, -blocks)):
            bucket = _bucket(age_s)
            self._ends[kind, bucket] += count
            self._partial_s[kind, bucket] += count * (age_s - _EDGES_S[bucket])

    def refit(self, prior_blocks: float, keep: float) -> None:
        """Estimate the rates afresh, then fade the record to the share `keep`.

        A rate starts as that of all pages of its age. Each trait, then the kind, then the kind at that age
        corrects it, as far as its evidence outweighs `prior_blocks` returns.
        """
        older = self._ends.sum(axis=1, keepdims=True) - self._ends.cumsum(axis=1)
        at_risk_s = np.maximum(0.0, older * _WIDTHS_S + self._partial_s).reshape(*self._shape, _BUCKETS)
        returns = self._returns.reshape(at_risk_s.shape)
        pooled: _Floats = returns.sum(axis=(0, 1, 2)) / (at_risk_s.sum(axis=(0, 1, 2)) + _WIDTHS_S)
        rates = np.broadcast_to(pooled, returns.shape)
        for axes in ((1, 2, 3), (1, 2), (2, 3), (1, 3), (3,), ()):
            seen = returns.sum(axis=axes, keepdims=True)
            expected = (rates * at_risk_s).sum(axis=axes, keepdims=True)
            rates = rates * (seen + prior_blocks) / (expected + prior_blocks)
        self._rates = rates.reshape(-1, _BUCKETS)
        self._values.clear()
        for record in (self._returns, self._ends, self._partial_s):
            record *= keep

    def value(self, kind: int, age_s: float) -> float:
        """The most returns per second of residence that keeping a page for any further time would earn."""
        if (values := self._values.get(kind)) is None:
            values = self._values[kind] = _best_yields(self._rates[kind].tolist())
        return values[_bucket(age_s)]


def _best_yields(rates: list[float]) -> list[float]:
    """The Gittins index of each bucket. Going back in age, a stay absorbs later ones that yield more."""
    yields = []
    stays: list[tuple[float, float]] = []  # The chance of a return during each, and its expected seconds.
    for rate, width_s in zip(reversed(rates), reversed(_WIDTHS_S), strict=True):
        chance = 1 - exp(-rate * width_s)
        seconds = chance / rate if chance else width_s
        while stays and stays[-1][0] * seconds > chance * stays[-1][1]:
            later_chance, later_seconds = stays.pop()
            chance, seconds = chance + (1 - chance) * later_chance, seconds + (1 - chance) * later_seconds
        stays.append((chance, seconds))
        yields.append(chance / seconds)
    return yields[::-1]
