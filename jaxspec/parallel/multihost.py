"""Coordination of several hosts on one mesh.

Process 0 is the leader. It writes the files and reads the clock on behalf of all the processes.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from flax import serialization
from jax.sharding import Mesh

from jaxspec.errors import CheckpointError, PlanError, TrainingError

Result = TypeVar("Result")

_MESSAGE_BYTES = 2**26
_SHARED_ERRORS = (TrainingError, PlanError, CheckpointError, ValueError, OSError, RuntimeError)
"""The other processes raise the first of these that matches the leader's error, else the last."""


def is_leader(mesh: Mesh | None) -> bool:
    """Return whether this process leads. Without a multi-process mesh, each one leads itself."""
    return mesh is None or not mesh.is_multi_process or jax.process_index() == 0


def check_writer(mesh: Mesh | None) -> None:
    """Refuse to let any process but 0 write a checkpoint alone, as Orbax would drop its arrays."""
    if is_leader(mesh) and jax.process_index():
        raise PlanError(
            f"Process {jax.process_index()} cannot write a checkpoint on its own. Make the call in "
            "process 0, or in every process with a mesh of all their devices."
        )


def on_leader(mesh: Mesh | None, function: Callable[[], Result]) -> Result:
    """Call `function` in the leader alone. Every process returns its result, or raises its error.

    All processes must call this together. The result travels as MessagePack, so it may hold
    numbers, strings, lists, dicts and NumPy arrays.
    """
    if mesh is None or not mesh.is_multi_process:
        return function()
    if not is_leader(mesh):
        reply = serialization.msgpack_restore(_broadcast(b""))
        if "error" in reply:
            raise _SHARED_ERRORS[reply["error"]](reply["message"])
        return reply["result"]
    try:
        message = serialization.msgpack_serialize({"result": (result := function())})
    except Exception as error:
        kind = next((i for i, kind in enumerate(_SHARED_ERRORS) if isinstance(error, kind)), -1)
        _broadcast(serialization.msgpack_serialize({"error": kind, "message": str(error)}))
        raise
    _broadcast(message)
    return result


def _broadcast(message: bytes) -> bytes:
    """Send the leader's message to every process, and return it.

    The message goes in pieces of a few fixed sizes, since each new size compiles a program.
    """
    from jax.experimental.multihost_utils import broadcast_one_to_all

    def send(content: bytes, size: int) -> bytes:
        words = np.frombuffer(content.ljust(size, b"\0"), np.int32)
        return np.asarray(broadcast_one_to_all(words), np.int32).tobytes()

    length = int.from_bytes(send(len(message).to_bytes(8), 8))
    size = min(_MESSAGE_BYTES, 4 ** max(5, -(-length.bit_length() // 2)))
    return b"".join(send(message[i : i + size], size) for i in range(0, length, size))[:length]


def leader_proxy(mesh: Mesh | None, kind: type[Result], make: Callable[[], Result]) -> Result:
    """Build an object of class `kind` in the leader alone, and give every process a proxy for it.

    Each attribute read or method call goes through `on_leader`. Without a multi-process mesh, the
    object itself is returned.
    """
    if mesh is None or not mesh.is_multi_process:
        return make()
    made: list[Result] = []
    on_leader(mesh, lambda: made.append(make()))

    class Proxy:
        def __getattr__(self, name: str) -> Any:
            if not callable(getattr(kind, name, None)):
                return on_leader(mesh, lambda: getattr(made[0], name))
            return lambda *a, **k: on_leader(mesh, lambda: getattr(made[0], name)(*a, **k))

    return cast(Result, Proxy())
