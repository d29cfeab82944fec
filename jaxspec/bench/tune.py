"""`tune`, which searches for the tree that decodes fastest on the user's own device."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxspec.bench.timing import time_plan, timed_plan
from jaxspec.engine.request import Request, prompt_ids
from jaxspec.errors import PlanError, whole_number
from jaxspec.plan import DEFAULT_TOPK, MAX_NODES, Tree
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.records import Prompt
from pallas_kernels import Kernels

MIN_SPEEDUP = 1.01
"""The speed-up that a tree needs for the search to move to it. A smaller gain is noise."""


def tune(
    target: Target,
    draft: Draft,
    prompts: str | Sequence[Prompt],
    *,
    batch: int | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = 128,
    trials: int = 16,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    progress: bool = True,
) -> Tree | None:
    """Find the fastest tree by timing candidates on the prompts.

    The search starts from the device's default tree, and changes `depth`, `nodes` or `topk` for as
    long as that helps. Each trial compiles a program.

    Args:
        target: A model from `load_target`.
        draft: A draft from `load_draft` or `train_draft`.
        prompts: A few prompts that resemble your workload, since acceptance depends on the text.
        batch: The number of sequences that you will decode at once. The default is one for each
            data-parallel replica, so 1 without a mesh.
        sampling: As for `generate`.
        max_new_tokens: The maximum number of new tokens for each prompt in a trial.
        trials: The maximum number of trees to try.
        chat_template: As for `generate`.
        template_variables: As for `generate`.
        backend: As for `make_plan`.
        progress: Whether to print each trial's figures on standard error.

    Returns:
        The fastest tree. If plain decoding is faster still, `tune` warns and returns None.

    Example:
        >>> tree = tune(target, draft, prompts)
        >>> generate(target, prompts, draft=draft if tree else None, tree=tree)
    """
    trials = whole_number("trials", trials, 1)
    ids = prompt_ids(target, draft, prompts, chat_template, template_variables)
    if draft is None:
        raise PlanError("draft=None has no tree to try. Pass one from load_draft.")
    request = Request(target, draft, ids, max_new_tokens, sampling, backend)

    def allowed(tree: Tree) -> bool:
        try:
            return timed_plan(request, batch, tree).tree == tree
        except PlanError:  # the draft, the acceptance rule or the memory rules this tree out
            return False

    def speed(tree: Tree | None) -> float:
        timed = request if tree else request.replace(draft=None)
        result = time_plan(timed, plan := timed_plan(timed, batch, tree))
        if progress:
            print(
                f"{tree or 'Plain decoding'}: {result.accepted_length:.2f} tokens in "
                f"{result.round_ms:.2f} ms, or {plan.batch * result.speed:,.1f} a second",
                file=sys.stderr,
            )
        return result.speed

    start = timed_plan(request, batch).tree
    plain = speed(None)
    best, fastest = climb(start, speed, allowed, trials)
    if fastest > plain:
        return best
    warnings.warn(
        f"Plain decoding is faster here: the best tree, {best}, runs at {fastest / plain:.2f} times its "
        "speed. Pass draft=None.",
        stacklevel=2,
    )
    return None


def _trees(shapes: list[tuple[int, int, int]]) -> Iterator[Tree]:
    """Yield a `Tree` for each `(depth, topk, nodes)` that is within bounds."""
    for depth, topk, nodes in shapes:
        if min(depth, nodes) >= 1 and max(topk, nodes) <= MAX_NODES:
            yield Tree(depth, topk, depth + 1 if topk == 1 else nodes)


def _moves(tree: Tree) -> dict[str, list[tuple[int, int, int]]]:
    """The moves that the search can make from `tree`, by name.

    Each move lists candidates as `(depth, topk, nodes)`, and the first that is allowed is tried.
    """
    depth, topk, nodes = tree.depth or 0, tree.topk, tree.nodes or 0
    stride = max(1, depth // 4)
    moves = {
        "deeper": [(depth + s, topk, nodes) for s in (stride, 1) if topk == 1 or depth + s < nodes],
        "shallower": [(depth - stride, topk, nodes // fewer) for fewer in (1, 2, 4, 8)],
    }
    if topk == 1:
        more = 2 ** (depth + 1).bit_length()
        branched = [(depth, k, min(more, 1 + depth * k)) for k in (DEFAULT_TOPK, 2)]
        return moves | {"more nodes": branched}
    return moves | {
        "more nodes": [(depth, k, 2 * nodes) for k in (topk, 2 * topk)],
        "fewer nodes": [(min(depth, nodes // 2 - 1), topk, nodes // 2)],
        "larger": [(depth + 1, topk, 2 * nodes)],
        "wider": [(depth, 2 * topk, nodes)],
        "narrower": [(depth, topk // 2, nodes)],
        "chain": [(depth, 1, nodes)],
    }


def climb(
    start: Tree, speed: Callable[[Tree], float], allowed: Callable[[Tree], bool], trials: int
) -> tuple[Tree, float]:
    """Hill-climb from `start` over at most `trials` trees, and return the fastest with its speed.

    The search moves to the first neighbour that is faster by the factor `MIN_SPEEDUP`. A move that
    fails goes to the back of the queue.
    """
    speeds, here, failed_at = {start: speed(start)}, start, dict[str, int]()
    while len(speeds) < trials:
        moves = sorted(_moves(here).items(), key=lambda item: failed_at.get(item[0], 0))
        neighbours = ((move, next(filter(allowed, _trees(shapes)), here)) for move, shapes in moves)
        if not (untried := [(move, tree) for move, tree in neighbours if tree not in speeds]):
            break
        move, tree = untried[0]
        speeds[tree] = speed(tree)
        if speeds[tree] > MIN_SPEEDUP * speeds[here]:
            here = tree
        else:
            failed_at[move] = len(speeds)
    return max(speeds.items(), key=lambda item: item[1])
