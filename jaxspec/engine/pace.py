"""How much work to give the device at a time.

A program cannot be stopped once it runs. So that Ctrl-C takes effect soon, the host asks for only
as many rounds, or chunks of prefill, as have lately taken `SECONDS`. No result depends on that.
"""

from jax.sharding import Mesh

from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import MAX_CONTEXT

SECONDS = 0.5


class Pace:
    """The `limit` on the steps in one call of a program, which is learned from its earlier calls."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh, self.limit = mesh, 1

    def record(self, steps: int, seconds: float) -> None:
        """Note that a call ran at least `steps` steps. On several hosts, all must call this.

        A quick call never lowers the limit, since its fixed costs make a step look slow.
        """
        seconds = on_leader(self._mesh, lambda: seconds)
        fitting = int(min(max(steps * SECONDS / max(seconds, 1e-6), 1), MAX_CONTEXT))
        self.limit = fitting if seconds > SECONDS else max(self.limit, fitting)
