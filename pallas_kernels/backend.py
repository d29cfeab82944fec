"""The two sets of operations, and whether the Pallas one can run here."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels import attention, best, delta, delta_rows, heads, matmul, norm
from pallas_kernels.kept import kept

HEAD_WIDTHS = (64, 128, 256)
MAX_GROUP = 64
MIN_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """One implementation of each operation. The XLA twins document the signatures."""

    name: str
    row_multiple: int
    """Activations padded to a multiple of this many rows pass between operations without copies."""
    matmul: Callable[..., Array] = dataclasses.field(repr=False)
    gated_matmul: Callable[..., Array] = dataclasses.field(repr=False)
    add_norm: Callable[..., tuple[Array, Array]] = dataclasses.field(repr=False)
    split_heads: Callable[..., tuple[Array, Array]] = dataclasses.field(repr=False)
    prompt_attention: Callable[..., Array] = dataclasses.field(repr=False)
    tree_attention: Callable[..., Array] = dataclasses.field(repr=False)
    likeliest: Callable[..., tuple[Array, Array]] = dataclasses.field(repr=False)
    delta_steps: Callable[..., tuple[Array, Array, delta.Steps]] = dataclasses.field(repr=False)
    gated_norm: Callable[..., Array] = dataclasses.field(repr=False)
    delta_verify: Callable[..., Array] = dataclasses.field(repr=False)
    delta_commit: Callable[..., Array] = dataclasses.field(repr=False)


XLA = Kernels(
    "xla",
    1,
    # Under `jit`, each is traced once for all the layers of a model.
    jax.jit(matmul.matmul, static_argnames=("split", "skip")),
    jax.jit(matmul.gated_matmul),
    jax.jit(norm.add_norm, static_argnames=("eps", "centred", "for_fp4")),
    jax.jit(heads.split_heads, static_argnames=("kv_heads", "eps", "dtype", "unturned")),
    jax.jit(attention.prompt_attention),
    jax.jit(attention.tree_attention, static_argnames="rows"),
    jax.jit(best.likeliest, static_argnames="k"),
    jax.jit(delta_rows.tree_steps, static_argnames=("key_heads", "key")),
    jax.jit(delta_rows.gated_norm, static_argnames=("eps", "for_fp4")),
    delta.verify_tree,
    delta.commit_path,
)


@functools.cache
def pallas(interpret: Any = None) -> Kernels:
    """The Mosaic GPU kernels. Given `plgpu.InterpretGPUParams`, they are interpreted on the CPU."""
    from pallas_kernels import (
        attention_gpu,
        best_gpu,
        delta_gpu,
        delta_rows_gpu,
        heads_gpu,
        matmul_gpu,
        mosaic,
        norm_gpu,
    )

    operations = (
        matmul_gpu.matmul,
        matmul_gpu.gated_matmul,
        norm_gpu.add_norm,
        heads_gpu.split_heads,
        attention_gpu.prompt_attention,
        attention_gpu.tree_attention,
        best_gpu.likeliest,
        delta_rows_gpu.tree_steps,
        delta_rows_gpu.gated_norm,
        delta_gpu.verify_tree,
        delta_gpu.commit_path,
    )
    launch = mosaic.Launcher(interpret)
    bound = [functools.partial(operation, launch) for operation in operations]
    return Kernels("pallas", mosaic.ROWS, *(bound if interpret else map(kept, bound)))


def jax_has_kernels() -> bool:
    return tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) >= MIN_JAX


def device_obstacle(device: Any) -> str | None:
    """Why the Pallas kernels cannot run on this device, or None if they can."""
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        return f"they need a Hopper GPU (H100 or H200), and the device is {device.device_kind}"
    if not jax_has_kernels():
        return f"they need jax 0.11.2 or later (Python 3.12), and this is jax {jax.__version__}"
    return None


def model_obstacle(dtype: DTypeLike, hidden: int, head: int, turned: int, group: int) -> str | None:
    """Why the Pallas kernels cannot run a model of this geometry, or None if they can."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"they need bfloat16 weights, not {jnp.dtype(dtype).name}"
    if head not in HEAD_WIDTHS:
        return f"they need a head width in {HEAD_WIDTHS}, not {head}"
    if turned % 64:
        return f"they need RoPE to turn a multiple of 64 of a head's elements, not {turned}"
    if hidden % 64:
        return f"they need a hidden size that is a multiple of 64, not {hidden}"
    if group > MAX_GROUP:
        return f"they take at most {MAX_GROUP} query heads for each key head, not {group}"
    return None


def delta_obstacle(key: int, value: int) -> str | None:
    """Why they cannot run Gated DeltaNet heads of these widths, or None if they can."""
    if (key, value) != (delta.WIDTH, delta.WIDTH):
        return f"they need DeltaNet keys and values {delta.WIDTH} wide, not {key} and {value}"
    return None
