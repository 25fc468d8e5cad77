"""Which pages of the KV cache are free. A page number means the same page in every layer."""


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self.reset()

    @property
    def capacity(self) -> int:
        """In tokens."""
        return self.num_pages * self.page_size

    @property
    def free(self) -> int:
        return len(self._released) + self.num_pages - self._touched

    def reset(self) -> None:
        """Take every page back, whoever holds it."""
        self._released: list[int] = []
        self._touched = 0

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` until it holds `tokens`; or return `False`, and change nothing."""
        missing = -(-tokens // self.page_size) - len(pages)
        if missing > self.free:
            return False
        pages.extend(self._take() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        self._released += pages
        pages.clear()

    def _take(self) -> int:
        if self._released:
            return self._released.pop()
        self._touched += 1
        return self._touched - 1
