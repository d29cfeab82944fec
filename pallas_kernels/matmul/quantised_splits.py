"""Split-K for the quantised matmul. It follows from the weight's shape alone.

Dequantising keeps an SM busy, so the matmul lasts as long as the SM with the most pipeline steps.
"""

from typing import NamedTuple

import jax.experimental.pallas as pl

from pallas_kernels.batch_invariant import round_up
from pallas_kernels.gpu.layouts import NUM_SMS

MAX_K_SPLITS = 6
BLOCKS_PER_SM = 4
"""The thread blocks that an SM needs, so that their work hides the time that one spends dequantising."""
TAIL_MULTIPLE = 8
"""A tail has a multiple of this many panels, so that it begins where a thread block of `swiglu_of` does."""
MAX_TAILED_PANELS = 8 * NUM_SMS
"""A larger weight, such as an LM head, has no tail. It would gain little, and cost a copy of the result."""


class Span(NamedTuple):
    """Consecutive panels of a weight, which have the same number of splits."""

    first: int
    panels: int
    k_splits: int


def choose_spans(panels: int, steps: int) -> list[Span]:
    """Divide a weight of `panels` panels and `steps` pipeline steps so that the busiest SM ends first.

    A weight that fills the SMs is not split, except for its *tail*: the few panels that remain once every
    SM has the same number. Whole, each of those would keep one SM busy while the others idle.
    """
    divisors = [1, *(p for p in range(2, steps // 2 + 1) if steps % p == 0)]

    def cost(splits: int) -> float:
        """A block costs half a step more than its steps, and adding a split's result costs one."""
        blocks = max(pl.cdiv(panels * splits, NUM_SMS), BLOCKS_PER_SM)
        return blocks * (steps / splits + 0.5) + splits

    if panels < BLOCKS_PER_SM * NUM_SMS:
        return [Span(0, panels, min((p for p in divisors if p <= MAX_K_SPLITS), key=cost))]
    tail = round_up(panels % NUM_SMS, TAIL_MULTIPLE)
    splits = max((p for p in divisors if 0 < p * tail <= NUM_SMS), default=1)
    if splits == 1 or panels > MAX_TAILED_PANELS:
        return [Span(0, panels, 1)]
    return [Span(0, panels - tail, 1), Span(panels - tail, tail, splits)]
