"""Building a model from a checkpoint's tensors, which are all checked before the first is read."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxspec.display.progress import progress_bar
from jaxspec.display.tables import format_bytes
from jaxspec.errors import CheckpointError, listed_problems, whole_number
from jaxspec.layers.params import Shape, Weights, restored
from jaxspec.loading.formats import quantised
from jaxspec.loading.formats.quantised import Scheme
from jaxspec.loading.formats.tensors import FLOATS, FusedTensor, Tensors
from jaxspec.loading.random_weights import AbstractWeights, RandomWeights, Sources, module_name
from jaxspec.loading.source import MODELOPT, Source
from jaxspec.parallel.weights import device_bytes
from jaxspec.runtime import devices
from pallas_kernels.quantised import Matrix, Quantised

WeightsMode = Literal["checkpoint", "random", "abstract"]
Model = TypeVar("Model")
Find = Callable[[Source], Tensors]


class LoadOptions(NamedTuple):
    """The arguments of `load_target` and `load_draft` that say how to get the weights."""

    weights: WeightsMode
    seed: int
    progress: bool
    mesh: Mesh | None
    store: Callable[[AbstractWeights], Weights] = lambda weights: weights
    """Converts the weights, as they are taken, to the form in which the model keeps them."""
    inspect: Callable[[str, np.ndarray], None] = lambda *_: None
    """Sees each of a checkpoint's tensors on the host as it is read, and may refuse it."""


class _DryRun(AbstractWeights):
    """Abstract weights that compare each tensor a model asks for with the checkpoint's headers.

    No weight is read. Mismatches are collected, so that `report` can raise them together.
    """

    def __init__(self, dtype: str, tensors: Tensors, mesh: Mesh | None) -> None:
        super().__init__(dtype, lambda module: quantised.stored_scheme(module, tensors), mesh)
        self._tensors, self._used = tensors, set[str]()
        self._problems: list[str] = []

    def has(self, name: str, default: bool) -> bool:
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

    def take(self, *sources: tuple[str, Shape]) -> Any:
        for name, shape in sources:
            self._expect(name, FLOATS, (shape,))
        return super().take(*sources)

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        for suffix, options in quantised.layout(scheme, shape).items():
            self._expect(f"{module_name(name)}.{suffix}", *options)
        return super()._quantised(scheme, name, shape)

    def _stacked(self, scheme: Scheme, sources: Sources) -> Quantised:
        for source in sources:
            self._quantised(scheme, *source)
        return super()._stacked(scheme, sources)

    def take_token_map(self, size: int, vocab_size: int) -> Any:
        self._expect("d2t", ("I64", "I32"), ((size,),))
        return super().take_token_map(size, vocab_size)

    def report(self, source: Source) -> None:
        """Raise a `CheckpointError` if any tensor is missing, has the wrong form, or is unused.

        A few tensors may go unused: the RoPE frequencies, which follow from the config, the
        vocabulary maps, and the activation scales.
        """

        def redundant(name: str) -> bool:
            suffixes = ("rotary_emb.inv_freq", "position_ids", *quantised.ACTIVATION_SCALES)
            return name in ("d2t", "t2d") or name.endswith(suffixes)

        extra = [name for name in self._tensors if name not in self._used and not redundant(name)]
        if self._problems or extra:
            unexpected = [f"{name} is not part of this model" for name in extra]
            raise CheckpointError(
                f"The tensors of {source.name} do not match its config.json: "
                f"{listed_problems(self._problems, unexpected)}."
                " Use the config and the weights of one complete checkpoint, unquantised or in NVFP4 or FP8."
            )


class _FileWeights(AbstractWeights):
    """Weights read from files that have passed the dry run.

    Each parameter is moved to the device before the next is read, which keeps host memory low.
    """

    is_abstract = False

    def __init__(
        self,
        dtype: str,
        tensors: Tensors,
        mesh: Mesh | None,
        on_read: Callable[[str, np.ndarray], None],
    ) -> None:
        super().__init__(dtype, lambda module: quantised.stored_scheme(module, tensors), mesh)
        self._tensors, self._on_read = tensors, on_read

    def has(self, name: str, default: bool) -> bool:
        return name in self._tensors

    def _read(self, name: str) -> np.ndarray:
        """Read a tensor. On a mesh it is memory-mapped, so a host reads only its own shards."""
        tensor = self._tensors[name]
        array = tensor.mapped() if self.mesh and tensor.mapped else tensor.read()
        self._on_read(name, array)
        return array

    def take(self, *sources: tuple[str, Shape]) -> Any:
        fused = FusedTensor([self._read(name) for name, _ in sources], jnp.dtype(self.dtype))
        return fused if self.mesh else jax.device_put(fused[:]).block_until_ready()

    def _read_quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        names = [f"{module_name(name)}.{suffix}" for suffix in quantised.layout(scheme, shape)]
        return quantised.assemble(scheme, *map(self._read, names))

    def _moved(self, segment: Quantised) -> Quantised:
        return segment if self.mesh else jax.block_until_ready(jax.device_put(segment))

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        return self._moved(self._read_quantised(scheme, name, shape))

    def _stacked(self, scheme: Scheme, sources: Sources) -> Quantised:
        def joined(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([np.atleast_1d(x) for x in arrays])

        parts = [self._read_quantised(scheme, *source) for source in sources]
        return self._moved(jax.tree.map(joined, *parts))

    def is_tied(self, weight: Array, shared: Matrix) -> bool:
        shared = restored(shared)
        return isinstance(shared, Array) and bool(jnp.array_equal(weight, shared))

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        ids = np.arange(size) + self._read("d2t")  # the file holds offsets
        if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < size:
            raise CheckpointError(
                f"{self._tensors['d2t'].path}: d2t must map the draft's {size} tokens to distinct "
                f"ids below {vocab_size}, as offsets. Use a draft made for this target."
            )
        return jnp.asarray(ids, jnp.int32)


def _check_memory(source: Source, abstract_model: Any) -> None:
    needed, limit = device_bytes(abstract_model), devices.memory_bytes()
    if needed > limit:
        raise CheckpointError(
            f"The weights of {source.name} take {format_bytes(needed)} on a device that has "
            f"{format_bytes(limit)}. Use dtype='bfloat16', a smaller model, a larger device or a mesh."
        )


def build(
    construct: Callable[[Weights], Model],
    source: Source,
    dtype: str,
    options: LoadOptions,
    find: Find,
) -> Model:
    """Build a model with checkpoint, random or abstract weights, as `options` says.

    `construct` makes the model from a `Weights`, and `find` lists the checkpoint's tensors. For a
    checkpoint, `construct` runs three times: on abstract weights to check that the model fits in memory,
    as a dry run against the files' headers, and finally to read the weights.
    """
    mode, seed, progress, mesh, store, inspect = options

    def make(weights: AbstractWeights) -> Model:
        return construct(store(weights))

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

    tensors = find(source)
    dry_run = _DryRun(dtype, tensors, mesh)
    stored = make(dry_run)
    dry_run.report(source)
    _check_memory(source, stored)  # the files' quantisation may differ from the config's
    read, total = 0, sum(tensor.bytes for tensor in tensors.values())
    with progress_bar(f"Loading {source.name}", progress, transient=True) as show:

        def on_read(name: str, array: np.ndarray) -> None:
            nonlocal read
            inspect(name, array)
            read += tensors[name].bytes
            show(read / total, f"{format_bytes(read)} of {format_bytes(total)}")

        return make(_FileWeights(dtype, tensors, mesh, on_read))
