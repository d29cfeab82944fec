"""The check that the kernels must pass on a GPU on which jaxspec's developers have not run them.

A pass is remembered on disk, for that model of GPU, that CUDA version and those kernels. A failure
is remembered only by the process, since it may have been a lack of memory.
"""

import functools
import hashlib
import os
import threading
import warnings

from jaxspec.runtime.devices import default_device
from jaxspec.runtime.files import cache_folder
from jaxspec.runtime.lowering_cache import code_version
from pallas_kernels import Kernels
from pallas_kernels.self_check import check_kernels

FOLDER = "checked-1"
"""The folder's name ends in the version of its format: an empty file for each pass."""

_lock = threading.Lock()


@functools.cache
def _failure(kernels: Kernels, *device: str) -> str | None:
    name = hashlib.sha256(repr((code_version(), kernels.name, device)).encode()).hexdigest()
    path = cache_folder(FOLDER) / name
    if os.path.exists(path):
        return None
    if faults := [f"{x.kernel} {x.fault}" for x in check_kernels(kernels) if x.fault]:
        more = f", and {len(faults) - 1} more" if faults[1:] else ""
        return f"they failed their check on this GPU ({faults[0]}{more}; see `jaxspec check`)"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        warnings.warn(
            f"The kernels passed their check, but that cannot be recorded in {path.parent}: "
            f"{error.strerror}. Set XDG_CACHE_HOME to a folder that you can write, or every process "
            "will check them again.",
            stacklevel=1,
        )
    return None


def check_obstacle(kernels: Kernels) -> str | None:
    """Return how the kernels failed their check on the default device, or None if they passed."""
    device = default_device()
    with _lock:
        return _failure(kernels, device.device_kind, device.client.platform_version)
