"""Each sequence's page tables: what it can reuse, what it needs next, and what it no longer reads."""

from array import array
from bisect import bisect_right
from hashlib import sha256
from itertools import repeat
from typing import Any

from attnlib import Mask
from attnlib.reference_engine.scheduling.page_pool import PagePool
from attnlib.reference_engine.scheduling.sequence import Sequence

NO_PAGE = -1
"""A table's entry for a page that was freed behind the window."""
WORTH_A_STEP = 256
"""A sequence waits one step for this many tokens of its prompt that another is computing."""


class PageTables:
    """A sequence has one table for each of `masks`, since layers with different windows free different pages."""

    def __init__(self, pool: PagePool, masks: list[Mask], max_chunk: int, prefix_caching: bool) -> None:
        self.pool, self.masks, self.max_chunk, self.prefix_caching = pool, masks, max_chunk, prefix_caching
        self.capacity = bisect_right(range(2**40), pool.num_pages, key=self._peak_pages) - 1
        """The most tokens that a sequence can reach if it has the whole pool."""

    def admit(self, sequence: Sequence, last: Sequence | None, writing: list[tuple[Sequence, int]]) -> bool:
        """Start a sequence on its longest cached prefix, if the pool has room for the rest.

        `last` was admitted before it. `writing` has this step's prompts, and where their chunks end. If one of those
        will lengthen the cached prefix, the sequence waits for that, and so shares its pages.
        """
        if last and self.prefix_caching and not (last.spans or sequence.spans):
            self._copy_hashes(last, sequence)
        pool, tables = self.pool, self._cached_prefix(sequence, self._reusable(sequence))
        while sequence.spans and (boundary := sequence.boundary(hit := len(tables[0]) * pool.page_size)) < hit:
            tables = self._cached_prefix(sequence, boundary)
        wanted = (len(tables[0]) + -(-WORTH_A_STEP // pool.page_size)) * pool.page_size
        if wanted <= self._reusable(sequence) and any(
            other.computed < wanted <= end and other.tokens[:wanted] == sequence.tokens[:wanted]
            for other, end in writing
        ):
            return False
        hits = [page for table in tables for page in table if page != NO_PAGE]
        if self._peak_pages(len(sequence.tokens)) - sum(map(pool.ref_counts.__contains__, hits)) > pool.free:
            return False
        for page in hits:
            pool.share(page)
        sequence.tables, sequence.published = tables, len(tables[0])
        sequence.computed = sequence.published * pool.page_size
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend its tables until they hold `tokens`; or return `False`, and change nothing."""
        missing = -(-tokens // self.pool.page_size) - len(sequence.tables[0])
        if missing * len(self.masks) > self.pool.free:
            return False
        if missing > 0:
            for table in sequence.tables:
                table.extend(self.pool.allocate() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record that keys up to `computed` are written: publish full pages, and free those behind the window."""
        before, sequence.computed, full = sequence.computed, computed, computed // self.pool.page_size
        if self.prefix_caching and full > sequence.published:
            for index in range(sequence.published, full):
                for group, table in enumerate(sequence.tables):
                    self.pool.publish(table[index], (group, self._page_hash(sequence, index)))
            sequence.published = full
        for group, mask in enumerate(self.masks):
            if mask.sliding_window:
                table = sequence.tables[group]
                for index in range(self._first_seen(mask, before), self._first_seen(mask, computed)):
                    self.pool.release(table[index])
                    table[index] = NO_PAGE

    def trim(self, sequence: Sequence) -> None:
        """Free the pages that held only a rejected draft."""
        for table in sequence.tables:
            while len(table) > -(-sequence.computed // self.pool.page_size):
                self.pool.release(table.pop())

    def release(self, sequence: Sequence) -> None:
        # Last pages first, so that they are evicted first: a cached page is of no use without those before it.
        for pages in zip(*map(reversed, sequence.tables), strict=True):
            for page in pages:
                if page != NO_PAGE:
                    self.pool.release(page)
        sequence.tables, sequence.computed = [], 0

    def _cached_prefix(self, sequence: Sequence, limit: int) -> list["array[int]"]:
        """Tables for the longest cached prefix up to `limit`. With a window, only the pages inside it are needed."""
        size = self.pool.page_size
        pages = limit // size
        # The hashes that it has already are looked up in bulk, as far as every table has the page.
        known = sequence.page_hashes[:pages]
        found: list[list[Any]] = [[*map(self.pool.find, zip(repeat(i), known)), None] for i in range(len(self.masks))]
        longest, gaps = min(each.index(None) for each in found), [-1] * len(found)
        tables = [array("i", each[:longest]) for each in found]
        for index in range(longest, pages):
            for group, table in enumerate(tables):
                page = self.pool.find((group, self._page_hash(sequence, index)))
                table.append(NO_PAGE if page is None else page)
                gaps[group] = index if page is None else gaps[group]
            lost = [
                m for m, gap in zip(self.masks, gaps, strict=True) if gap >= self._first_seen(m, (index + 1) * size)
            ]
            if lost and any(mask.window_left is None for mask in lost):  # every later query reads that page
                break
            longest = longest if lost else index + 1
        skipped = (self._first_seen(mask, longest * size) for mask in self.masks)
        return [array("i", [NO_PAGE] * n) + table[n:longest] for n, table in zip(skipped, tables, strict=True)]

    def _reusable(self, sequence: Sequence) -> int:
        """Positions whose logits are needed must be recomputed: the last one, and any that are still to be scored."""
        return self.prefix_caching * (sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1)

    def _copy_hashes(self, source: Sequence, sequence: Sequence) -> None:
        """Those of the pages that both begin with. Comparing tokens is many times quicker than hashing them."""
        size = self.pool.page_size

        def differ(pages: int) -> bool:
            return source.tokens[: pages * size] != sequence.tokens[: pages * size]

        if not (sequence.page_hashes or differ(1)):
            same = bisect_right(range(1, len(source.page_hashes) + 1), False, key=differ)
            sequence.page_hashes = source.page_hashes[:same]

    def _page_hash(self, sequence: Sequence, index: int) -> bytes:
        """Hashes all tokens up to the page's end. A collision would be a wrong answer, so the hash is strong."""
        page_hashes, size = sequence.page_hashes, self.pool.page_size
        for each in range(len(page_hashes), index + 1):
            own = sequence.tokens[each * size : (each + 1) * size].tobytes()
            for span in sequence.spans:
                if span.start // size == each:  # later pages have it through the chain
                    own += b"%d:%d:%b" % (span.start, span.end, span.digest)
            page_hashes.append(sha256(page_hashes[-1] + own if each else own).digest())
        return page_hashes[index]

    def _first_seen(self, mask: Mask, position: int) -> int:
        """The first page that the query at `position` reads."""
        return mask.first_key(position) // self.pool.page_size

    def _peak_pages(self, tokens: int) -> int:
        """The most pages that a sequence holds at once, on its way to `tokens`. A window may start inside a page."""
        size = self.pool.page_size
        spans = (min(tokens, (mask.max_keys(self.max_chunk) or tokens) + size - 1) for mask in self.masks)
        return sum(-(-span // size) for span in spans)
