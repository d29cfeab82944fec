"""`Sampling`: the settings that control how the target's tokens are drawn."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import PlanError
from jaxspec.sampling.logit_bias import LogitBias


class _Range(NamedTuple):
    """The valid values of one setting: their dtype, their description in errors, and a test."""

    dtype: type[np.generic]
    wanted: str
    holds: Callable[[Any], Any]


_FACTOR = _Range(np.float32, "a number from 1e-6 to 1e6", lambda x: (x >= 1e-6) & (x <= 1e6))
_PENALTY = _Range(np.float32, "a number from -1e6 to 1e6", lambda x: abs(x) <= 1e6)
_COUNT = _Range(
    np.int32, "a whole number from 0 to 2**31 - 1", lambda x: (x >= 0) & (x <= 2**31 - 1)
)
_RANGES = {
    "temperature": _Range(np.float32, "a number from 0 to 1e6", lambda x: (x >= 0) & (x <= 1e6)),
    "top_k": _COUNT,
    "top_p": _Range(np.float32, "a number from 1e-30 to 1", lambda x: (x >= 1e-30) & (x <= 1)),
    "min_p": _Range(np.float32, "a number from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "repetition_penalty": _FACTOR,
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "min_new_tokens": _COUNT,
}
SETTINGS = len(_RANGES)
"""The number of scalars in a `Sampling`."""
FILTERS = ("top_k", "top_p", "min_p")
"""The settings that remove tokens before sampling. At its default, each keeps every token."""


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling settings. They are a traced pytree, so changing a number does not recompile.

    The settings apply in this order: the bias, penalties, the minimum length, temperature, top-k,
    top-p and min-p. A token that ties with the last one that a filter keeps is kept too.

    Attributes:
        temperature: Divides the logits. 0 means greedy decoding.
        top_k: Keep this many of the most probable tokens. 0 keeps all.
        top_p: Keep the smallest set of top tokens whose probabilities sum to at least this.
        min_p: Keep the tokens whose probability is at least this fraction of the top token's.
        repetition_penalty: Divides a positive logit and multiplies a negative one, for each token
            that occurs in the prompt or the output.
        presence_penalty: Subtracted from the logit of each token that occurs in the output.
        frequency_penalty: Subtracted once for each such occurrence.
        min_new_tokens: No stop token is drawn, and no stop string counts, until the output has this
            many tokens.
        rule: The acceptance rule, which is static. With `"shared"`, the draft and the target use
            the same noise, keyed by seed and position, so any draft gives exactly the tokens of
            `draft=None`. `"rejection"` is the rejection sampling of Leviathan et al. (2023), for
            chains only. It preserves the target's distribution, but not the exact tokens.
        logit_bias: A number to add to the logit of each of these token ids. `-inf` bans the token.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_new_tokens: int = 0
    rule: Literal["shared", "rejection"] = "shared"
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        if self.rule not in ("shared", "rejection"):
            raise PlanError(f"rule={self.rule!r} is unknown. Pass 'shared' or 'rejection'.")
        for name, bounds in _RANGES.items():
            given = getattr(self, name)
            traced = isinstance(given, jax.core.Tracer)
            value = given if traced else np.asarray(given)
            kinds = (jnp.integer,) if bounds.dtype is np.int32 else (jnp.integer, jnp.floating)
            numeric = value.ndim == 0 and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
            if not numeric or not (traced or bounds.holds(value)):
                raise PlanError(f"{name}={given!r} is out of bounds. Pass {bounds.wanted}.")
            if isinstance(given, np.ndarray):  # which its owner could change after the check
                object.__setattr__(self, name, given[()])
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", LogitBias.of(self.logit_bias))

    def tree_flatten(self) -> tuple[list[Any], str]:
        bias = [] if self.logit_bias is None else [self.logit_bias]
        return [*(getattr(self, name) for name in _RANGES), *bias], self.rule

    @classmethod
    def tree_unflatten(cls, rule: str, values: list[Any]) -> "Sampling":
        sampling = object.__new__(cls)  # skips the checks, which JAX's placeholder leaves fail
        vars(sampling).update(zip((*_RANGES, "logit_bias"), values, strict=False), rule=rule)
        return sampling


_GREEDY = Sampling(temperature=0)


def needs_sampler(sampling: Sampling | None) -> bool:
    """Return whether these settings can choose a token other than the likeliest. No filter can."""
    names = [name for name in (*_RANGES, "logit_bias") if name not in FILTERS]
    return sampling is not None and any(getattr(sampling, x) != getattr(_GREEDY, x) for x in names)


def with_fixed_dtypes(sampling: Sampling) -> Sampling:
    """Convert the settings to arrays of fixed dtypes, and leave out the bias, which goes as a table.

    `temperature=1` and `temperature=0.5` then share one compiled program.
    """
    values = [(getattr(sampling, name), bounds.dtype) for name, bounds in _RANGES.items()]
    arrays = [(jnp if isinstance(x, jax.core.Tracer) else np).asarray(x, t) for x, t in values]
    return Sampling.tree_unflatten(sampling.rule, arrays)


def to_words(sampling: Sampling | None) -> np.ndarray:
    """Pack the scalar settings into 32-bit words. None gives the settings of greedy decoding."""
    values = ((getattr(sampling or _GREEDY, name), x.dtype) for name, x in _RANGES.items())
    return np.frombuffer(b"".join(dtype(value).tobytes() for value, dtype in values), np.int32)


def from_words(words: jax.Array, rule: str) -> Sampling:
    """Unpack a row of `to_words` for each sequence. Each setting has the shape `[batch, 1, 1]`."""
    dtypes = enumerate(bounds.dtype for bounds in _RANGES.values())
    return Sampling.tree_unflatten(rule, [words[:, i, None, None].view(t) for i, t in dtypes])


def per_row(setting: Any, like: jax.Array) -> Any:
    """Shape a setting, which is a scalar or has a value for each sequence, to broadcast to `like`."""
    return setting.reshape(-1, *[1] * (like.ndim - 1)) if jnp.ndim(setting) else setting


def in_range(sampling: Sampling) -> jax.Array:
    """Return whether every setting is in range. The constructor cannot check traced values."""
    checks = (bounds.holds(getattr(sampling, name)) for name, bounds in _RANGES.items())
    return functools.reduce(operator.and_, checks)
