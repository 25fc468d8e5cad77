"""Who holds each page of the KV cache, and which pages are worth keeping for their contents."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """A page is free when nobody holds it. A published one keeps its contents until no blank page is left."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self.reset()

    @property
    def free(self) -> int:
        return self.num_pages - len(self.holders)

    def reset(self) -> None:
        """Take every page back, whoever holds it, and forget all contents."""
        self.holders: dict[int, int] = {}
        self._touched = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and free, the longest idle first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    def take(self) -> int:
        """A free page to write to."""
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.num_pages:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def publish(self, page: int, key: Hashable) -> None:
        """Let others find a page that is full, and that nobody will write to again."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)

    def share(self, page: int) -> None:
        """Hold a published page, to read it."""
        self._idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        if others := self.holders.pop(page) - 1:
            self.holders[page] = others
        elif page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)
