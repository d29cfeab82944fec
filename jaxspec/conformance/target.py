"""`check_target`: tests of what decoding and training assume about a target."""

from typing import Any

import numpy as np

from jaxspec.conformance.common import check_members, check_models, prompt_lengths
from jaxspec.conformance.passes import Stages, expect, prefill, read, verify
from jaxspec.conformance.sums import check_sums
from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import no_ambient_mesh
from jaxspec.plan import Plan, make_plan
from jaxspec.protocols import Target
from jaxspec.runtime.backends import has_equal_bits
from jaxspec.specs import Arrays
from jaxspec.targets.custom import CustomTarget
from pallas_kernels import Kernels

_MEMBERS = ("stop_ids", "tokenizer", "embedding", "head", "logits", "read", "prefill", "verify")
_TREE = ((0,), (0, 1), (0, 2), (0, 1, 3), (0, 2, 4))
_PATH = list(_TREE[-1])
_STEPS = len(_PATH) + 1
_TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}
"""The most by which two passes may differ in a stage, as a fraction of the stage's norm."""
_MIXING = (
    "Let only run.attention pass information between rows, and do not sum, shift or normalise along "
    "the first axis."
)
_POSITIONS = "Take positions from run.positions, and never from a row's index."


@no_ambient_mesh()
def check_target(target: Target, *, backend: str | Kernels = "auto") -> None:
    """Test a target on this machine, and raise an error that names its first fault and the fix.

    The target runs on random tokens. Its results must fit its spec, be finite and be causal. A row
    must have the same bits alone, in a batch and in a tree. The taps must be in order, and the pass
    that training uses must agree with decoding.

    Args:
        target: A `CustomTarget`, or any other target that is on one device.
        backend: The kernels to test, as for `make_plan`.

    Raises:
        PlanError: The target has a fault.

    Example:
        >>> check_target(CustomTarget(model, max_context=1024))
    """
    context = check_models(target, None)
    check_members("target", target, (*_MEMBERS, "commit"))
    spec = target.spec
    expect("The embedding", target.embedding, spec.dtype, spec.vocab_size, spec.hidden_size)
    if isinstance(target, CustomTarget):
        expect("The LM head", target.head, spec.dtype, spec.vocab_size, spec.hidden_size)
        check_sums(target)
    lengths = prompt_lengths(context)
    plan, solo = (make_plan(target, batch=n, max_context=context, backend=backend) for n in (3, 1))
    size = (plan.batch, lengths.max() + _STEPS)
    texts = np.random.default_rng(0).integers(spec.vocab_size, size=size, dtype=np.int32)
    prompts = [text[:length] for text, length in zip(texts, lengths, strict=True)]
    following = np.take_along_axis(texts, lengths[:, None] + np.arange(_STEPS)[None], axis=1)

    prefilled, cache = prefill(plan, target, prompts)
    _check_finite("A prompt", prefilled[-1])
    _check_causal(plan, target, prompts, prefilled[0])
    steps = _decode(plan, target, cache, lengths, following)
    _check_finite("Decoding", steps)
    _check_neighbours(plan, target, cache, lengths, following[:, :1])
    _check_read(plan, target, texts, prefilled[-1], _at(steps, -1))
    _check_taps(plan, target, cache, lengths, following[:, :1], _at(steps, np.s_[:, :1]))
    if isinstance(target, CustomTarget):
        end = read(plan, target, texts[:1, :2], start=spec.max_context - 2)
        _check_finite(f"The end of max_context={spec.max_context}", end)

    for row, prompt in enumerate(prompts):
        own = np.s_[row : row + 1]
        alone = _decode(
            solo, target, prefill(solo, target, [prompt])[1], lengths[own], following[own]
        )
        _check_bits(plan, "alone and in a batch", alone, _at(steps, own))
    _check_tree(plan, target, cache, lengths, following, steps)


def _at(stages: Stages, index: Any) -> Stages:
    return [x[index] for x in stages]


def _other(plan: Plan, tokens: np.ndarray) -> np.ndarray:
    return (tokens + 1) % plan.target.vocab_size


def _first(flags: list[Any]) -> str | None:
    """Name the first stage whose flag is set, if there is one."""
    layers = [f"layer {index} (counting from 0)" for index in range(len(flags) - 3)]
    names = ["the embedding", *layers, "the final norm", "the LM head"]
    return next((name for name, flag in zip(names, flags, strict=True) if flag), None)


def _first_difference(a: Stages, b: Stages, tolerance: float = 0) -> str | None:
    def differs(x: np.ndarray, y: np.ndarray) -> bool:
        if not tolerance:
            return not np.array_equal(x, y)
        return not np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)

    return _first([differs(x, y) for x, y in zip(a, b, strict=True)])


def _decode(
    plan: Plan, target: Target, cache: Arrays, lengths: np.ndarray, tokens: np.ndarray
) -> Stages:
    """Run the tokens `[batch, steps]` one step at a time, as plain decoding does."""
    steps = []
    for step in range(tokens.shape[1]):
        stages, cache = verify(plan, target, cache, lengths + step, tokens[:, step : step + 1])
        steps.append(stages)
    return [np.concatenate(parts, axis=1) for parts in zip(*steps, strict=True)]


def _check_finite(what: str, stages: Stages) -> None:
    if where := _first([not np.isfinite(x).all() for x in stages]):
        raise PlanError(
            f"{what} gives NaN or infinity, first in {where}. Check the weights there, and that "
            "every Embed has a row for each id that it gets."
        )


def _check_causal(plan: Plan, target: Target, prompts: list[np.ndarray], first: Stages) -> None:
    kept = np.s_[: len(prompts[0]) // 2]
    changed = _other(plan, prompts[0])
    changed[kept] = prompts[0][kept]
    (stages,), _ = prefill(plan, target, [changed])
    if where := _first_difference(_at(stages, kept), _at(first, kept)):
        raise PlanError(
            f"The target is not causal: a token's result depends on later tokens, first in {where}. "
            + _MIXING
        )


def _check_neighbours(
    plan: Plan, target: Target, cache: Arrays, lengths: np.ndarray, tokens: np.ndarray
) -> None:
    """Check each sequence's result against a change in the tokens of all the others."""
    before, _ = verify(plan, target, cache, lengths, tokens)
    for row in range(plan.batch):
        changed = _other(plan, tokens)
        changed[row] = tokens[row]
        after, _ = verify(plan, target, cache, lengths, changed)
        if where := _first_difference(_at(after, row), _at(before, row)):
            raise PlanError(
                f"A sequence's result depends on the other sequences of its batch, first in {where}. "
                + _MIXING
            )


def _check_read(
    plan: Plan, target: Target, texts: np.ndarray, prefilled: Stages, decoded: Stages
) -> None:
    """Compare the last text's prefill and decoding with `read`, which sums in another order."""
    whole, length = read(plan, target, texts[-1:]), len(prefilled[0])
    for name, stages, rows in (
        ("decoding", decoded, np.s_[0, length:]),
        ("a prefill", prefilled, np.s_[0, :length]),
    ):
        if where := _first_difference(stages, _at(whole, rows), _TOLERANCE[plan.target.dtype]):
            raise PlanError(
                f"Reading a whole text, as training does, disagrees with {name} by more than "
                f"rounding, first in {where}. Compute the same function in every pass. {_POSITIONS}"
            )


def _check_taps(
    plan: Plan, target: Target, cache: Arrays, lengths: np.ndarray, tokens: np.ndarray, step: Stages
) -> None:
    order = "Return the hidden state before the first layer, and then the one after each layer."
    taps = step[:-2]
    without_text, _ = verify(plan, target, plan.allocate("target"), lengths, tokens)
    if not np.array_equal(without_text[0], taps[0]):
        raise PlanError(f"Tap 0 depends on earlier tokens, so it is not the embedding. {order}")
    for tap in range(1, len(taps)):
        if np.array_equal(taps[tap - 1], taps[tap]):
            raise PlanError(
                f"Taps {tap - 1} and {tap} are equal: a state is listed twice, or the layer between "
                f"them does nothing. {order}"
            )
    asked = (len(taps) - 1, 0)
    some, _ = verify(plan, target, cache, lengths, tokens, taps=asked)
    if _first_difference(some, [taps[-1], taps[0], *step[-2:]], _TOLERANCE[plan.target.dtype]):
        raise PlanError(
            f"With taps={asked}, the features are not those hidden states. Concatenate the states in "
            "the order of the taps."
        )
    _check_bits(plan, "with different taps", [*taps, *some[-2:]], step)


def _check_bits(plan: Plan, cases: str, a: Stages, b: Stages) -> None:
    if where := _first_difference(a, b, _TOLERANCE[plan.target.dtype]):
        raise PlanError(
            f"A token's result differs {cases} by more than rounding, first in {where}. "
            f"{_POSITIONS} {_MIXING}"
        )
    if where := _first_difference(a, b):
        advice = (
            "Put every activation, and every product that is then added, into nn.elementwise. Keep "
            "the values between the layers in float32."
            if has_equal_bits(plan.kernels)
            else "The XLA backend may not be batch-invariant on this device. Use a CPU, or bfloat16 and "
            "the Pallas kernels."
        )
        raise PlanError(f"A token's bits differ {cases}, first in {where}. {advice}")


def _check_tree(
    plan: Plan,
    target: Target,
    cache: Arrays,
    lengths: np.ndarray,
    tokens: np.ndarray,
    steps: Stages,
) -> None:
    """Run the first tokens as one path of a tree, and the last token after committing that path."""
    nodes = np.repeat(_other(plan, tokens[:, 1:2]), len(_TREE), axis=1)
    nodes[:, _PATH] = tokens[:, :-1]
    tree, cache = verify(plan, target, cache, lengths, nodes, _TREE)
    cases = "in a tree and in plain decoding"
    _check_bits(plan, cases, _at(tree, np.s_[:, _PATH]), _at(steps, np.s_[:, :-1]))
    after, _ = verify(plan, target, cache, lengths + len(_PATH), tokens[:, -1:])
    if where := _first_difference(after, _at(steps, np.s_[:, -1:])):
        raise PlanError(
            f"After a tree's path is committed, the next token differs from plain decoding's, first in "
            f"{where}. Make commit store the records of exactly the nodes on the path."
        )
