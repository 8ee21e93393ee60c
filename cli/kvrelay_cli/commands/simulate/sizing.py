"""Searches for the fewest GPUs that meet an SLO. It takes it that more workers never do worse."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from kvrelay_cli.commands.simulate.scenario import Layout


def fewest_colocated(meets: Callable[[Layout], bool], max_gpus: int) -> Layout | None:
    ample = next((count for count in _doubling(max_gpus) if meets(Layout(colocated=count))), None)
    if ample is None:
        return None
    return Layout(colocated=_fewest(lambda count: meets(Layout(colocated=count)), ample // 2 + 1, ample))


def fewest_split(meets: Callable[[Layout], bool], max_gpus: int) -> Layout | None:
    """Adds workers of both roles until they suffice, and then removes some of each in turn."""
    candidates = [Layout(count, count) for count in _doubling(max_gpus // 2)]
    if quarter := max_gpus // 4:
        candidates += [Layout(max_gpus - quarter, quarter), Layout(quarter, max_gpus - quarter)]
    if (ample := next(filter(meets, candidates), None)) is None:
        return None
    prefill = _fewest(lambda count: meets(Layout(count, ample.decode)), 1, ample.prefill)
    return Layout(prefill, _fewest(lambda count: meets(Layout(prefill, count)), 1, ample.decode))


def _doubling(most: int) -> Iterator[int]:
    yield from (1 << power for power in range((most - 1).bit_length()) if 1 << power < most)
    if most:
        yield most


def _fewest(suffices: Callable[[int], bool], least: int, ample: int) -> int:
    return least + bisect_left(range(least, ample), True, key=suffices)
