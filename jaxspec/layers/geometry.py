"""The shapes and constants of a stack of layers, and the buffers that follow from them."""

import dataclasses

import pallas_kernels
from jaxspec.devices import cache_dtype
from jaxspec.layers.rope import Rope
from jaxspec.protocols import BufferSpec


@dataclasses.dataclass(frozen=True)
class DeltaGeometry:
    """The Gated DeltaNet layers of a hybrid stack."""

    places: tuple[int, ...]
    """Their indices in the stack."""
    key_heads: int
    heads: int
    key: int
    value: int
    taps: int
    """The convolution's width."""

    @property
    def channels(self) -> int:
        """Queries, keys and values side by side, as the convolution takes them."""
        return 2 * self.key_heads * self.key + self.heads * self.value

    def cache(self, dtype: str) -> tuple[BufferSpec, ...]:
        layers = len(self.places)
        return (
            BufferSpec("recurrent", ("batch", layers, self.heads, self.key, self.value), "float32"),
            BufferSpec("window", ("batch", layers, self.taps - 1, self.channels), dtype),
        )

    def scratch(self) -> tuple[BufferSpec, ...]:
        """XLA holds up to three copies of the state while it replays a path."""
        state = self.cache("float32")[0]
        return (BufferSpec("replay", (3, *state.axes), state.dtype),)

    def records(self, dtype: str) -> tuple[BufferSpec, ...]:
        """What `commit` needs to redo a row: the convolution's input, and the step's."""
        rows = ("batch", "rows", len(self.places))
        return (
            BufferSpec("unmixed", (*rows, self.channels), dtype),
            BufferSpec("keys", (*rows, self.key_heads, self.key), "float32"),
            BufferSpec("values", (*rows, self.heads, self.value), "float32"),
            BufferSpec("log_decay", (*rows, self.heads), "float32"),
            BufferSpec("strength", (*rows, self.heads), "float32"),
        )


@dataclasses.dataclass(frozen=True)
class Geometry:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head: int
    eps: float
    rope: Rope = dataclasses.field(repr=False)
    windows: tuple[int | None, ...]
    """Each attention layer's sliding window, or None where it sees everything."""
    head_norms: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    gated: bool = False
    """Whether a sigmoid gate, projected beside each query head, scales attention's output."""
    centred_norms: bool = False
    """Whether a norm's scale is one plus its weight."""
    delta: DeltaGeometry | None = None

    @property
    def layers(self) -> int:
        return len(self.windows) + len(self.delta.places if self.delta else ())

    def cache(self, dtype: str) -> BufferSpec:
        axes = (len(self.windows), 2, "batch", self.kv_heads, "capacity", self.head)
        return BufferSpec("kv", axes, cache_dtype(dtype))

    def records(self, dtype: str) -> BufferSpec:
        axes = (len(self.windows), 2, self.kv_heads, "batch", "rows", self.head)
        return BufferSpec("kv", axes, dtype)

    def kernel_obstacle(self, dtype: str) -> str | None:
        if self.delta or 2 * len(self.rope.frequencies) < self.head:
            return "they have no Gated DeltaNet layers and no partial RoPE"
        group = self.heads // self.kv_heads
        return pallas_kernels.model_obstacle(dtype, self.hidden, self.head, group)
