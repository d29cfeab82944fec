"""A pool of KV pages, or of snapshots: reference counts, prefix lookup and LRU eviction."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import numpy as np


def prefix_keys(prompt: np.ndarray, page_size: int) -> list[bytes]:
    """Return a key for each page of a prompt, which is a hash of all the tokens up to its end."""
    digest, keys = hashlib.sha256(), []
    for start in range(0, len(prompt), page_size):
        digest.update(prompt[start : start + page_size].tobytes())
        keys.append(digest.digest())
    return keys


class PagePool:
    """Hands out the pages 1 to `size`.

    A published page can be found by its key. It stays so after its last holder has released it, until
    it is the least recently used page and another is needed.
    """

    def __init__(self, size: int, on_eviction: Callable[[bytes], None] = lambda _: None) -> None:
        self.size, self._on_eviction = size, on_eviction
        self._holders = [0] * (size + 1)
        self._free = OrderedDict.fromkeys(range(1, size + 1))
        """The pages that nobody holds, in the order in which they will be given out."""
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def __getitem__(self, key: bytes) -> int:
        return self._pages[key]

    def allocate(self) -> int:
        """Take a page to write to. The caller has checked that one is free."""
        page = next(iter(self._free))
        if (key := self._keys.get(page)) is not None:
            self.unpublish(key)
            self._on_eviction(key)
        self.acquire(page)
        return page

    def acquire(self, page: int) -> None:
        self._free.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int, evict_first: bool = False) -> None:
        assert self._holders[page] > 0
        self._holders[page] -= 1
        if not self._holders[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._keys and not evict_first)

    def publish(self, page: int, key: bytes) -> None:
        """Make a page the one that is found for `key`."""
        self.unpublish(key)
        self._pages[key], self._keys[page] = page, key

    def unpublish(self, key: bytes) -> None:
        """Forget the page with this key, if there is one, and give it out first."""
        if (page := self._pages.pop(key, None)) is not None:
            del self._keys[page]
            if page in self._free:
                self._free.move_to_end(page, last=False)

    def forget(self) -> None:
        """Unpublish every page."""
        self._pages.clear()
        self._keys.clear()
