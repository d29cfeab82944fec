"""New weights for a target that is in use: from another target, a checkpoint or a mapping of tensors."""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.display.tables import format_bytes
from jaxspec.errors import CheckpointError, listed_problems
from jaxspec.layers.params import lossless_names, restored
from jaxspec.loading.config import Config
from jaxspec.loading.families import family_of
from jaxspec.loading.families.stacked_experts import Split
from jaxspec.loading.formats.fused import splitter
from jaxspec.loading.lossless_storage import LosslessWeights, repacked
from jaxspec.loading.source import Source
from jaxspec.loading.target import read_target
from jaxspec.loading.weights import LoadOptions
from jaxspec.parallel.mesh import no_ambient_mesh, to_host
from jaxspec.parallel.weights import (
    device_bytes,
    in_checkpoint_order,
    is_variable,
    place,
    sharding_of,
)
from jaxspec.protocols import Target
from jaxspec.runtime import devices
from jaxspec.specs import TargetSpec
from jaxspec.targets.base import BaseTarget
from jaxspec.targets.transformer import EMBEDDING, HEAD, Transformer
from pallas_kernels.quantised import QuantisedMatrix, as_lossless


@no_ambient_mesh()
def updated_target(target: Target, source: Any) -> Target:
    """Return `target` with the weights of `source`, or raise `CheckpointError`. `target` is unchanged."""
    if isinstance(source, Mapping) and isinstance(target, Transformer):
        return _with_tensors(target, source)
    if isinstance(source, str | os.PathLike):
        _check_room(target)
        options = LoadOptions("checkpoint", 0, False, target.spec.mesh, inspect=_check_finite)
        if names := lossless_names(target):
            options = options._replace(store=functools.partial(LosslessWeights, names=names))
        source = read_target(Source(source), target.spec.dtype, options)
    if not isinstance(getattr(source, "spec", None), TargetSpec):
        raise CheckpointError(
            f"source={source!r:.80} is not usable. Pass a target, a checkpoint's folder, or, for a model "
            "from load_target, a mapping from tensor names to arrays."
        )
    if isinstance(source, BaseTarget) and isinstance(target, BaseTarget):
        source = copy.copy(source)
        source.tokenizer, source.stop_ids = target.tokenizer, target.stop_ids
    _check_alike(target, source)
    return source


def _check_alike(target: Target, source: Target) -> None:
    def described(model: Target) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(model)
        return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}

    ours, theirs = described(target), described(source)
    problems = [
        f"{name} is {theirs.get(name, 'missing')}, not {ours.get(name, 'absent')}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if not problems and len({jax.tree.structure(model) for model in (source, target)}) > 1:
        problems = [
            "its config or its mesh differs, for example in RoPE, a norm or the context length"
        ]
    if problems:
        raise CheckpointError(
            f"The new weights do not fit the engine's target: {listed_problems(problems)}. Pass weights "
            "of the same architecture, dtype, quantisation and storage, or create a new Engine."
        )
    if any(not isinstance(x, jax.Array) or x.is_deleted() for x in jax.tree.leaves(source)):
        raise CheckpointError(
            "The new target's weights are abstract, deleted or not on a device. Pass a loaded target."
        )
    for old, new in zip(jax.tree.leaves(target), jax.tree.leaves(source), strict=True):
        if not new.sharding.is_equivalent_to(old.sharding, old.ndim):
            raise CheckpointError(
                f"The new target has a weight on {new.sharding}, where the engine's is on {old.sharding}. "
                "Move it there with jax.device_put, or pass a mapping of tensors."
            )


def _check_finite(name: str, tensor: np.ndarray) -> None:
    if not np.isfinite(tensor).all():
        raise CheckpointError(
            f"The new {name} is not finite. Pass weights from before the training diverged."
        )


def _check_room(weights: Any) -> None:
    needed, free = device_bytes(weights), devices.memory_bytes() - devices.bytes_in_use()
    if needed > free:
        raise CheckpointError(
            f"The new weights take {format_bytes(needed)} beside the old ones, and the device has "
            f"{format_bytes(free)} free. Create the Engine with fewer cache_tokens."
        )


def _to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # PyTorch, whose bfloat16 NumPy cannot read
        array = array.detach().cpu()
        return (array.float() if array.is_floating_point() else array).numpy()
    return np.asarray(to_host(array))


def _unfused(given: Mapping[Any, Any], split: Split) -> Iterator[tuple[str, Any]]:
    for name, array in given.items():
        if (views := split(str(name), tuple(np.shape(array)))) is None:
            yield str(name), array
        else:
            whole = _to_numpy(array)
            yield from ((part, view(whole)) for part, view in views.items())


def _checked_tensors(target: Transformer, given: Mapping[Any, Any]) -> dict[str, np.ndarray]:
    """Copy the tensors to the host under jaxspec's names, and raise for all that do not fit at once."""
    params = [x for x in jax.tree.leaves(target, is_leaf=is_variable) if isinstance(x, nnx.Param)]
    shapes = {name: shape for param in params for name, shape in param.sources}
    packed = {n for p in params if isinstance(p.get_value(), QuantisedMatrix) for n, _ in p.sources}
    packed -= lossless_names(target)
    family = family_of(Config.of(target.meta.config, "config"))
    rename, split = family.tensor_name, splitter(family, target.stack.spec)
    is_tied = HEAD not in shapes
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    tensors, problems = dict[str, np.ndarray](), []
    for stored, array in _unfused(given, split):
        if (name := rename(stored)) is None or name.endswith("rotary_emb.inv_freq"):
            continue  # as in loading, which skips a vision tower
        if name not in shapes or name in tensors:
            problems.append(
                f"{stored} is {'given twice' if name in tensors else 'not part of this model'}"
            )
        elif name in packed:
            problems.append(
                f"{stored} is quantised in the target, which only a checkpoint can replace"
            )
        elif not jnp.issubdtype((array := _to_numpy(array)).dtype, jnp.floating):
            problems.append(f"{stored} is {array.dtype}, not floating point")
        elif array.shape != tuple(shapes[name]):
            problems.append(f"{stored} has the shape {list(array.shape)}, not {list(shapes[name])}")
        else:
            tensors[name] = array.astype(jnp.dtype(target.spec.dtype))
            _check_finite(stored, tensors[name])
    if is_tied and (head := tensors.pop(HEAD, None)) is not None:
        differs = not np.array_equal(head, tensors.setdefault(EMBEDDING, head))
        problems += [f"{HEAD} differs from {EMBEDDING}, to which it is tied"] * differs
    if problems or not tensors:
        raise CheckpointError(
            f"The new weights do not fit the engine's target: {listed_problems(problems) or 'there are none'}"
            ". Pass arrays with the names and shapes of the target's checkpoint."
        )
    return tensors


def _on_host(weight: nnx.Param) -> np.ndarray:
    if as_lossless(weight.get_value()):
        return np.asarray(restored(weight.get_value()))
    return in_checkpoint_order(jax.tree.map(to_host, weight))


def _with_tensors(target: Transformer, given: Mapping[Any, Any]) -> Transformer:
    """Replace some tensors. They are converted and fused on the host, where that needs no compilation."""
    tensors = _checked_tensors(target, given)

    def changes(node: Any) -> bool:
        return isinstance(node, nnx.Param) and any(name in tensors for name, _ in node.sources)

    _check_room(list(filter(changes, jax.tree.leaves(target, is_leaf=is_variable))))

    def replaced(node: Any) -> Any:
        if not changes(node):
            return node
        names, old = [name for name, _ in node.sources], [np.empty(0)] * len(node.sources)
        if not tensors.keys() >= set(names):
            whole = _on_host(node)
            old = np.split(whole, np.cumsum([shape[0] for _, shape in node.sources[:-1]]))
        fused = np.concatenate([tensors.get(name, x) for name, x in zip(names, old, strict=True)])
        if as_lossless(node.get_value()):
            arrays = jax.tree.leaves(repacked(names[0], jax.device_put(fused)))
            return jax.tree.unflatten(jax.tree.structure(node), arrays)
        mesh = target.spec.mesh
        placed = (
            jax.device_put(fused)
            if mesh is None
            else place(mesh, names[0], fused, sharding_of(node))
        )
        return jax.tree.map(lambda _: placed, node)

    return jax.tree.map(replaced, target, is_leaf=is_variable)
