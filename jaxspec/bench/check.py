"""`jaxspec check`: a test that speculation and batching leave the output bit-identical."""

import dataclasses
import importlib.metadata
from collections.abc import Sequence

import jax
import numpy as np

from jaxspec.bench.timing import mean_accepted_length
from jaxspec.decoding.inputs import prompt_arrays
from jaxspec.decoding.prefill import run_prompts
from jaxspec.engine.calls import Call
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request
from jaxspec.errors import PlanError, whole_number
from jaxspec.plan import Plan, Tree
from jaxspec.protocols import Target
from jaxspec.runtime import xla_options
from jaxspec.runtime.backends import device_kernels
from jaxspec.runtime.devices import default_device, on_hopper
from jaxspec.runtime.first_use import check_obstacle
from pallas_kernels import Kernels
from pallas_kernels.self_check import Finding, check_kernels


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """Where a prompt's speculative output first differs from its plain output.

    Positions count from the first new token.
    """

    prompt: int
    position: int
    """The first position whose token or log-probability differs."""
    token_position: int | None
    """The first position whose token differs, or None if only log-probabilities do."""
    top_two_gap: float
    """The gap between the top two raw logits at `token_position`, or else at `position`.

    The logits come from a separate prefill of the plain output up to that position.
    """


@dataclasses.dataclass(frozen=True)
class Check:
    """The result of `check`."""

    backend: str
    tree: Tree
    prompts: int
    tokens: int
    """The number of tokens that were compared."""
    accepted_length: float
    mismatches: list[Mismatch]
    errors: list[int]
    """The prompts whose logits turned non-finite, and so could not be compared to the end."""
    kernels: list[Finding]
    """How each kernel compares with its reference. On XLA, it is empty unless the GPU's kernels failed."""
    environment: str
    """The versions and the device, for a bug report."""

    @property
    def passed(self) -> bool:
        return not self.mismatches and not self.errors and all(x.passed for x in self.kernels)


def next_logits(plan: Plan, target: Target, ids: list[int]) -> np.ndarray:
    """The target's next-token logits after `ids`. `plan` must have no draft and a batch of 1."""
    logits, _, _ = xla_options.jit(run_prompts)(
        plan, target, None, *prompt_arrays(plan, [ids], [len(ids)])
    )
    return np.asarray(logits[0])


def _first_difference(a: Sequence[object], b: Sequence[object]) -> int | None:
    shorter = None if len(a) == len(b) else min(len(a), len(b))
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), shorter)


def _compare(
    plan: Plan, target: Target, index: int, ids: list[int], plain: Completion, other: Completion
) -> Mismatch | None:
    """Find where two completions of the prompt `ids` first differ, if they do."""
    pairs = [list(zip(c.tokens, c.logprobs, strict=True)) for c in (plain, other)]
    position = _first_difference(*pairs)
    if position is None:
        return None
    token = _first_difference(plain.tokens, other.tokens)
    prefix = ids + plain.tokens[: position if token is None else token]
    second, best = np.sort(next_logits(plan, target, prefix))[-2:]
    return Mismatch(index, position, token, float(best - second))


def _environment() -> str:
    try:
        version = importlib.metadata.version("jaxspec-decoding")
    except importlib.metadata.PackageNotFoundError:
        # `python -m jaxspec` also runs in a bare checkout.
        version = "(not installed)"
    device = default_device()
    capability = getattr(device, "compute_capability", None)
    details = f" (compute capability {capability})" if capability else ""
    return f"jaxspec {version}, jax {jax.__version__}, {device.device_kind}{details}"


def _kernel_findings(backend: str | Kernels, plan: Plan) -> list[Finding]:
    """Check the plan's kernels, or those whose failure made `"auto"` take XLA."""
    if plan.backend != "xla":
        return check_kernels(plan.kernels)
    kernels = device_kernels() if backend == "auto" and not on_hopper() else None
    return check_kernels(kernels) if kernels and check_obstacle(kernels) else []


def check(request: Request, tree: Tree | None = None, batch: int = 4) -> Check:
    """Compare speculative decoding with plain decoding, bit for bit.

    Each prompt is decoded alone with no draft, and then with the draft in batches of `batch`. Both
    the tokens and their log-probabilities must be equal. The backend's kernels are then checked one by one.
    """
    if request.sampling is not None and request.sampling.rule == "rejection":
        raise PlanError("The rejection rule does not keep the tokens. Check with rule='shared'.")
    whole_number("max_new_tokens", request.max_new_tokens, 1)
    ids, undrafted = request.prompts, request.replace(draft=None)
    plan = request.plan(min(whole_number("batch", batch, 1), len(ids)), tree)
    solo = undrafted.plan(1)
    seeded = zip(ids, request.seeds(), strict=True)
    plain = [Call.of(undrafted.replace(prompts=[x], seed=n), solo).run()[0] for x, n in seeded]
    drafted = Call.of(request, plan).run()
    rows = enumerate(zip(ids, plain, drafted, strict=True))
    mismatches = [_compare(solo, request.target, index, *row) for index, row in rows]
    return Check(
        backend=plan.backend,
        tree=plan.tree,
        prompts=len(ids),
        tokens=sum(len(c.tokens) for c in plain),
        accepted_length=mean_accepted_length(drafted),
        mismatches=[mismatch for mismatch in mismatches if mismatch],
        errors=[index for index, c in enumerate(plain) if c.finish_reason == "error"],
        kernels=_kernel_findings(request.backend, plan),
        environment=_environment(),
    )
