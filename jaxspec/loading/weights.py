"""The three supplies of weights: a checkpoint's, random ones, and shapes alone."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxspec import devices, xla_options
from jaxspec.display import format_bytes
from jaxspec.errors import CheckpointError, whole_number
from jaxspec.layers.splits import device_bytes
from jaxspec.layers.weights import Shape, Weights
from jaxspec.loading import quantised
from jaxspec.loading.pickles import PickledTensor, read_pickle
from jaxspec.loading.quantised import Expected, Scheme
from jaxspec.loading.saved import SavedTensor, read_manifest, saved_tensors
from jaxspec.loading.source import INDEX, MODELOPT, Source
from jaxspec.loading.tensors import Joined, Tensor, read_header, read_shards
from jaxspec.progress import draws_bars
from pallas_kernels.packed import FP4_GROUP, Matrix, Packed, Quantised

WeightsMode = Literal["checkpoint", "random", "abstract"]
Model = TypeVar("Model")
Tensors = Mapping[str, Tensor | PickledTensor | SavedTensor]
Rename = Callable[[str], str | None]

_FLOATS = ("BF16", "F16", "F32", "F64")
_PROBLEMS_SHOWN = 4


def _joined(parts: tuple[tuple[str, Shape], ...]) -> Shape:
    return (sum(shape[0] for _, shape in parts), *parts[0][1][1:])


def _module(name: str) -> str:
    return name.removesuffix(".weight")


class AbstractWeights:
    """Shapes and dtypes with no memory behind them: enough to plan, and for `jax.eval_shape`."""

    def __init__(
        self, dtype: str, scheme: Expected = lambda _: None, mesh: Mesh | None = None
    ) -> None:
        self.dtype, self._scheme, self.mesh = dtype, scheme, mesh

    def has(self, name: str, usual: bool) -> bool:
        return usual

    def take(self, *parts: tuple[str, Shape]) -> Any:
        return jax.ShapeDtypeStruct(_joined(parts), jnp.dtype(self.dtype))

    def take_matrix(self, *parts: tuple[str, Shape]) -> Any:
        schemes = [self._scheme(_module(name)) for name, _ in parts]
        if not any(schemes):
            return self.take(*parts)
        taken = []
        for (name, shape), scheme in zip(parts, schemes, strict=True):
            if scheme and scheme.startswith("nvfp4") and shape[1] % FP4_GROUP:
                raise CheckpointError(
                    f"{name} is NVFP4 with {shape[1]} columns, which is no multiple of {FP4_GROUP}. "
                    "Use the config and the weights of one checkpoint."
                )
            taken.append(
                self._quantised(scheme, name, shape) if scheme else self.take((name, shape))
            )
        return Packed(tuple(taken), _joined(parts))

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        return quantised.shaped(scheme, shape, jax.ShapeDtypeStruct)

    def repeats(self, weight: Array, twin: Matrix) -> bool:
        return True

    def take_token_map(self, size: int, vocab_size: int) -> Any:
        return jax.ShapeDtypeStruct((size,), jnp.int32)


@functools.partial(xla_options.jit, static_argnums=(0, 1, 2))
def _random(shape: Shape, dtype: str, is_norm: bool, seed: Array, index: Array) -> Array:
    key = jax.random.fold_in(jax.random.key(seed, impl="rbg"), index)
    # Drawn in the weights' own dtype, so that making a large one needs little more than its size.
    noise = jax.random.uniform(key, shape, dtype, -1, 1)
    return 1 + noise / 8 if is_norm else noise * (3 / shape[-1]) ** 0.5


@functools.partial(xla_options.jit, static_argnums=(0, 1))
def _random_quantised(scheme: Scheme, shape: Shape, seed: Array, index: Array) -> Quantised:
    key = jax.random.fold_in(jax.random.key(seed, impl="rbg"), index)

    def array(own: Shape, dtype: Any) -> Array:
        if dtype == jnp.uint8:
            return jax.random.bits(key, own, jnp.uint8)
        if dtype == jnp.float8_e4m3fn and own == shape:
            return jax.random.uniform(key, own, jnp.bfloat16, -5, 5).astype(dtype)
        # Either kind of code has a spread of about 3.
        size = 1 if dtype == jnp.float8_e4m3fn else shape[1] ** -0.5 / 3
        return (size * jax.random.uniform(key, own, jnp.float32, 0.5, 1.5)).astype(dtype)

    return quantised.shaped(scheme, shape, array)


class RandomWeights(AbstractWeights):
    """Weights made on the device, scaled so that activations keep their size."""

    def __init__(self, dtype: str, seed: int, scheme: Expected, mesh: Mesh | None) -> None:
        super().__init__(dtype, scheme, mesh)
        self._seed, self._count = np.uint32(seed), itertools.count()

    def take(self, *parts: tuple[str, Shape]) -> Array:
        is_norm = "norm" in parts[0][0]
        return _random(_joined(parts), self.dtype, is_norm, self._seed, next(self._count))

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        return _random_quantised(scheme, shape, self._seed, next(self._count))

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        return jnp.asarray(np.arange(size) * vocab_size // size, jnp.int32)


class _Audit(AbstractWeights):
    """A dry run that compares a model's needs with the files, before any weight is read."""

    def __init__(self, dtype: str, tensors: Tensors, mesh: Mesh | None) -> None:
        super().__init__(dtype, lambda module: quantised.stored_scheme(module, tensors), mesh)
        self._tensors, self._used = tensors, set[str]()
        self._problems: list[str] = []

    def has(self, name: str, usual: bool) -> bool:
        return name in self._tensors

    def _expect(self, name: str, dtypes: tuple[str, ...], shapes: tuple[Shape, ...]) -> None:
        self._used.add(name)
        tensor = self._tensors.get(name)
        if tensor is None:
            self._problems.append(f"{name} is missing")
        elif tensor.dtype not in dtypes:
            self._problems.append(
                f"{name} in {tensor.path.name} is {tensor.dtype}, not {' or '.join(dtypes)}"
            )
        elif tensor.shape not in shapes:
            self._problems.append(
                f"{name} in {tensor.path.name} has the shape {list(tensor.shape)}, not {list(shapes[0])}"
            )

    def take(self, *parts: tuple[str, Shape]) -> Any:
        for name, shape in parts:
            self._expect(name, _FLOATS, (shape,))
        return super().take(*parts)

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        for suffix, options in quantised.layout(scheme, shape).items():
            self._expect(f"{_module(name)}.{suffix}", *options)
        return super()._quantised(scheme, name, shape)

    def take_token_map(self, size: int, vocab_size: int) -> Any:
        self._expect("d2t", ("I64", "I32"), ((size,),))
        return super().take_token_map(size, vocab_size)

    def report(self, source: Source) -> None:
        def redundant(name: str) -> bool:  # the first three follow from the config, or from d2t
            return name in ("d2t", "t2d") or name.endswith(
                ("rotary_emb.inv_freq", *quantised.ACTIVATION_SCALES)
            )

        extra = [name for name in self._tensors if name not in self._used and not redundant(name)]
        problems = self._problems + [f"{name} is not part of this model" for name in extra]
        if problems:
            more = len(problems) - _PROBLEMS_SHOWN
            raise CheckpointError(
                f"The tensors of {source.name} do not match its config.json: "
                f"{'; '.join(problems[:_PROBLEMS_SHOWN])}{f'; and {more} more' if more > 0 else ''}."
                " Use the config and the weights of one complete checkpoint, unquantised or in NVFP4 or FP8."
            )


class _FileWeights(AbstractWeights):
    """Audited tensors, each moved to the device before the next is read."""

    def __init__(
        self, dtype: str, tensors: Tensors, mesh: Mesh | None, advance: Callable[[int], None]
    ) -> None:
        super().__init__(dtype, lambda module: quantised.stored_scheme(module, tensors), mesh)
        self._tensors, self._advance = tensors, advance

    def has(self, name: str, usual: bool) -> bool:
        return name in self._tensors

    def _read(self, name: str) -> np.ndarray:
        """On a mesh the file is only mapped, so that a host reads no more than its devices' parts."""
        tensor = self._tensors[name]
        self._advance(tensor.bytes)
        return tensor.mapped() if self.mesh and isinstance(tensor, Tensor) else tensor.read()

    def take(self, *parts: tuple[str, Shape]) -> Any:
        joined = Joined([self._read(name) for name, _ in parts], jnp.dtype(self.dtype))
        return joined if self.mesh else jax.device_put(joined[:]).block_until_ready()

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        arrays = (
            self._read(f"{_module(name)}.{suffix}") for suffix in quantised.layout(scheme, shape)
        )
        part = quantised.assemble(scheme, *arrays)
        return part if self.mesh else jax.block_until_ready(jax.device_put(part))

    def repeats(self, weight: Array, twin: Matrix) -> bool:
        return isinstance(twin, Array) and bool(jnp.array_equal(weight, twin))

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        ids = np.arange(size) + self._read("d2t")  # the file holds offsets
        if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < size:
            raise CheckpointError(
                f"{self._tensors['d2t'].path}: d2t must map the draft's {size} tokens to distinct "
                f"ids below {vocab_size}, as offsets. Use a draft made for this target."
            )
        return jnp.asarray(ids, jnp.int32)


def list_tensors(source: Source, rename: Rename = lambda name: name) -> Tensors:
    """A checkpoint's tensors, but for those that `rename` gives no name."""
    renamed = ((rename(name), tensor) for name, tensor in _stored_tensors(source, rename).items())
    return {name: tensor for name, tensor in renamed if name is not None}


def _stored_tensors(source: Source, rename: Rename) -> Tensors:
    """Safetensors files are preferred to a pickle."""
    if manifest := read_manifest(source):
        return saved_tensors(source, manifest)
    if source.file(INDEX) and not source.file("model.safetensors"):
        return read_shards(source, lambda name: rename(name) is not None)
    for name, read in (("model.safetensors", read_header), ("pytorch_model.bin", read_pickle)):
        if (path := source.fetch([name]) / name).exists():
            return read(path)
    raise CheckpointError(
        f"{source.name} has neither model.safetensors nor {INDEX} nor pytorch_model.bin. "
        "Download the weights, or convert them to safetensors."
    )


def _check_memory(source: Source, abstract_model: Any) -> None:
    needed, limit = device_bytes(abstract_model), devices.memory_bytes()
    if needed > limit:
        raise CheckpointError(
            f"The weights of {source.name} take {format_bytes(needed)} on a device that has "
            f"{format_bytes(limit)}. Use dtype='bfloat16', a smaller model, a larger device or a mesh."
        )


def build(
    make: Callable[[Weights], Model],
    source: Source,
    dtype: str,
    mode: WeightsMode,
    seed: int,
    progress: bool,
    find: Callable[[Source], Tensors] = list_tensors,
    mesh: Mesh | None = None,
) -> Model:
    """Make a model from the chosen supply of weights. `find` lists the tensors in the files."""
    if mode not in ("checkpoint", "random", "abstract"):
        raise CheckpointError(
            f"weights={mode!r} is unknown. Pass 'checkpoint', 'random' or 'abstract'."
        )
    scheme = quantised.expected_schemes(source.config, source.json(MODELOPT))
    abstract = make(AbstractWeights(dtype, scheme, mesh))
    if mode == "abstract":
        return abstract
    _check_memory(source, abstract)
    if mode == "random":
        return make(RandomWeights(dtype, whole_number("seed", seed, 0, 2**32 - 1), scheme, mesh))

    from rich import progress as bars
    from rich.console import Console

    tensors = find(source)
    audit = _Audit(dtype, tensors, mesh)
    stored = make(audit)
    audit.report(source)
    _check_memory(source, stored)  # the files may be quantised otherwise than the config says
    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
    )
    shown = progress and draws_bars(console)
    with bars.Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task(f"Loading {source.name}", total=sum(t.bytes for t in tensors.values()))
        return make(_FileWeights(dtype, tensors, mesh, functools.partial(bar.advance, task)))
