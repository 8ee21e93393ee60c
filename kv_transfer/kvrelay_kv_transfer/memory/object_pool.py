"""Reuses things that are slow to make, such as pinned buffers and streams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

_T = TypeVar("_T")


class ObjectPool(Generic[_T]):
    """A thread-safe pool of objects, which makes another whenever all are in use."""

    def __init__(self, make: Callable[[], _T], num_ready: int = 0) -> None:
        self._make = make
        self._spare = [make() for _ in range(num_ready)]

    @contextmanager
    def borrow(self) -> Iterator[_T]:
        try:
            item = self._spare.pop()
        except IndexError:
            item = self._make()
        try:
            yield item
        finally:
            self._spare.append(item)
