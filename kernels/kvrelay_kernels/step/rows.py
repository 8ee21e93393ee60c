"""Each running sequence's page tables, length and last token, on the device."""

import math

import torch

from kvrelay_core.kv_cache.layout import MAIN_TABLE, SlidingWindow


class Rows:
    """All of it lies in `words`, so that one scatter applies any set of differences."""

    def __init__(
        self,
        num_rows: int,
        max_pages: int,
        page_size: int,
        window: SlidingWindow | None,
        device: torch.device,
    ) -> None:
        self.page_size = page_size
        self.max_pages = max_pages
        self.window = window
        self.num_tables = window.tables.stop if window else 1
        self._column = (num_rows // 4 + 1) * 4  # keeps every view 16-byte aligned
        shape = num_rows, self.num_tables, max_pages
        self.words = torch.zeros(2 * self._column + math.prod(shape), dtype=torch.int32, device=device)
        self.lengths = self.words[:num_rows]  # tokens with KV
        # Drawn, and without KV as yet. The last is the dummy row's.
        self.last_tokens = self.words[self._column : self._column + num_rows + 1]
        self.page_tables = self.words[2 * self._column :].view(shape)

    def length_index(self, row: int) -> int:
        return row

    def last_token_index(self, row: int) -> int:
        return self._column + row

    def page_index(self, row: int, page_number: int, table: int = MAIN_TABLE) -> int:
        return 2 * self._column + (row * self.num_tables + table) * self.max_pages + page_number
