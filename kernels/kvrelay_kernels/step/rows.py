"""Each running sequence's page table, length and last token, on the device."""

import torch


class Rows:
    """All of it lies in `words`, so that one scatter applies any set of differences."""

    def __init__(self, num_rows: int, max_pages: int, page_size: int, device: torch.device) -> None:
        self.page_size = page_size
        self.max_pages = max_pages
        self._column = (num_rows // 4 + 1) * 4  # keeps every view 16-byte aligned
        self.words = torch.zeros(2 * self._column + num_rows * max_pages, dtype=torch.int32, device=device)
        self.lengths = self.words[:num_rows]  # tokens with KV
        # Drawn, and without KV as yet. The last is the dummy row's.
        self.last_tokens = self.words[self._column : self._column + num_rows + 1]
        self.page_tables = self.words[2 * self._column :].view(num_rows, max_pages)

    def length_index(self, row: int) -> int:
        return row

    def last_token_index(self, row: int) -> int:
        return self._column + row

    def page_index(self, row: int, page_number: int) -> int:
        return 2 * self._column + row * self.max_pages + page_number
