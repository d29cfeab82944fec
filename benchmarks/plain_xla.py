"""A baseline: greedy decoding of one sequence in ordinary JAX, with no care for equal bits."""

import statistics
import time

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.runtime.program import Program


def rms(x, weight):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


def next_token(target, caches, token, position):
    g = target.stack.spec.layers[0].attention
    cos, sin = (factor.astype(jnp.bfloat16) for factor in g.rope.rotation(position[None]))

    def turn(x):
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    x, written = target.embedding[token][None], []
    for layer, (keys, values) in zip(target.stack.layers, caches, strict=True):
        heads = (rms(x, layer.input_norm[...]) @ layer.mixer.qkv[...].T).reshape(-1, g.head_dim)
        q, k, v = jnp.split(heads, [g.heads, g.heads + g.kv_heads])
        q_norm, k_norm = layer.mixer.qk_norm[...].reshape(2, -1)
        q = turn(rms(q, q_norm)).reshape(g.kv_heads, -1, g.head_dim)
        keys = lax.dynamic_update_index_in_dim(keys, turn(rms(k, k_norm)), position, 1)
        values = lax.dynamic_update_index_in_dim(values, v, position, 1)
        written.append((keys, values))
        scores = jnp.einsum("hgd,hkd->hgk", q, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(jnp.arange(keys.shape[1]) <= position, scores * g.head_dim**-0.5, -1e30)
        attended = jnp.einsum("hgk,hkd->hgd", jax.nn.softmax(scores).astype(x.dtype), values)
        x = x + attended.reshape(1, -1) @ layer.mixer.out[...].T
        y = rms(x, layer.mlp_norm[...])
        x = (
            x
            + (jax.nn.silu(y @ layer.mlp.gate[...].T) * (y @ layer.mlp.up[...].T))
            @ layer.mlp.down[...].T
        )
    return written, (rms(x, target.stack.norm[...]) @ target.head.T).argmax()


def compile_steps(target, context, steps):
    """Returns a function that times a step, over loops in a cache with no room to spare."""
    g, layers = target.stack.spec.layers[0].attention, target.spec.layers
    cache = jax.random.normal(
        jax.random.key(0), (g.kv_heads, context + steps, g.head_dim), jnp.bfloat16
    )

    def loop(target, caches):
        def body(position, carry):
            return next_token(target, *carry, position)

        return lax.fori_loop(context, context + steps, body, (caches, jnp.int32(0)))[0]

    program = Program(loop, target, [(cache, cache)] * layers, donate=(0,))
    program.wait()

    def step_ms():
        caches, seconds = [(cache + 0, cache + 0) for _ in range(layers)], []
        weights = jax.tree.leaves(target)
        for _ in range(4):
            started = time.perf_counter()
            caches = jax.block_until_ready(program(weights, caches))
            seconds.append(time.perf_counter() - started)
        return 1e3 * statistics.median(seconds[1:]) / steps

    return step_ms
