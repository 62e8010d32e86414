"""Hands out the KV cache's pages by number, and counts who refers to each: running rows, and cached prefixes."""

from collections.abc import Iterable


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self.available = count  # that no row uses: free, or held only by prefixes that can be dropped
        self._free = list(range(count, 0, -1))  # the latest to be freed is the next to be used, while it is warm
        self._rows = [0] * (count + 1)
        self._prefixes = [0] * (count + 1)

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page = self._free.pop()
        self.use([page])
        return page

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.available -= not self._rows[page]
            self._rows[page] += 1

    def leave(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._rows[page] -= 1
            if not self._rows[page]:
                self.available += 1
                if not self._prefixes[page]:
                    self._free.append(page)

    def keep(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._prefixes[page] += 1

    def drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._prefixes[page] -= 1
            if not self._prefixes[page] and not self._rows[page]:
                self._free.append(page)

    def unused_among(self, pages: Iterable[int]) -> int:
        return sum(not self._rows[page] for page in pages)
