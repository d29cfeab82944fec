"""The shape of an engine's paged KV cache, and of everything else that outlives a round.

A `Plan` describes one round. Rounds of several batch sizes and trees share one `CachePlan`, and each
of their plans is checked against it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

from jaxspec.errors import PlanError
from jaxspec.sampling import automata
from jaxspec.sampling.parameters import SETTINGS
from jaxspec.specs import BufferSpec, TargetSpec
from pallas_kernels.attention.reference import KEY_BLOCK

NULL_PAGE = 0
"""The page table's entry where a sequence has no page. No sequence owns this page of a pool."""
WORKING_SNAPSHOT = 0
"""The snapshot that carries a prefill's state from chunk to chunk, where that is not to be kept."""
MAX_STRETCH = 32
"""The most rounds in one call to the device."""
LONG_PASS = 4
"""The length, in chunks, of the longest packed pass."""
MAX_FINISHED = 16
"""The most chunks of a packed pass that one call finishes."""
MAX_TOP_LOGPROBS = 20
MAX_AUTOMATA, MAX_TRANSITIONS = 32, 2**22
"""The most different constraints that run at once, and the room for each one's table."""

DATA_AXES = ("batch", "slots", "snapshots", "pages")
"""The names of the sizes that data parallelism shards begin with one of these."""

_KEPT = ("tokens", "prompt_lengths", "lengths", "budgets", "stopped", "failed", "stop_mask")
"""The loop's arrays that a slot keeps. The host reads the others' contents from the log."""

Groups = Mapping[str, tuple[BufferSpec, ...]]

_AUTOMATA = {
    "automata": (
        BufferSpec("classes", ("automata", "vocab"), "int32"),
        BufferSpec("transitions", ("automata", "transitions"), "int16"),
    ),
    "automaton": (
        BufferSpec("index", (), "int32"),
        BufferSpec("classes", ("vocab",), "int32"),
        BufferSpec("transitions", ("transitions",), "int16"),
    ),
}
"""The constraints' tables in the store, and one constraint's on their way there."""


def _pool_axis(window: int | None) -> str:
    return "pages" if window is None else f"pages_window_{window}"


def _renamed(spec: BufferSpec, prefix: str = "", **axes: str) -> BufferSpec:
    renamed = tuple(axes.get(axis, axis) if isinstance(axis, str) else axis for axis in spec.axes)
    return spec._replace(name=prefix + spec.name, axes=renamed)


def _per_row(dtype: str = "int32", **shapes: tuple[int | str, ...]) -> tuple[BufferSpec, ...]:
    return tuple(BufferSpec(name, ("batch", *axes), dtype) for name, axes in shapes.items())


def _with_tables(specs: tuple[BufferSpec, ...]) -> Iterator[BufferSpec]:
    """Turn each KV cache into a pool of pages and a page table."""
    for spec in specs:
        if spec.paged:
            yield _renamed(spec, batch=_pool_axis(spec.window), capacity="chunk")
            yield BufferSpec(spec.table, ("batch", "table"), "int32")
        else:
            yield spec


@dataclasses.dataclass(frozen=True)
class CachePlan:
    """The static shape of a paged KV cache. On a mesh, the counts are for one data-parallel replica.

    A page holds one prefill chunk, because whole chunks are what prompts can share. The layers with
    the same sliding window, of the target and the draft alike, share a pool and a page table.
    """

    slots: int
    max_context: int
    headroom: int
    page_size: int
    pages: int
    """The pages for sequences in the pool of the layers with full attention."""
    windows: tuple[int | None, ...]
    """Each pool's sliding window, with None for full attention."""
    snapshots: int
    """How many snapshots the prefix cache keeps.

    A snapshot holds what a prefix leaves outside the pages: its last hidden state, a hybrid's
    recurrent state, and the draft's state.
    """
    sampled: bool
    """Whether the slots hold what sampling, `top_logprobs` and scoring need."""
    automata: int = 0
    """How many different constraints the store holds. Every replica has them all."""
    packs_chunks: bool = False
    """Whether several chunks may share a pass. See `jaxspec.decoding.packing`."""

    def __post_init__(self) -> None:
        if self.pages < self.pages_for(self.max_context):
            raise PlanError(
                f"A pool of {self.pages} pages of {self.page_size} tokens cannot hold one sequence "
                f"of max_context={self.max_context}. Pass more cache_tokens, or a smaller max_context."
            )

    def check_round(
        self, tree: object, batch: int, context: int, headroom: int, chunk: int
    ) -> None:
        """Raise `PlanError` unless a round of this shape can run on the cache."""
        fits = batch <= self.slots and headroom <= self.headroom
        if not fits or (context, chunk) != (self.max_context, self.page_size):
            raise PlanError(
                f"A round of {tree} needs {batch} slots of {context} positions in pages of {chunk}, "
                f"with a headroom of {headroom}. The cache has {self.slots} slots of "
                f"{self.max_context} positions in pages of {self.page_size}, with a headroom of "
                f"{self.headroom}. Plan the cache for its largest round."
            )

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, window: int | None, length: int) -> int:
        """Return the index of the first page that a sequence of `length` tokens still reads.

        Attention reads keys in blocks, so it may load, and mask, a block from before the window.
        """
        return 0 if window is None else max(length - window - KEY_BLOCK, 0) // self.page_size

    def held_pages(self, window: int | None) -> int:
        """Return the most pages of a pool that one sequence needs, for a round or a chunk."""
        whole = self.pages_for(self.max_context)
        if window is None:
            return whole
        return min(whole, self.pages_for(window + KEY_BLOCK + self.headroom) + 1)

    def pool_pages(self, window: int | None) -> int:
        """Return a pool's pages for sequences. A window's pool has room for as much again to reuse."""
        return (
            self.pages
            if window is None
            else min(self.pages, 2 * self.slots * self.held_pages(window))
        )

    @property
    def can_run_short(self) -> bool:
        """Whether the sequences may need more pages together than a pool has."""
        whole = self.slots * self.pages_for(self.max_context)
        return self.slots > 1 and any(self.pool_pages(window) < whole for window in self.windows)

    def sizes(self, replicas: int, capacity: int, target: TargetSpec) -> dict[str, tuple[int, str]]:
        """Return the sizes that the cache adds to `Plan.sizes`, each with its formula."""
        packed = LONG_PASS * self.page_size * self.packs_chunks
        # One tile of attention takes a slab's queries, and is slow if they are few.
        slab = 8 if target.attention is None or target.attention.group > 2 else 16
        sizes = {
            "slots": (replicas * self.slots, "given"),
            "snapshots": (replicas * (self.snapshots + 1), "those kept, and a working one"),
            "table": (capacity // self.page_size, "capacity / chunk"),
            "pools": (len(self.windows), "one for each sliding window, and for none"),
            "stretch": (MAX_STRETCH, "the most rounds in one call"),
            "packed_rows": (packed, f"{LONG_PASS} * chunk, if prefill is packed"),
            "slab": (slab, "8 rows, or 16 if a KV head has at most two query heads"),
            "slabs": (packed // slab, "packed_rows / slab"),
            "packed_prompts": (min(packed // slab, self.slots), "min(slabs, slots)"),
            "finished": (
                min(MAX_FINISHED, self.slots + LONG_PASS) * self.packs_chunks,
                "the most packed chunks that one call finishes",
            ),
            "top": (min(MAX_TOP_LOGPROBS, target.vocab_size), "the most top_logprobs"),
            "automata": (self.automata, "the most different constraints at once"),
            "transitions": (MAX_TRANSITIONS, "the most in one constraint's automaton"),
        }
        for window in self.windows:
            formula = "cache_tokens / chunk" if window is None else "two windows for each slot"
            pages = replicas * (self.pool_pages(window) + 1)
            sizes[_pool_axis(window)] = (pages, f"{formula}, and the null page")
        return sizes

    def buffer_groups(
        self, dense: Groups, target: TargetSpec, size: Callable[[str], int], trace: bool
    ) -> Groups:
        """Turn the groups of a plan's buffers into those of a round on this cache.

        The pools, `slots` and `snapshots` stay on the device. A round's own per-sequence arrays are
        copies of its slots' rows. `swap` is one page of each pool, on its way to or from the host.
        `packed` holds a packed pass's activations, and the logits of each prompt that ends in it.
        """
        models = {group: dense[group] for group in ("target", "draft")}
        loop = tuple(
            spec._replace(axes=("batch", "vocab")) if spec.name == "stop_mask" else spec
            for spec in dense["loop"]
        )
        sampler = dense["sampler"] + _per_row(settings=(SETTINGS,)) + self._constraint
        sampler = (sampler + _per_row("bool", sampled=(), wants_top=())) * self.sampled
        kept = {"loop": tuple(spec for spec in loop if spec.name in _KEPT), "sampler": sampler}

        def rows(groups: Groups, axis: str) -> tuple[BufferSpec, ...]:
            specs = [(group, spec) for group in groups for spec in groups[group]]
            unpaged = [(g, spec) for g, spec in specs if "batch" in spec.axes and not spec.paged]
            return tuple(_renamed(spec, f"{group}.", batch=axis) for group, spec in unpaged)

        hidden = BufferSpec("hidden", ("snapshots", target.hidden_size), target.dtype)
        packed = (
            BufferSpec("hidden", ("packed_rows", target.hidden_size), target.dtype),
            BufferSpec("features", ("packed_rows", "features"), target.dtype),
            BufferSpec("logits", ("packed_prompts", "vocab"), "float32"),
        )
        pools = [(group, spec) for group in models for spec in models[group] if spec.paged]
        replicas = size("slots") // self.slots
        swap = [_renamed(spec, f"{group}.", capacity="chunk") for group, spec in pools]
        return {
            **dense,
            **{group: tuple(_with_tables(specs)) for group, specs in models.items()},
            "loop": loop,
            "sampler": sampler,
            "slots": rows(kept | models, "slots"),
            "snapshots": (hidden, *rows(models, "snapshots")),
            "packed": packed * self.packs_chunks,
            "swap": tuple(swap) * (size("batch") == replicas),
            **(_AUTOMATA if self.automata else {}),
            **self._messages(size, trace),
        }

    @property
    def _constraint(self) -> tuple[BufferSpec, ...]:
        return _per_row("int32", **dict.fromkeys(automata.FIELDS, ())) if self.automata else ()

    def _messages(self, size: Callable[[str], int], trace: bool) -> Groups:
        """List what the host and the device send each other. See `jaxspec.decoding.messages`."""
        tables = ("pools", "table")
        record = (
            *_per_row(active=(), count=(), accepted=(), failed=(), malformed=(), tokens=("path",)),
            *_per_row("float32", logprobs=("path",), sampling_logprobs=("path",)),
        )
        if trace:
            record += _per_row(
                tree_tokens=("nodes",), tree_parents=("nodes",), target_ranks=("nodes",)
            )
            record += _per_row("float32", proposal_logprobs=("nodes",), target_logprobs=("nodes",))
        words = sum(math.prod(size(str(axis)) for axis in spec.axes[1:]) for spec in record)
        top = _per_row(top=("stretch", "path", 2, "top")) * self.sampled
        packed = _per_row(sequence=("slabs",), start=("slabs",), count=("slabs",))
        packed += _per_row(tokens=("packed_rows",), tables=("slabs", *tables))
        packed += _per_row(ends=("packed_prompts",))
        return {
            "chunk_order": _per_row(
                start=(),
                count=(),
                ends_prompt=(),
                source=(),
                keep=(),
                packed_at=(),
                logits_at=(),
                tokens=("chunk",),
                tables=tables,
            ),
            "packed_order": packed * self.packs_chunks,
            "start_order": (
                *_per_row(slot=(), snapshot=(), length=(), budget=(), copies=("pools", 2)),
                *_per_row(sampled=(), wants_top=(), forced=(), settings=(SETTINGS,)),
                *_per_row("uint32", seed=()),
                *self._constraint,
                *_per_row(tokens=("capacity",)),
            ),
            "stretch_order": _per_row(slot=(), rounds=(), tables=tables),
            "swap_order": _per_row(pages=("pools",)),
            "record": record,
            "log": _per_row(records=("stretch", words)) + top,
        }
