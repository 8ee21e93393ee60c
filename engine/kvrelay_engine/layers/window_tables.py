"""Divides the layers that have a sliding window among page tables, which all draw on one pool of pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvrelay_core.kv_cache.layout import MAIN_TABLE, MAX_TABLES, SlidingWindow

_MAX_PADDED_SIZE = 1.34  # of a sequence that is shorter than the window, over its KV


@dataclass(frozen=True, slots=True)
class WindowTables:
    window: SlidingWindow
    of_layer: Mapping[int, int]

    def table_of(self, layer_index: int, window: int | None) -> int:
        table = self.of_layer.get(layer_index, MAIN_TABLE)
        if table in self.window.tables:
            assert window is not None, "it would read pages that were freed"
            assert window <= self.window.num_tokens
        return table


def assign_tables(windows: Sequence[int | None], widths: Sequence[int], context: int) -> WindowTables | None:
    """Makes each table about as large as the main one, which has the layers with full attention.

    It depends on the whole model's config alone, so that workers which are sharded differently agree. None:
    every layer keeps all of its pages, because padding would cost more than the windows save.
    """
    sliding = {i: size for i, size in enumerate(windows) if size is not None and size < context and widths[i]}
    if not sliding:
        return None
    num_tokens, widest = max(*sliding.values(), 2), max(widths[index] for index in sliding)
    full_width = sum(width for index, width in enumerate(widths) if index not in sliding)
    if not full_width:
        return WindowTables(SlidingWindow(num_tokens, range(1)), dict.fromkeys(sliding, MAIN_TABLE))

    def page_width(count: int) -> int:
        return max(full_width, -(-len(sliding) // count) * widest)

    # The least memory for a sequence of four windows.
    count = min(range(1, MAX_TABLES), key=lambda count: (4 + count) * page_width(count))
    if (1 + count) * page_width(count) > _MAX_PADDED_SIZE * sum(widths):
        return None
    # In turns, so that each pipeline stage has as many layers of one table as of another.
    of_layer = {index: 1 + turn % count for turn, index in enumerate(sliding)}
    return WindowTables(SlidingWindow(num_tokens, range(1, 1 + count)), of_layer)
