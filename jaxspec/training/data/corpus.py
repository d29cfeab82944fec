"""The training conversations on disk. Only a batch of them is in memory at a time.

The file is a sequence of fixed-size records of little-endian 32-bit integers. A record holds the
answer's start, the answer's end, and the conversation's tokens, padded with zeros.
"""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxspec.training.data.prompts import Conversation

_DTYPE = np.dtype("<i4")
_HEADER = 2
_SCAN_RECORDS = 256


class Texts(NamedTuple):
    """Conversations on the host: padded tokens and the mask of the answers, `[batch, length]`."""

    tokens: np.ndarray
    answer: np.ndarray


class Corpus:
    """An append-only file of `count` conversations, each of at most `length` tokens."""

    def __init__(self, path: Path, length: int, vocab_size: int) -> None:
        """Open or create the file. Records that a crash left incomplete at its end are dropped."""
        self._path, self._length, self._vocab_size = path, length, vocab_size
        self._record_bytes = (_HEADER + length) * _DTYPE.itemsize
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.count = path.stat().st_size // self._record_bytes
        valid_count = 0
        for records in self._scan(0):
            start, end, tokens = records[:, 0], records[:, 1], records[:, _HEADER:]
            valid = (start > 0) & (start < end) & (end <= length)
            valid &= ((tokens >= 0) & (tokens < vocab_size)).all(-1)
            valid_count += int(np.cumprod(valid).sum())
            if not valid.all():
                break
        self.count = valid_count

    def append(self, conversations: list[Conversation]) -> None:
        records = np.zeros((len(conversations), _HEADER + self._length), _DTYPE)
        for record, (tokens, start) in zip(records, conversations, strict=True):
            record[: _HEADER + len(tokens)] = [start, len(tokens), *tokens]
        with self._path.open("rb+") as file:
            file.seek(self.count * self._record_bytes)
            file.write(records.tobytes())
            file.truncate()
        self.count += len(records)

    def sync(self) -> None:
        with self._path.open("rb+") as file:
            os.fsync(file.fileno())

    def records(self, indices: Iterable[int]) -> np.ndarray:
        with self._path.open("rb", buffering=0) as file:
            chunks = []
            for index in indices:
                file.seek(index * self._record_bytes)
                chunks.append(file.read(self._record_bytes))
        return np.frombuffer(b"".join(chunks), _DTYPE).reshape(len(chunks), -1)

    def _scan(self, first: int) -> Iterator[np.ndarray]:
        for start in range(first, self.count, _SCAN_RECORDS):
            yield self.records(range(start, min(start + _SCAN_RECORDS, self.count)))

    def answer_counts(self, first: int) -> np.ndarray:
        """Count how often each token occurs in the answers, from conversation `first` on."""
        counts = np.zeros(self._vocab_size, np.int64)
        for tokens, answer in map(_texts, self._scan(first)):
            counts += np.bincount(tokens[answer], minlength=self._vocab_size)
        return counts


def _texts(records: np.ndarray) -> Texts:
    position = np.arange(records.shape[1] - _HEADER)[None]
    answer = (position >= records[:, :1]) & (position < records[:, 1:2])
    return Texts(records[:, _HEADER:].astype(np.int32), answer)


def read_texts(corpus: Corpus, indices: Iterable[int]) -> Texts:
    """Read the conversations at `indices`.

    This is not a method, because `corpus` may be a `leader_proxy`, which cannot return a `Texts`.
    """
    return _texts(corpus.records(indices))


def shuffled(seed: int, count: int, start: int, size: int) -> list[int]:
    """Return `size` indices from offset `start` of an endless shuffled order of `range(count)`.

    Each epoch visits every index once, with a random offset and a random stride coprime to `count`,
    so no permutation is stored. Such a weak shuffle is enough, because the conversations are
    already in random order.
    """
    epochs = {}
    for epoch in range(start // count, (start + size - 1) // count + 1):
        random = np.random.default_rng([seed, epoch])
        stride, offset = map(int, random.integers(count, size=2))
        while math.gcd(stride, count) != 1:
            stride += 1
        epochs[epoch] = stride, offset
    visits = ((visit, *epochs[visit // count]) for visit in range(start, start + size))
    return [(visit * stride + offset) % count for visit, stride, offset in visits]
