"""The KV cache's pages: their reference counts, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """A page with no references is free. A published one stays cached until no other free page is left."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self.reset()

    @property
    def free(self) -> int:
        return self.num_pages - len(self.ref_counts)

    def reset(self) -> None:
        """Free every page, and empty the prefix cache."""
        self.ref_counts: dict[int, int] = {}
        self._next_unused = 0
        self._uncached: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # published and free, least recently used first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    def allocate(self) -> int:
        """A free page to write to."""
        if self._uncached:
            page = self._uncached.pop()
        elif self._next_unused < self.num_pages:
            page, self._next_unused = self._next_unused, self._next_unused + 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.ref_counts[page] = 1
        return page

    def publish(self, page: int, key: Hashable) -> None:
        """Add a page to the prefix cache. It must be full, since it is never written again."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)

    def share(self, page: int) -> None:
        """Add a reference to a published page."""
        self._evictable.pop(page, None)
        self.ref_counts[page] = self.ref_counts.get(page, 0) + 1

    def release(self, page: int) -> None:
        if others := self.ref_counts.pop(page) - 1:
            self.ref_counts[page] = others
        elif page in self._key_of:
            self._evictable[page] = None
        else:
            self._uncached.append(page)
