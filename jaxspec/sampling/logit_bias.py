"""`Sampling.logit_bias`: a mapping from token ids to numbers, which is also a pytree of arrays."""

import numbers
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import PlanError, check_token_ids, is_integer

_BUCKET = 1024
"""The arrays are padded to a multiple of this, so that a `jit` takes most biases as one shape."""
_LIMIT = 1e6


@jax.tree_util.register_pytree_node_class
class LogitBias(Mapping[int, float]):
    """An immutable, hashable mapping, held as sorted `ids` and `biases`. The id -1 is padding."""

    def __init__(self, ids: Any, biases: Any) -> None:
        self.ids, self.biases = ids, biases

    @classmethod
    def of(cls, given: Any) -> "LogitBias | None":
        """Check a user's mapping, and copy it. An empty one gives None."""
        if isinstance(given, LogitBias):
            return given
        if not isinstance(given, Mapping):
            raise PlanError(
                f"logit_bias={reprlib.repr(given)} is not usable. Pass a dict from token ids to numbers."
            )
        for token, bias in given.items():
            if not is_integer(token) or not 0 <= token < 2**31:
                raise PlanError(
                    f"logit_bias has the key {token!r:.60}. Pass token ids, as whole numbers."
                )
            is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
            if not is_number or not (abs(bias) <= _LIMIT or bias == -np.inf):
                raise PlanError(
                    f"logit_bias[{token}]={bias!r:.60} is out of bounds. Pass a number from -1e6 to "
                    "1e6, or -inf to ban the token."
                )
        pairs = [(-1, 0.0)] * (-len(given) % _BUCKET) + sorted(given.items())
        ids, biases = np.array(pairs, float).reshape(-1, 2).T
        return cls(ids.astype(np.int32), biases) if given else None

    def __getitem__(self, token: int) -> float:
        index = (
            np.searchsorted(self.ids, np.int32(token))
            if is_integer(token) and 0 <= token < 2**31
            else len(self.ids)
        )
        if index == len(self.ids) or self.ids[index] != token:
            raise KeyError(token)
        return float(self.biases[index])

    def __iter__(self) -> Iterator[int]:
        return (token for token in self.ids.tolist() if token >= 0)

    def __len__(self) -> int:
        return int((self.ids >= 0).sum())

    def _contents(self) -> bytes:
        return np.asarray(self.ids).tobytes() + np.asarray(self.biases + 0.0, float).tobytes()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, LogitBias):  # `Mapping.__eq__` takes seconds for a vocabulary
            return self._contents() == other._contents()
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self._contents())

    def __repr__(self) -> str:
        return repr(dict(self)) if isinstance(self.ids, np.ndarray) else f"LogitBias({self.ids!r})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.ids, self.biases), None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: Any) -> "LogitBias":
        return cls(*arrays)


def bias_table(bias: Any, vocab_size: int) -> tuple[Any, Any]:
    """Return a `LogitBias`, or None, as a `[vocab]` table, and whether its ids are all valid."""
    table = np.zeros(vocab_size, np.float32)
    if bias is None:
        return table, True
    if isinstance(bias.ids, jax.core.Tracer):
        at = jnp.asarray(table).at[jnp.maximum(bias.ids, 0)]
        return at.add(bias.biases, mode="drop"), (bias.ids < vocab_size).all()
    ids, biases = np.asarray(bias.ids), np.asarray(bias.biases)
    check_token_ids("logit_bias", [int(ids.max())], vocab_size)
    table[ids[ids >= 0]] = biases[ids >= 0]
    return table, True
