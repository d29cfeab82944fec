"""The attention mixer: grouped-query attention with RoPE."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh

from jaxspec.layers.kv_cache import KVCache
from jaxspec.layers.linear import add_bias
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import Shape, Weights, fused_param, matrix, param, value
from jaxspec.layers.rope import Rope
from jaxspec.parallel.mesh import shard_size
from jaxspec.specs import AttentionShape
from pallas_kernels import Kernels
from pallas_kernels.backend import attention_obstacle
from pallas_kernels.batch_invariant import no_fma, ordered_sum, pad_axis, round_to, sum_partials
from pallas_kernels.norm.reference import norm_scale
from pallas_kernels.qkv_rope.reference import Rotation, has_rope_kernel
from pallas_kernels.quantised import is_fp4

Rotations = Callable[[Rope], Rotation]
"""A function that returns a RoPE's cosines and sines at the positions of the current pass."""

Attend = Callable[..., Array]
"""A function that computes attention for one layer.

It takes the queries, the new keys and values, the sliding window and the softmax scale, and the
keyword `sinks` from a layer that has them. Training, prefill and verify each supply their own
function, so the layer does not need to know where the earlier keys and values are stored.
"""


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The architecture of one attention mixer."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope = dataclasses.field(repr=False)
    scale: float
    """The factor on the scores before the softmax, which is usually `head_dim ** -0.5`."""
    window: int | None = None
    """The sliding window, or None for full attention."""
    qk_norm: NormSpec | None = None
    """An RMSNorm on each query and key head, before RoPE."""
    qkv_bias: bool = False
    out_bias: bool = False
    output_gate: bool = False
    """Whether a sigmoid gate, projected beside each query head, scales attention's output."""
    value_norm: NormSpec | None = None
    """An RMSNorm without a weight on each value head."""
    keys_as_values: bool = False
    """Whether the key projection also gives the values, before the keys' norm and RoPE."""
    queries_only: bool = False
    """Whether the layer projects no keys or values, because it reads another model's KV cache."""
    sinks: bool = False
    """Whether each head has an attention sink: a learned score that only takes weight from the keys."""

    @property
    def padded_head_dim(self) -> int:
        """The width of a head in attention and in the KV cache.

        A head such as Phi-3-mini's, which is 96 wide, gets zeros up to a width that the kernels take.
        """
        return 128 if 64 < self.head_dim < 128 else self.head_dim

    @property
    def cache(self) -> KVCache:
        return KVCache(self.kv_heads, self.padded_head_dim, self.window)

    @property
    def shape(self) -> AttentionShape:
        return AttentionShape(self.kv_heads, self.heads // self.kv_heads, self.padded_head_dim)

    @property
    def query_width(self) -> int:
        """The output width of the query projection, including the output gates if there are any."""
        return self.heads * (1 + self.output_gate) * self.head_dim

    @property
    def has_rope_kernel(self) -> bool:
        return has_rope_kernel(self.head_dim, self.rope.rotary_dim)

    def kernel_obstacle(self) -> str | None:
        return attention_obstacle(self.padded_head_dim, self.shape.group)

    def per_device(self, mesh: Mesh | None) -> "AttentionSpec":
        kv_heads = shard_size("num_key_value_heads", self.kv_heads, mesh)
        heads = shard_size("num_attention_heads", self.heads, mesh)
        return dataclasses.replace(self, heads=heads, kv_heads=kv_heads)

    def build(self, weights: Weights, prefix: str, inputs: int, hidden: int) -> "Attention":
        return Attention(self, weights, prefix + "self_attn.", inputs, hidden)


class Qkv(NamedTuple):
    """Attention's inputs, after QK norm and RoPE."""

    queries: Array
    new_kv: Array
    """The keys of this pass's rows, stacked on their values."""
    gate: Array | None


class Attention(nnx.Module):
    """An attention mixer: the fused QKV projection, QK norm, RoPE and the output projection.

    The `attend` argument of a call supplies attention itself. Under tensor parallelism, `self.spec`
    counts the heads of one device.
    """

    def __init__(
        self, spec: AttentionSpec, weights: Weights, prefix: str, inputs: int, hidden: int
    ) -> None:
        self.spec, head = spec.per_device(weights.mesh), spec.head_dim
        widths = {"q": spec.query_width, "k": spec.kv_heads * head, "v": spec.kv_heads * head}
        projected = "q" if spec.queries_only else "qk" if spec.keys_as_values else "qkv"

        def qkv(suffix: str, *rest: int) -> list[tuple[str, Shape]]:
            return [(f"{prefix}{x}_proj.{suffix}", (widths[x], *rest)) for x in projected]

        self.qkv = matrix(weights, *qkv("weight", inputs), parallel="column")
        biases = qkv("bias")
        self.qkv_bias = fused_param(weights, *biases, parallel="column") if spec.qkv_bias else None
        norms = [(f"{prefix}{x}_norm.weight", (head,)) for x in projected[:2]]
        self.qk_norm = fused_param(weights, *norms) if spec.qk_norm else None
        out = (prefix + "o_proj.weight", (hidden, spec.heads * head))
        self.out = matrix(weights, out, parallel="row")
        self.out_bias = param(weights, prefix + "o_proj.bias", hidden) if spec.out_bias else None
        self.sinks = (
            param(weights, prefix + "sinks", spec.heads, parallel="column") if spec.sinks else None
        )

    @property
    def reads_fp4(self) -> bool:
        return is_fp4(self.qkv.get_value())

    def __call__(self, kernels: Kernels, x: Array, rotations: Rotations, attend: Attend) -> Array:
        queries, new_kv, gate = self.project(kernels, x, rotations(self.spec.rope))
        if self.sinks is not None:
            sinks = self.sinks[...].astype(jnp.float32).reshape(self.spec.kv_heads, -1)
            attend = functools.partial(attend, sinks=sinks)
        attended = attend(queries, new_kv, self.spec.window, self.spec.scale)
        return self.output(kernels, attended, gate)

    def project(self, kernels: Kernels, x: Array, rotation: Rotation) -> Qkv:
        """Apply the QKV projection, QK norm and RoPE, and split off the output gate, if any."""
        spec, partials, gate = self.spec, kernels.matmul(x, self.qkv.get_value()), None
        if spec.output_gate:  # each head's query is followed by its gate
            assert value(self.qkv_bias) is None
            both = sum_partials(partials[..., : spec.query_width])
            gate = both.reshape(len(both), spec.heads, 2, -1)[:, :, 1].reshape(len(both), -1)
        return Qkv(*self._heads(kernels, partials, value(self.qkv_bias), rotation, x.dtype), gate)

    def project_kv(self, kernels: Kernels, x: Array, rotation: Rotation) -> Array:
        """Compute only the `new_kv` of `project`, which avoids reading the query weights."""
        skip, bias = self.spec.query_width, value(self.qkv_bias)
        partials = kernels.matmul(x, self.qkv.get_value(), skip=skip)
        bias = None if bias is None else bias[skip:]
        return self._heads(kernels, partials, bias, rotation, x.dtype)[1]

    def _heads(
        self, kernels: Kernels, partials: Array, bias: Array | None, rotation: Rotation, dtype: Any
    ) -> tuple[Array, Array]:
        """Apply bias, QK norm and RoPE to the partial sums. Returns the queries and new KV."""
        spec, norms, eps = self.spec, value(self.qk_norm), 0.0
        if norms is not None and spec.qk_norm is not None:
            norms = norm_scale(norms, spec.qk_norm.zero_centred).reshape(-1, spec.head_dim)
            norms = jnp.broadcast_to(norms, (2, spec.head_dim))
            eps = spec.qk_norm.eps
        if spec.queries_only:  # zeros stand in for the keys and values
            partials = jnp.pad(partials, ((0, 0), (0, 0), (0, 2 * spec.kv_heads * spec.head_dim)))
        elif spec.keys_as_values or spec.value_norm:
            assert bias is None
            partials = self._with_values(sum_partials(partials))[None]
        unrotated = spec.head_dim - spec.rope.rotary_dim
        sizes = {"kv_heads": spec.kv_heads, "pass_through_dims": unrotated}
        sizes |= {"gated": True} if spec.output_gate else {}
        heads = kernels.qkv_rope(partials, bias, norms, rotation, eps=eps, dtype=dtype, **sizes)
        queries, new_kv = (pad_axis(x, -1, spec.padded_head_dim) for x in heads)
        return queries, new_kv

    def _with_values(self, projected: Array) -> Array:
        """Complete the QKV projection: copy the keys as values, and normalise those, as the spec says."""
        spec = self.spec
        width = spec.kv_heads * spec.head_dim
        rest, values = projected[:, :-width], projected[:, -width:]
        if spec.value_norm:
            heads = values.reshape(len(values), -1, spec.head_dim)
            mean = no_fma(ordered_sum(no_fma(heads * heads)) / spec.head_dim)
            values = (heads * lax.rsqrt(mean + spec.value_norm.eps)[..., None]).reshape(
                values.shape
            )
        return jnp.concatenate([projected if spec.keys_as_values else rest, values], axis=1)

    def output(self, kernels: Kernels, attended: Array, gate: Array | None) -> Array:
        """Apply the gate, if any, and the output projection. Returns split-K partial sums."""
        if (spec := self.spec).padded_head_dim > spec.head_dim:
            heads = attended.reshape(len(attended), spec.heads, -1)[..., : spec.head_dim]
            attended = heads.reshape(len(attended), -1)
        if gate is not None:
            attended = round_to(attended.astype(jnp.float32) * jax.nn.sigmoid(gate), attended.dtype)
        return add_bias(kernels.matmul(attended, self.out.get_value()), self.out_bias)
