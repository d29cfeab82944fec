"""The plan: the shape of every buffer in decoding, and the checks that refuse unsafe settings.

`Plan.sizes` is the only place where a size is derived. The loop and the models read their sizes
from it, their state is allocated from it, and their arrays are checked against it while they are
traced. The checks matter because JAX silently clamps an index that is out of bounds.

An engine's plans also have a `CachePlan`, which fixes the shape of the paged KV cache that they share.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxspec.cache_plan import DATA_AXES, CachePlan
from jaxspec.display.plans import plan_html, plan_text
from jaxspec.display.tables import format_bytes
from jaxspec.errors import PlanError, whole_number
from jaxspec.parallel.collectives import tensor_parallel
from jaxspec.parallel.mesh import DATA, MODEL, axis_size, shard_size
from jaxspec.parallel.weights import device_bytes
from jaxspec.runtime import devices
from jaxspec.runtime.backends import choose_kernels
from jaxspec.specs import Arrays, AttentionShape, BufferSpec, DraftSpec, HasSpec, TargetSpec
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import MAX_PATH
from pallas_kernels.batch_invariant import round_up

MAX_DEPTH = MAX_PATH - 1
MAX_HEADROOM = MAX_PATH
"""The largest `Plan.headroom`, since neither a path nor a draft's block may be longer."""
MAX_NODES = 1024
MAX_BATCH = 4096
MAX_CONTEXT = 2**21

DEFAULT_NODES = 32
DEFAULT_TOPK = 4
CPU_DEPTH = 3
"""The depth of the default chain on a CPU. It is short because each verified row costs time."""


@dataclasses.dataclass(frozen=True)
class Tree:
    """The static shape of a round's proposal.

    Attributes:
        depth: The most draft tokens that a round can accept. The default is the draft's own.
        topk: The most children of one node. With 1, the proposal is a chain.
        nodes: The number of rows that the target verifies, the anchor included. The default is
            `depth + 1` for a chain, and up to 32 for a tree.
    """

    depth: int | None = None
    topk: int = 1
    nodes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "topk", whole_number("topk", self.topk, 1, MAX_NODES))
        if self.depth is not None:  # the upper limit depends on the draft, so `Plan` checks it
            object.__setattr__(self, "depth", whole_number("depth", self.depth, 0))
        if self.nodes is not None:
            object.__setattr__(self, "nodes", whole_number("nodes", self.nodes, 1, MAX_NODES))


class Size(NamedTuple):
    """One of the plan's named sizes, with the formula that a printed plan shows for it."""

    value: int
    formula: str


class Buffer(NamedTuple):
    """One planned array: a `BufferSpec` whose axes have been resolved to numbers."""

    shape: tuple[int, ...]
    dtype: str
    formula: str
    batch_axis: int | None
    head_axis: int | None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def row_bytes(self) -> int:
        """The bytes of one sequence, slot, page or snapshot."""
        assert self.batch_axis is not None
        return self.bytes // self.shape[self.batch_axis]


_LOOP = (
    BufferSpec("tokens", ("batch", "capacity"), "int32"),
    BufferSpec("logprobs", ("batch", "capacity"), "float32"),
    BufferSpec("drafted", ("batch", "capacity"), "bool"),
    BufferSpec("prompt_lengths", ("batch",), "int32"),
    BufferSpec("lengths", ("batch",), "int32"),
    BufferSpec("budgets", ("batch",), "int32"),
    BufferSpec("stopped", ("batch",), "bool"),
    BufferSpec("failed", ("batch",), "bool"),
    BufferSpec("stop_mask", ("vocab",), "bool"),
    BufferSpec("rounds", ("batch",), "int32"),
    BufferSpec("malformed", ("batch",), "int32"),
    BufferSpec("accepted_at", ("batch", "depth"), "int32"),
    BufferSpec("traced_tokens", ("batch", "traced_rounds", "nodes"), "int32"),
    BufferSpec("traced_parents", ("batch", "traced_rounds", "nodes"), "int32"),
    BufferSpec("traced_accepted", ("batch", "traced_rounds"), "int32"),
)


_SAMPLER = (
    BufferSpec("seeds", ("batch",), "uint32"),
    BufferSpec("counts", ("batch", "vocab"), "int32"),
    BufferSpec("in_prompt", ("batch", "vocab"), "bool"),
    BufferSpec("bias", ("batch", "vocab"), "float32"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The static shapes of one decoding program. `make_plan` creates it.

    A plan is hashable, and prints as a table. The constructor raises `PlanError` for unsafe
    settings, so `dataclasses.replace` cannot make an unsafe plan either.
    """

    target: TargetSpec
    draft: DraftSpec | None
    depth: int
    topk: int
    nodes: int
    batch: int
    max_context: int
    chunk: int
    """The number of tokens in one prefill chunk."""
    trace: bool
    kernels: Kernels
    weight_bytes: int = dataclasses.field(compare=False)
    """The bytes that the target's and the draft's weights take on each device."""
    is_local: bool = False
    """Whether this is one device's shard of a plan on a mesh. On a mesh, drafts get such a plan."""
    cache: CachePlan | None = None
    """The paged KV cache that the rounds run on, or None for a dense cache of their own."""
    paused: bool = False
    """Whether the target decodes plainly, while the draft only keeps its state up to date."""
    constrained: bool = False
    """Whether the rounds follow the constraints that the paged cache holds."""

    def __post_init__(self) -> None:
        shard_size("the batch", whole_number("batch", self.batch, 1, MAX_BATCH), self.mesh, DATA)
        _check_context(self.max_context, self.target, self.draft)
        if self.draft is not None:
            check_pair(self.target, self.draft)
        if self.draft is not None and not self.paused:
            _check_depth(self.depth, self.draft)
            _check_width(self.depth, self.topk, self.nodes, self.draft)
        elif (self.depth, self.topk, self.nodes) != (0, 1, 1):
            raise PlanError(
                f"{self.tree} needs a draft, but draft=None. Pass a draft, or leave out the tree."
            )
        if self.cache is not None:
            batch = self.batch // axis_size(self.mesh, DATA)
            self.cache.check_round(self.tree, batch, self.max_context, self.headroom, self.chunk)
        if self.constrained and not (self.cache and self.cache.automata):
            raise PlanError(
                "A constrained round needs a cache with room for automata. Plan it with some."
            )

    @property
    def headroom(self) -> int:
        """The positions beyond `max_context` that one round may touch.

        A commit writes a whole path, and the draft may look further ahead than a path is long.
        """
        if self.paused:
            return self.drafting.headroom
        return max(self._path, (self.draft and self.draft.block_size) or self.depth)

    @property
    def _path(self) -> int:
        return min(self.depth, self.nodes - 1) + 1

    @functools.cached_property
    def drafting(self) -> "Plan":
        """The plan that the draft gets. A paused draft proposes one token, which is never verified."""
        return dataclasses.replace(self, depth=1, nodes=2, paused=False) if self.paused else self

    @functools.cached_property
    def sizes(self) -> Mapping[str, Size]:
        """Every named size, with its formula. A `BufferSpec` can use these names as axes.

        The less obvious ones are:
            path: The most tokens that one round can commit.
            draft_rows: The rows of one forward pass of the draft, for each sequence.
            frontier: The most nodes that the tree search expands at one level.
            candidates: The nodes that the search scores, from which it keeps `proposals`.
            tree_scratch: The rows of records that a stepwise draft holds while its tree grows.
            headroom: The positions beyond `max_context` that a round may touch.
            capacity: The length of the token buffer and of a full KV cache.
        """
        block = self.draft.block_size if self.draft else None
        stepwise = bool(self.draft and self.draft.stepwise)
        if block is not None:
            draft_rows = Size(block, "block_size, whatever the depth")
        elif stepwise:
            draft_rows = Size(max(self.topk, 2), "max(topk, 2)")
        else:
            draft_rows = Size(0, "no draft model")
        scratch = Size(0, "no stepwise draft")
        if stepwise:
            scratch = Size(self.depth * draft_rows.value, "depth * draft_rows")
        frontier = Size(self.topk, "topk")
        if not stepwise and self.topk > 1:
            widest = min(self.nodes - 1, self.topk ** (self.depth - 1))
            frontier = Size(widest, "min(proposals, topk ** (depth - 1))")
        headroom = Size(self.headroom, "max(path, block_size)" if block else "max(path, depth)")
        if self.cache is not None:
            headroom = Size(self.cache.headroom, "the cache's, for its largest round")
        capacity = round_up(self.max_context + headroom.value, self.chunk)
        traced = self.trace and self.cache is None  # an engine's trace goes to its log
        nodes_formula = "verify rows: depth + 1" if self.topk == 1 else "verify rows"
        sizes = {
            "batch": Size(self.batch, "given"),
            "max_context": Size(self.max_context, "given"),
            "depth": Size(self.depth, "given"),
            "topk": Size(self.topk, "given"),
            "nodes": Size(self.nodes, nodes_formula),
            "proposals": Size(self.nodes - 1, "nodes - 1"),
            "path": Size(self._path, "min(depth, nodes - 1) + 1"),
            "draft_rows": draft_rows,
            "frontier": frontier,
            "candidates": Size(self.depth * frontier.value * self.topk, "depth * frontier * topk"),
            "tree_scratch": scratch,
            "headroom": headroom,
            "chunk": Size(self.chunk, "prefill rows, fixed for the device"),
            "capacity": Size(capacity, "max_context + headroom, in whole chunks"),
            "features": Size(len(self.taps) * self.target.hidden_size, "taps * hidden_size"),
            "vocab": Size(self.target.vocab_size, "the target's"),
            "traced_rounds": Size(self.max_context * traced, "max_context if the state is traced"),
        }
        if self.cache is not None:
            paged = self.cache.sizes(axis_size(self.mesh, DATA), capacity, self.target)
            sizes |= {name: Size(*size) for name, size in paged.items()}
        return sizes

    @functools.cached_property
    def buffers(self) -> Mapping[str, Buffer]:
        """Every planned array, keyed by `group.name`.

        The groups `loop`, `sampler`, `target` and `draft` make up the `State`. The other groups are
        temporaries, which the plan counts towards the memory limit.
        """
        target, draft = self.target, self.draft
        draft_scratch = self._attention_scratch(draft.attention if draft else None, "draft_rows")
        draft_scratch += draft.scratch if draft else ()
        groups: Mapping[str, tuple[BufferSpec, ...]] = {
            "loop": _LOOP,
            "sampler": _SAMPLER,
            "target": target.cache,
            "draft": draft.state if draft else (),
            "records": tuple(spec.with_rows("nodes") for spec in target.records),
            "round": (*self._round_buffers(), *self._attention_scratch(target.attention, "nodes")),
            "draft_scratch": tuple(draft_scratch),
            "prefill": (BufferSpec("features", ("chunk", "features"), target.dtype),),
        }
        if self.cache is not None:
            groups = self.cache.buffer_groups(groups, target, self.size, self.trace)
        named = {f"{group}.{spec.name}": spec for group, specs in groups.items() for spec in specs}
        # Every buffer that the draft sizes has "draft" in its name, and follows the draft's own plan.
        return {n: (self.drafting if "draft" in n else self)._resolve(x) for n, x in named.items()}

    def _round_buffers(self) -> tuple[BufferSpec, ...]:
        """List the large temporaries of a round. Unused logits get a vocabulary axis of 0."""
        hidden, dtype, draft = self.target.hidden_size, self.target.dtype, self.draft

        def logits(name: str, rows: str, used: object = True) -> BufferSpec:
            return BufferSpec(name, ("batch", rows, "vocab" if used else 0), "float32")

        return (
            BufferSpec("draft_hidden", ("batch", "draft_rows", hidden), dtype),
            logits("block_logits", "depth", draft and draft.block_size),
            logits("draft_logits", "frontier", draft),
            BufferSpec("candidates", ("batch", "candidates"), "float32"),
            logits("noise", "path"),
            BufferSpec("proposals", ("batch", "proposals"), "int32"),
            logits("proposal_logits", "proposals", self.topk == 1),
            BufferSpec("paths", ("batch", "nodes", "path"), "int32"),
            BufferSpec("features", ("batch", "nodes", "features"), dtype),
            logits("logits", "nodes"),
            *(self.target.scratch if draft else ()),
        )

    def _attention_scratch(self, heads: AttentionShape | None, rows: str) -> list[BufferSpec]:
        """List attention's temporaries on one device, with the shapes that the backend reports."""
        if heads is None:
            return []
        heads = heads._replace(kv_heads=heads.kv_heads // axis_size(self.target.mesh, MODEL))
        sizes = map(self.size, (rows, "path", "capacity"))
        local_batch = self.batch // axis_size(self.mesh, DATA)
        arrays = self.kernels.attention_scratch(local_batch, *sizes, *heads)
        return [
            BufferSpec(f"attention_{name}", x.shape, x.dtype.name) for name, x in arrays.items()
        ]

    def _resolve(self, spec: BufferSpec) -> Buffer:
        """Turn a spec's named axes into numbers. A local plan gets only its shard of the heads."""
        shape = [self.size(axis) if isinstance(axis, str) else axis for axis in spec.axes]
        if self.is_local and (axis := spec.head_axis) is not None:
            shape[axis] = shard_size(f"axis {axis} of {spec.name}", shape[axis], self.target.mesh)
        batch_axis = next(
            (i for i, x in enumerate(spec.axes) if str(x).startswith(DATA_AXES)), None
        )
        dtype, formula = jnp.dtype(spec.dtype).name, " * ".join(map(str, spec.axes))
        return Buffer(tuple(shape), dtype, formula, batch_axis, spec.head_axis)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the arrays are sharded over. None for one device or a local plan."""
        return None if self.is_local else self.target.mesh

    @functools.cached_property
    def local(self) -> "Plan":
        """The plan for one device's shard of the batch and heads, or `self` without a mesh."""
        if self.mesh is None:
            return self
        batch, kernels = self.batch // self.mesh.shape[DATA], tensor_parallel(self.kernels)
        return dataclasses.replace(self, batch=batch, kernels=kernels, is_local=True)

    def size(self, name: str) -> int:
        if name not in self.sizes:
            raise PlanError(f"The plan has no size {name!r}. Use one of: {', '.join(self.sizes)}.")
        return self.sizes[name].value

    @property
    def proposals(self) -> int:
        return self.size("proposals")

    @property
    def tree(self) -> Tree:
        return Tree(self.depth, self.topk, self.nodes)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.draft.taps if self.draft else ()

    @property
    def backend(self) -> str:
        """The name of the chosen kernels: `"pallas"` for Hopper's, `"portable"` or `"xla"`."""
        return self.kernels.name

    @property
    def buffer_bytes(self) -> int:
        """The bytes that the planned buffers take on each device."""
        return sum(buffer.bytes for buffer in self.local.buffers.values())

    def group(self, group: str) -> dict[str, Buffer]:
        """Return the buffers of one group, keyed by their names without the group's prefix."""
        return dict(self._groups.get(group, {}))

    @functools.cached_property
    def _groups(self) -> dict[str, dict[str, Buffer]]:
        groups: dict[str, dict[str, Buffer]] = {}
        for full_name, buffer in self.buffers.items():
            group, _, name = full_name.partition(".")
            groups.setdefault(group, {})[name] = buffer
        return groups

    def allocate(self, group: str) -> Arrays:
        """Allocate each buffer of a group, filled with zeros."""
        return {name: jnp.zeros(b.shape, b.dtype) for name, b in self.group(group).items()}

    def check(self, name: str, array: Any) -> None:
        """Raise `PlanError` unless `array` has exactly the shape and dtype of buffer `name`."""
        buffer = self.buffers[name]
        found = type(array).__name__
        if hasattr(array, "shape") and hasattr(array, "dtype"):
            found = f"{array.dtype}{list(array.shape)}"
        if found != (wanted := f"{buffer.dtype}{list(buffer.shape)}"):
            raise PlanError(
                f"{name} is {found}, but the plan for {self.tree} needs {wanted} "
                f"({buffer.formula}). Size it from this plan; `prefill` does so for a whole state."
            )

    def check_group(self, group: str, arrays: Arrays) -> None:
        """Raise `PlanError` unless `arrays` matches the group in names, shapes and dtypes."""
        wanted = sorted(self.group(group))
        found = sorted(arrays) if isinstance(arrays, Mapping) else type(arrays).__name__
        if found != wanted:
            raise PlanError(
                f"The {group} arrays are {found}, but the plan has {wanted}. Keep a dict with "
                "exactly the buffers that the spec declares."
            )
        for name, array in arrays.items():
            self.check(f"{group}.{name}", array)

    def check_models(self, target: HasSpec[TargetSpec], draft: HasSpec[DraftSpec] | None) -> None:
        """Raise `PlanError` unless the models have the specs that the plan was made for."""
        check_model_types(target, draft)
        draft_spec = None if draft is None else draft.spec
        specs = {"target": (target.spec, self.target), "draft": (draft_spec, self.draft)}
        for role, (given, planned) in specs.items():
            if given != planned:
                raise PlanError(
                    f"This {role} is not the plan's: {_differences(given, planned)}. "
                    "Call make_plan with the models that you decode with."
                )

    def check_origin(self, origin: "Plan") -> None:
        """Raise `PlanError` if a state's plan, `origin`, is not this one, even if shapes agree."""
        if origin != self:
            raise PlanError(
                f"The state was planned for {origin.nodes} verify rows and {origin.tree}, and this "
                f"plan differs: {_differences(self, origin)}. Pass the state's own plan "
                "(state.plan), or run prefill with this one."
            )

    def __repr__(self) -> str:
        return plan_text(self._title(), self.sizes, self.buffers, self._totals())

    def _repr_html_(self) -> str:
        return plan_html(self._title(), self.sizes, self.buffers, self._totals())

    def _title(self) -> str:
        draft = "plain decoding"
        if self.draft:
            block = f" (block_size={self.draft.block_size}, {self.draft.layout})"
            draft = f"{self.draft.name}{block if self.draft.block_size else ''}, {self.tree}"
        title = f"Plan for {draft}, on the {self.backend} backend"
        if self.backend != "xla" and self.target.without_kernel:
            title += f", with {' and '.join(self.target.without_kernel)} in XLA"
        return title

    def _totals(self) -> str:
        totals = (self.buffer_bytes, self.weight_bytes, self.buffer_bytes + self.weight_bytes)
        each = f", on each device of the mesh {dict(self.mesh.shape)}" if self.mesh else ""
        return "buffers {} + weights {} = {}".format(*map(format_bytes, totals)) + each


def _differences(given: Any, planned: Any) -> str:
    """Describe how two specs or two plans differ, for an error message."""
    if given is None or planned is None:
        return f"{given and given.name} given, {planned and planned.name} planned"
    notes = []
    for field in dataclasses.fields(given):
        a, b = getattr(given, field.name), getattr(planned, field.name)
        if field.compare and a != b:
            brief = isinstance(a, int | str | Kernels) or field.name == "taps"
            notes.append(f"{field.name} is {a}, not {b}" if brief else f"another {field.name}")
    return "; ".join(notes)


def check_model_types(target: object, draft: object) -> None:
    """Raise `PlanError` unless `target` and `draft` are loaded models, not names or paths.

    This also refuses JAX's 64-bit mode, which would make arrays wider than their planned dtypes.
    """
    if jax.dtypes.canonicalize_dtype(int) == jnp.int64:
        raise PlanError(
            "jax_enable_x64 is on, but the plan's arrays are 32-bit. Call jaxspec inside "
            "`with jax.enable_x64(False):`."
        )
    if not isinstance(getattr(target, "spec", None), TargetSpec):
        raise PlanError(
            f"target={target!r:.60} is not a target. Pass what load_target returned, or a CustomTarget."
        )
    if draft is not None and not isinstance(getattr(draft, "spec", None), DraftSpec):
        raise PlanError(
            f"draft={draft!r:.60} is not a draft. Pass load_draft(source, target), or None."
        )


def _check_context(max_context: int, target: TargetSpec, draft: DraftSpec | None) -> None:
    whole_number("max_context", max_context, 1, MAX_CONTEXT)
    for role, limit in (("target", target.max_context), ("draft", draft and draft.max_context)):
        if limit and max_context > limit:
            raise PlanError(
                f"max_context={max_context} is beyond the {role}'s limit of {limit} positions. "
                f"Pass max_context={limit} or less.{target.advice_beyond(limit)}"
            )


def check_pair(target: TargetSpec, draft: DraftSpec) -> None:
    """Raise `PlanError` if the draft does not fit the target, or has invalid block settings."""
    if draft.target is not None and draft.target != target:
        raise PlanError(
            f"The {draft.name} draft was loaded for another target: "
            f"{_differences(target, draft.target)}. Load it with load_draft(source, target)."
        )
    if not all(0 <= tap <= target.layers for tap in draft.taps):
        raise PlanError(
            f"The {draft.name} draft taps {draft.taps}, but the target's taps run from 0 to "
            f"{target.layers}. Use a draft made for this target."
        )
    if draft.block_size is not None:
        whole_number("block_size", draft.block_size, 1, MAX_PATH)
        if draft.layout not in ("in-place", "next-token"):
            raise PlanError(
                f"The {draft.name} draft has a block_size but layout={draft.layout!r}. "
                "Set the layout to 'in-place' or 'next-token'."
            )


def largest_depth(block_size: int, layout: str | None) -> int:
    """Return the most tokens that a block draft can propose.

    In the in-place layout, row 0 holds the anchor and predicts nothing.
    """
    return block_size - (layout == "in-place")


def _check_depth(depth: int, draft: DraftSpec) -> None:
    limit, reason = MAX_DEPTH, f"jaxspec verifies at most {MAX_DEPTH} draft tokens in a row"
    if draft.block_size is not None:
        proposed = largest_depth(draft.block_size, draft.layout)
        if proposed <= limit:
            limit = proposed
            block = f"block_size={draft.block_size} and the {draft.layout} layout"
            reason = f"a {draft.name} draft with {block} proposes at most {limit} tokens"
    if depth > limit:
        raise PlanError(f"depth={depth} is out of bounds: {reason}. Pass depth={limit} or less.")
    if depth < 1:
        raise PlanError(
            f"depth={depth} proposes nothing. Pass a depth from 1 to {limit}, or draft=None for "
            "plain decoding."
        )


def _max_nodes(depth: int, topk: int, draft: DraftSpec) -> int:
    """Return the size of the largest tree that the draft's search can build, with the anchor."""
    if draft.stepwise:  # such a draft expands only `topk` nodes of each level
        return 1 + topk + (depth - 1) * topk**2
    return sum(topk**level for level in range(min(depth, MAX_DEPTH) + 1))


def _check_width(depth: int, topk: int, nodes: int, draft: DraftSpec) -> None:
    """Raise `PlanError` unless the draft can build a tree with this `topk` and `nodes`."""
    if whole_number("topk", topk, 1, MAX_NODES) > draft.max_topk:
        raise PlanError(
            f"topk={topk} is out of bounds: the {draft.name} draft gives a node at most "
            f"{draft.max_topk} candidate(s). Pass topk={min(draft.max_topk, MAX_NODES)} or less."
        )
    if topk == 1 and nodes != depth + 1:
        raise PlanError(
            f"nodes={nodes} does not fit a chain of depth {depth}, which verifies depth + 1 = "
            f"{depth + 1} rows. Leave out nodes, or pass a topk above 1."
        )
    if whole_number("nodes", nodes, 2, MAX_NODES) > (most := _max_nodes(depth, topk, draft)):
        raise PlanError(
            f"nodes={nodes} is out of bounds: a tree of depth={depth} and topk={topk} holds at "
            f"most {most} nodes, the anchor included. Pass nodes={most} or less."
        )


def default_tree(draft: DraftSpec | None, batch: int, chain: bool = False) -> Tree:
    """Choose a tree that suits the device and the batch size. `chain` rules out branching.

    Extra verified rows are nearly free only for a single sequence on an accelerator, so every other
    case gets a chain.
    """
    if draft is None:
        return Tree()
    if devices.on_cpu():
        return Tree(min(draft.default_depth, CPU_DEPTH))
    return Tree(topk=1 if chain or batch != 1 else min(draft.max_topk, DEFAULT_TOPK))


def _fill_tree(tree: Tree, draft: DraftSpec | None) -> tuple[int, int, int]:
    """Return the tree's depth, top-k and node count, with defaults for those that are unset."""
    if not isinstance(tree, Tree):
        raise PlanError(f"tree={tree!r} is not a Tree. Pass, for example, Tree(depth=4).")
    depth = min(draft.default_depth, MAX_DEPTH) if draft else 0
    depth = depth if tree.depth is None else tree.depth
    nodes = depth + 1
    if draft and tree.topk > 1:
        nodes = min(_max_nodes(depth, tree.topk, draft), DEFAULT_NODES)
    return depth, tree.topk, tree.nodes or nodes


def with_tree(plan: Plan, batch: int, tree: Tree) -> Plan:
    """Return the plan of another round on the same cache."""
    depth, topk, nodes = _fill_tree(tree, plan.draft)
    return dataclasses.replace(plan, batch=batch, depth=depth, topk=topk, nodes=nodes)


def make_plan(
    target: HasSpec[TargetSpec],
    draft: HasSpec[DraftSpec] | None = None,
    tree: Tree | None = None,
    *,
    batch: int,
    max_context: int,
    backend: str | Kernels = "auto",
    trace: bool = False,
    memory_limit: float | None = None,
) -> Plan:
    """Derive every shape of a decoding program, or refuse it with a `PlanError`.

    Only the models' shapes are read, so this works under `jax.jit` and on abstract weights.

    Args:
        target: The model whose output is wanted.
        draft: The draft, or None for plain decoding.
        tree: The shape of each round's proposal. The default suits the device.
        batch: The number of sequences. On a mesh, it must be a multiple of the `"data"` axis.
        max_context: The most tokens, prompt and output together, that a sequence may reach.
        backend: The kernels to use. `"pallas"` takes the set of kernels that suits the GPU, and
            `"portable"` the set that runs on any GPU from Ampere on. Both raise if they cannot
            run. `"auto"` is `"pallas"` where that can run, and `"xla"` elsewhere.
        trace: Whether the state records every round's tree.
        memory_limit: The most bytes that the weights and buffers may take on each device. The
            default is the device's memory.

    Example:
        >>> print(make_plan(target, draft, Tree(depth=6), batch=4, max_context=2048))
    """
    check_model_types(target, draft)
    plan = derive_plan(
        target, draft, tree, batch, max_context, backend, trace, device_bytes((target, draft))
    )
    limit = devices.memory_bytes() if memory_limit is None else memory_limit
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
        raise PlanError(f"memory_limit={limit!r} is out of bounds. Pass a number of bytes above 0.")
    check_memory(plan, limit)
    return plan


def derive_plan(
    target: HasSpec[TargetSpec],
    draft: HasSpec[DraftSpec] | None,
    tree: Tree | None,
    batch: int,
    max_context: int,
    backend: str | Kernels,
    trace: bool,
    weight_bytes: int,
) -> Plan:
    """Do what `make_plan` does, but leave `check_model_types` and `check_memory` to the caller."""
    draft_spec = None if draft is None else draft.spec
    batch = whole_number("batch", batch, 1, MAX_BATCH)
    if tree is None:
        tree = default_tree(draft_spec, shard_size("the batch", batch, target.spec.mesh, DATA))
    depth, topk, nodes = _fill_tree(tree, draft_spec)
    return Plan(
        target=target.spec,
        draft=draft_spec,
        depth=depth,
        topk=topk,
        nodes=nodes,
        batch=batch,
        max_context=whole_number("max_context", max_context, 1, MAX_CONTEXT),
        chunk=devices.prefill_chunk(),
        trace=bool(trace),
        kernels=choose_kernels(backend, target.spec, draft_spec),
        weight_bytes=weight_bytes,
    )


def check_memory(plan: Plan, limit: float, others: int = 0) -> None:
    """Raise `PlanError` unless the plan fits in `limit` bytes of a device, beside `others` bytes."""
    if plan.weight_bytes + plan.buffer_bytes + others > limit:
        name, largest = max(plan.local.buffers.items(), key=lambda item: item[1].bytes)
        beside = f", your other arrays about {format_bytes(others)}" if others else ""
        raise PlanError(
            f"The plan does not fit in {format_bytes(limit)} of device memory: the weights take "
            f"{format_bytes(plan.weight_bytes)}{beside} and the buffers {format_bytes(plan.buffer_bytes)}, "
            f"of which {name} ({largest.formula}) takes {format_bytes(largest.bytes)}. Lower "
            f"batch={plan.batch}, nodes={plan.nodes} or max_context={plan.max_context} (in generate, "
            "pass a smaller batch or max_new_tokens; in an Engine, fewer cache_tokens)."
        )
