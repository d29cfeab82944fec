"""How far a run has come, by its steps or by its clock, and the learning rate there."""

import math
import time

WARM_UP = 0.04


class Clock:
    """A run's seconds, counted on across interruptions."""

    def __init__(self) -> None:
        self.budget, self._earlier, self._started = math.inf, 0.0, time.monotonic()

    def allow(self, minutes: float | None, spent: float) -> None:
        """Set the budget, of which earlier attempts have spent some seconds."""
        self.budget, self._earlier = math.inf if minutes is None else 60 * minutes, spent

    @property
    def seconds(self) -> float:
        return self._earlier + time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.budget - self.seconds


def advance(done: float, step: int, steps: int, step_seconds: float, seconds_left: float) -> float:
    """The share of the schedule that is done after step `step`, counted from 1.

    What remains is spread over the time that remains, so the schedule ends with the budget. While the
    time is ample, the clock has no effect.
    """
    if seconds_left < 2 * step_seconds or seconds_left <= 0:
        return 1.0
    return min(1.0, max(step / steps, done + (1 - done) * step_seconds / seconds_left))


def rate_factor(done: float) -> float:
    """A linear warm-up, then a cosine decay to zero."""
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
