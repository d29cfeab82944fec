"""The seed that a sequence gets when the caller gives none.

It is a hash of the prompt and of how many equal prompts precede it in the call. So every sequence
has noise of its own, a call repeats, and a result does not depend on unrelated prompts. The hash is
part of the output: changing it changes what users sample.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

_SALTS = np.array([0x243F6A88, 0x85A308D3], np.uint32)


def _mix(x: Any) -> Any:
    """A bijection of uint32 in which each bit of the input changes half the bits of the output."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _hashes(tokens: Any, lengths: Any) -> Any:
    """Hash each padded prompt to two words, with NumPy or under a trace."""
    positions = np.arange(tokens.shape[1], dtype=np.uint32)[None, :, None]
    terms = _mix(_mix(positions + _SALTS[None, None]) ^ tokens.astype(np.uint32)[..., None])
    inside = positions.astype(np.int32) < lengths[:, None, None]
    return (terms * inside.astype(np.uint32)).sum(1, dtype=np.uint32)


def _seeds(hashes: Any, earlier_copies: Any) -> Any:
    return _mix(hashes[:, 0] + _mix(hashes[:, 1] + earlier_copies.astype(np.uint32)))


def prompt_seeds(prompts: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the default seed of each prompt, for any number of prompts of any lengths."""
    hashes = np.concatenate([_hashes(np.array([ids]), np.array([len(ids)])) for ids in prompts])
    seen, earlier_copies = collections.Counter[bytes](), []
    for key in map(np.ndarray.tobytes, hashes):
        earlier_copies.append(seen[key])
        seen[key] += 1
    return _seeds(hashes, np.array(earlier_copies))


def batch_seeds(tokens: Any, lengths: Any) -> Any:
    """Return what `prompt_seeds` does, for a padded batch that may be traced."""
    traced = any(isinstance(x, jax.core.Tracer) for x in (tokens, lengths))
    hashes = _hashes(*map(jnp.asarray if traced else np.asarray, (tokens, lengths)))
    if traced and any(jax.typeof(hashes).sharding.spec):  # each row is compared with every other
        hashes = jax.sharding.reshard(hashes, PartitionSpec())
    equal = (hashes[:, None] == hashes[None]).all(-1)
    return _seeds(hashes, (equal & np.tri(len(equal), k=-1, dtype=bool)).sum(1))


def sample_seeds(seed: int, count: int) -> list[int]:
    """Return the seeds of a prompt's `count` samples, hashed from its seed and their indices."""
    indices = np.arange(count, dtype=np.uint32)
    return _mix(
        _mix(np.full(count, seed, np.uint32) ^ _SALTS[0]) + _mix(indices + _SALTS[1])
    ).tolist()
