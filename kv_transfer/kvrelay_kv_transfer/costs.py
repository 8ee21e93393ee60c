"""Chooses between fetching pages and computing them, from what each has cost lately."""

from collections.abc import Callable
from dataclasses import dataclass

# A peer that looks slow gets no pulls, and so no new measurements. Forgetting gives it another try.
_MEMORY_S = 10.0
_MIN_SAMPLES = 3  # one slow pull, such as a connection's first, decides nothing
_SMOOTHING = 0.25
# Computing holds up every sequence on the GPU, and a pull only its own. So a pull may be this much slower.
_PULL_ALLOWANCE = 4.0


@dataclass(slots=True)
class _Estimate:
    s_per_page: float
    num_samples: int
    updated_s: float


class FetchCosts:
    """Estimates of the time to pull a page from each peer.

    Small pulls are bound by latency and large ones by bandwidth, so each size has its own estimate.
    """

    def __init__(self, compute_s_per_page: Callable[[], float | None], clock: Callable[[], float]) -> None:
        self._compute_s_per_page = compute_s_per_page
        self._clock = clock
        self._estimates: dict[tuple[str, int], _Estimate] = {}  # least recently updated first

    def worth_fetching(self, peer: str, num_pages: int) -> bool:
        self._forget_old()
        estimate = self._estimates.get((peer, _size_class(num_pages)))
        if estimate is None or estimate.num_samples < _MIN_SAMPLES:
            return True
        compute_s = self._compute_s_per_page()
        return compute_s is None or estimate.s_per_page < compute_s * _PULL_ALLOWANCE

    def relative_cost(self) -> float | None:
        """The time of the best recent pulls, over that of computing their pages."""
        compute_s = self._compute_s_per_page()
        known = [each.s_per_page for each in self._estimates.values() if each.num_samples >= _MIN_SAMPLES]
        return min(known) / compute_s if known and compute_s else None

    def record(self, peer: str, num_pages: int, elapsed_s: float) -> None:
        self._forget_old()
        name = (peer, _size_class(num_pages))
        estimate = self._estimates[name] = self._estimates.pop(name, _Estimate(0.0, 0, 0.0))
        estimate.num_samples += 1
        weight = max(_SMOOTHING, 1 / estimate.num_samples)
        estimate.s_per_page += weight * (elapsed_s / num_pages - estimate.s_per_page)
        estimate.updated_s = self._clock()

    def _forget_old(self) -> None:
        while self._estimates:
            name, oldest = next(iter(self._estimates.items()))
            if oldest.updated_s > self._clock() - _MEMORY_S:
                return
            del self._estimates[name]


def _size_class(num_pages: int) -> int:
    return num_pages.bit_length() // 2
