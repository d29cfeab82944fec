"""The learning-rate schedule, whose progress follows the step count or the time budget."""

import math
import time

WARM_UP = 0.04
"""The fraction of the schedule over which the learning rate rises to its peak."""


class Clock:
    """A run's elapsed time and its time budget, in seconds. A resumed run continues the count."""

    def __init__(self) -> None:
        self.budget, self._earlier, self._started = math.inf, 0.0, time.monotonic()

    def allow(self, minutes: float | None, spent: float) -> None:
        """Set the time budget, of which earlier attempts have already used `spent` seconds."""
        self.budget, self._earlier = math.inf if minutes is None else 60 * minutes, spent

    @property
    def seconds(self) -> float:
        return self._earlier + time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.budget - self.seconds


def advance(done: float, step: int, steps: int, step_seconds: float, seconds_left: float) -> float:
    """Return the fraction of the schedule that is complete after `step`, which counts from 1.

    With ample time this is `step / steps`. Otherwise the rest of the schedule, after the fraction
    `done`, is compressed into `seconds_left`, so that it ends when the time budget does.
    """
    if seconds_left < 2 * step_seconds or seconds_left <= 0:
        return 1.0
    return min(1.0, max(step / steps, done + (1 - done) * step_seconds / seconds_left))


def rate_factor(done: float) -> float:
    """The learning rate as a fraction of its peak: a linear warm-up, then a cosine decay to 0."""
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
