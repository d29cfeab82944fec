"""Chooses each stretch's batch size and tree, from the load, the measured times and the acceptance.

The choice changes no token. It takes the smallest compiled batch that holds the sequences, and there
the tree that yields the most tokens a second. Now and then it tries another, since the text changes.
"""

import collections

from jaxspec.engine.runner import Runner, Variant
from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import Tree

TRIALS = 6
"""How many stretches of a variant are timed before its speed is trusted.

The first ones load the program and record its CUDA graph, and the next are too short to be typical.
"""
MEMORY = 64
"""About how many rounds of single sequences an estimate of the accepted length remembers."""
PROBE_SHARE = 0.025
"""The most time that goes to trying a tree that seems slower."""


class Speculation:
    """The variants of one engine, and what is known about them. Other threads may add variants."""

    def __init__(self, runner: Runner, variants: list[Variant]) -> None:
        self._runner, self.variants = runner, variants
        self.wanted_rows = 1
        """The rows of the latest stretch, which tells a background compiler what to do first."""
        self._accepted: dict[Tree, tuple[float, float]] = {}
        """For each tree, decayed sums of its tokens and of its rounds."""
        self._trials = collections.Counter[Variant]()
        self._last_run: dict[Variant, float] = {}
        self._last_rounds: dict[Variant, int] = {}
        self._clock = self._last_probe = 0.0

    def choose(
        self, rule: str, rows: int, greedy: bool = False, extras: frozenset[str] = frozenset()
    ) -> Variant:
        """Choose a variant for `rows` rows, or the largest if none has that many.

        With `greedy`, a variant without the sampler takes the place of its twin. The variant has the
        `extras`, and as few others as possible.
        """
        self.wanted_rows = rows
        variants = [v for v in self.variants if v.rule == rule and (greedy or not v.greedy)]
        variants = [variant for variant in variants if variant.extras >= extras]
        # Every host has the variants with the fewest, while one may be ahead in adding others.
        fewest = min(len(variant.extras) for variant in variants)
        variants = [variant for variant in variants if len(variant.extras) == fewest]
        if len(variants) > 1:
            ready = on_leader(self._runner.plan.mesh, lambda: [v.ready for v in variants])
            variants = [
                variant for variant, is_ready in zip(variants, ready, strict=True) if is_ready
            ]
        batches = [variant.plan.batch for variant in variants]
        batch = min((batch for batch in batches if batch >= rows), default=max(batches))
        chosen = self._best(
            list({v.plan.tree: v for v in variants if v.plan.batch == batch}.values())
        )
        self._runner.compile(chosen)  # another host may have been faster
        self._last_run[chosen] = self._clock
        return chosen

    def _best(self, variants: list[Variant]) -> Variant:
        if len(variants) == 1:
            return variants[0]
        if untried := [variant for variant in variants if self._trials[variant] < TRIALS]:
            return untried[0]
        best = max(variants, key=self._speed)
        other = min((v for v in variants if v is not best), key=self._last_run.__getitem__)
        cost = self._last_rounds[other] * (other.program.fast_seconds or 0)
        if (self._clock - self._last_probe) * PROBE_SHARE < cost:
            return best
        self._last_probe = self._clock
        return other

    def _speed(self, variant: Variant) -> float:
        tokens, rounds = self._accepted[variant.plan.tree]
        return tokens / rounds / (variant.program.fast_seconds or 1)

    def record(
        self, variant: Variant, seconds: float, rounds: int, sequence_rounds: int, tokens: int
    ) -> None:
        """Note that a stretch ran `rounds` rounds, which were `sequence_rounds` for single sequences."""
        variant.program.record(seconds / rounds)
        self._trials[variant] += 1
        self._clock, self._last_rounds[variant] = self._clock + seconds, rounds
        if variant.rule == "shared":
            tree, decay = variant.plan.tree, MEMORY / (MEMORY + sequence_rounds)
            old_tokens, old_rounds = (x * decay for x in self._accepted.get(tree, (0, 0)))
            self._accepted[tree] = old_tokens + tokens, old_rounds + sequence_rounds
