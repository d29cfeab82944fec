"""The XLA and Pallas backends, and the checks of what the Pallas backend supports.

A function named `..._obstacle` returns None if the Pallas kernels can run. Otherwise it returns the
reason why not, as a clause for an error message in which "they" are the kernels.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.attention import blockwise
from pallas_kernels.attention import reference as attention
from pallas_kernels.deltanet import reference as deltanet
from pallas_kernels.deltanet import rowwise_reference as deltanet_rows
from pallas_kernels.device import on_cpu
from pallas_kernels.experts import reference as experts
from pallas_kernels.instruction_sets import AMPERE, HOPPER_SET, InstructionSet, compute_capability
from pallas_kernels.matmul import reference as matmul
from pallas_kernels.norm import reference as norm
from pallas_kernels.qkv_rope import reference as qkv_rope
from pallas_kernels.topk import reference as topk

HEAD_DIMS, MAX_GROUP = (64, 128, 256, 512), 64
"""The widths of head that the attention kernel supports, and the most query heads for each KV head."""
MAX_PORTABLE_HEAD = 256
"""A block of wider keys and values does not fit in the portable kernels' shared memory."""
MIN_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Kernels:
    """A backend: one implementation of each operation. The references document the signatures."""

    name: str
    row_multiple: int
    """Pad activations to a multiple of this many rows, and no operation has to copy them."""
    matmul: Callable[..., Array]
    gated_matmul: Callable[..., Array]
    route: Callable[..., tuple[Array, Array]] = experts.route
    grouped_matmul: Callable[..., Array] = experts.grouped_matmul
    grouped_gated_matmul: Callable[..., Array] = experts.grouped_gated_matmul
    add_norm: Callable[..., tuple[Array, Array]]
    qkv_rope: Callable[..., tuple[Array, Array]]
    prompt_attention: Callable[..., Array]
    tree_attention: Callable[..., Array]
    attention_scratch: Callable[..., dict[str, jax.ShapeDtypeStruct]]
    topk_logprobs: Callable[..., tuple[Array, Array]]
    delta_steps: Callable[..., tuple[Array, Array, deltanet.DeltaSteps]]
    gated_norm: Callable[..., Array]
    delta_convolve: Callable[..., tuple[Array, Array, Array]] = deltanet_rows.convolve_prompt
    delta_prompt: Callable[..., tuple[Array, Array]] = deltanet.run_prompt
    delta_verify: Callable[..., Array]
    delta_commit: Callable[..., Array]

    def __repr__(self) -> str:
        return f"Kernels(name={self.name!r})"


def _attention(name: str, **options: Any) -> Callable[..., Any]:
    """Return the reference's function on a CPU, and the blockwise one on an accelerator."""
    cpu, other = (jax.jit(getattr(module, name), **options) for module in (attention, blockwise))
    return lambda *arguments, **keywords: (cpu if on_cpu() else other)(*arguments, **keywords)


# Under `jit`, each operation is traced once for all the layers of a model.
XLA = Kernels(
    name="xla",
    row_multiple=1,
    matmul=jax.jit(matmul.matmul, static_argnames=("split_k", "skip")),
    gated_matmul=jax.jit(matmul.gated_matmul),
    route=jax.jit(experts.route, static_argnames=("rows", "top_k", "renormalise")),
    grouped_matmul=jax.jit(experts.grouped_matmul, static_argnames=("size", "count")),
    grouped_gated_matmul=jax.jit(experts.grouped_gated_matmul, static_argnames=("size", "count")),
    add_norm=jax.jit(norm.add_norm, static_argnames=("eps", "zero_centred", "for_fp4", "ordered")),
    qkv_rope=jax.jit(
        qkv_rope.qkv_rope,
        static_argnames=("kv_heads", "eps", "dtype", "pass_through_dims", "gated"),
    ),
    prompt_attention=_attention("prompt_attention", static_argnames="scale"),
    tree_attention=_attention("tree_attention", static_argnames=("rows", "scale")),
    attention_scratch=lambda *sizes: (attention if on_cpu() else blockwise).attention_scratch(
        *sizes
    ),
    topk_logprobs=jax.jit(topk.topk_logprobs, static_argnames="k"),
    delta_steps=jax.jit(deltanet_rows.tree_steps, static_argnames=("key_heads", "key")),
    gated_norm=jax.jit(deltanet_rows.gated_norm, static_argnames=("eps", "for_fp4")),
    delta_verify=deltanet.verify_tree,
    delta_commit=deltanet.commit_path,
)


@functools.cache
def pallas(
    interpret: Any = None,
    wrap: Callable[..., Any] = lambda kernel: kernel,
    instructions: InstructionSet = HOPPER_SET,
) -> Kernels:
    """Return the backend of Mosaic GPU kernels.

    Args:
        interpret: With `plgpu.InterpretGPUParams`, the kernels are interpreted on the CPU.
        wrap: A decorator for each kernel, such as a cache of lowerings. It receives the kernel as a
            `functools.partial`.
        instructions: The default gives Hopper's kernels, and `portable_set` gives the portable ones.
    """
    from pallas_kernels.attention import kernel as attention
    from pallas_kernels.attention.schedule import attention_scratch
    from pallas_kernels.deltanet import kernel as deltanet
    from pallas_kernels.deltanet import rowwise_kernel as deltanet_rows
    from pallas_kernels.deltanet.convolution_kernel import convolve_prompt
    from pallas_kernels.deltanet.prompt_kernel import run_prompt
    from pallas_kernels.experts import kernel as experts
    from pallas_kernels.experts.route_kernel import route
    from pallas_kernels.gpu.layouts import ROWS
    from pallas_kernels.matmul import kernel as matmul
    from pallas_kernels.mosaic import Launcher
    from pallas_kernels.norm import kernel as norm
    from pallas_kernels.qkv_rope import kernel as qkv_rope
    from pallas_kernels.topk import kernel as topk

    def bind(kernel: Callable[..., Any]) -> Any:
        return wrap(functools.partial(kernel, Launcher(interpret, instructions)))

    return Kernels(
        name="pallas" if instructions.wgmma else "portable",
        row_multiple=ROWS,
        matmul=bind(matmul.matmul),
        gated_matmul=bind(matmul.gated_matmul),
        route=bind(route),
        grouped_matmul=bind(experts.grouped_matmul),
        grouped_gated_matmul=bind(experts.grouped_gated_matmul),
        add_norm=bind(norm.add_norm),
        qkv_rope=bind(qkv_rope.qkv_rope),
        prompt_attention=bind(attention.prompt_attention),
        tree_attention=bind(attention.tree_attention),
        attention_scratch=attention_scratch,
        topk_logprobs=bind(topk.topk_logprobs),
        delta_steps=bind(deltanet_rows.tree_steps),
        gated_norm=bind(deltanet_rows.gated_norm),
        delta_convolve=bind(convolve_prompt),
        delta_prompt=bind(run_prompt),
        delta_verify=bind(deltanet.verify_tree),
        delta_commit=bind(deltanet.commit_path),
    )


def jax_has_kernels() -> bool:
    return tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) >= MIN_JAX


def device_obstacle(device: Any) -> str | None:
    """Return why no kernels can run on this device, or None if some can."""
    if (compute_capability(device) or (0, 0)) < AMPERE:
        return f"they need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    if not jax_has_kernels():
        return f"they need jax 0.11.2 or later (Python 3.12), and this is jax {jax.__version__}"
    return None


def model_obstacle(dtype: DTypeLike, hidden: int) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"they need bfloat16 weights, not {jnp.dtype(dtype).name}"
    if hidden % 64:
        return f"they need a hidden size that is a multiple of 64, not {hidden}"
    return None


def attention_obstacle(head_dim: int, group: int) -> str | None:
    if head_dim not in HEAD_DIMS:
        return f"they need a head_dim in {HEAD_DIMS}, not {head_dim}"
    if group > MAX_GROUP:
        return f"they take at most {MAX_GROUP} query heads for each KV head, not {group}"
    return None


def portable_obstacle(head_dim: int) -> str | None:
    if head_dim > MAX_PORTABLE_HEAD:
        return f"the portable ones need a head_dim of at most {MAX_PORTABLE_HEAD}, not {head_dim}"
    return None


def experts_obstacle(width: int) -> str | None:
    return f"they need experts whose width is a multiple of 64, not {width}" if width % 64 else None


def deltanet_obstacle(key: int, value: int) -> str | None:
    if (key, value) != (deltanet.WIDTH, deltanet.WIDTH):
        return f"they need DeltaNet keys and values {deltanet.WIDTH} wide, not {key} and {value}"
    return None
