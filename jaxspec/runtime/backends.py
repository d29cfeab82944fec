"""The choice between the Pallas kernels and XLA, for the default device and a pair of models."""

import warnings

import pallas_kernels
from jaxspec.errors import PlanError
from jaxspec.runtime.devices import default_device, on_cpu
from jaxspec.runtime.first_use import check_obstacle
from jaxspec.runtime.lowering_cache import with_lowering_cache
from jaxspec.specs import DraftSpec, TargetSpec
from pallas_kernels import Kernels
from pallas_kernels.backend import portable_obstacle
from pallas_kernels.instruction_sets import HOPPER, HOPPER_SET, compute_capability, portable_set

BACKENDS = ("auto", "pallas", "portable", "xla")


def device_kernels(backend: str | Kernels = "pallas") -> Kernels | None:
    """Return the Pallas kernels for the default device, if it has any. They may be unchecked."""
    device = default_device()
    if (capability := compute_capability(device)) is None or pallas_kernels.device_obstacle(device):
        return None
    is_portable = backend == "portable" or capability != HOPPER
    instructions = portable_set(capability) if is_portable else HOPPER_SET
    return pallas_kernels.pallas(wrap=with_lowering_cache, instructions=instructions)


def pallas_obstacle(
    target: TargetSpec, draft: DraftSpec | None = None, backend: str = "pallas"
) -> str | None:
    """Return why the Pallas kernels cannot run these models here, or None if they can.

    On a GPU other than Hopper, the first call that finds no other obstacle checks the kernels.
    """
    if (kernels := device_kernels(backend)) is None:
        return pallas_kernels.device_obstacle(default_device())
    obstacles = [target.kernel_obstacle, draft and draft.kernel_obstacle]
    if kernels.name == "portable":
        buffers = (*target.cache, *(draft.state if draft else ()))
        heads = [x.axes[-1] for x in buffers if x.paged]
        obstacles += [portable_obstacle(head) for head in heads if isinstance(head, int)]
    if obstacle := next(filter(None, obstacles), None):
        return obstacle
    return None if compute_capability(default_device()) == HOPPER else check_obstacle(kernels)


def choose_kernels(backend: str | Kernels, target: TargetSpec, draft: DraftSpec | None) -> Kernels:
    """Resolve a `backend` argument to its kernels.

    `"auto"` falls back to XLA if the device or the target rules out Pallas. The draft has no say,
    since a draft that changed the backend would change the output's bits. If Pallas is chosen and
    cannot run both models, this raises `PlanError`.
    """
    if isinstance(backend, Kernels):
        return backend
    if backend not in BACKENDS:
        raise PlanError(f"backend={backend!r} is unknown. Pass one of {BACKENDS}.")
    if backend == "xla" or (backend == "auto" and pallas_obstacle(target)):
        return pallas_kernels.XLA
    if obstacle := pallas_obstacle(target, draft, backend):
        raise PlanError(f"The Pallas kernels cannot run here: {obstacle}. Pass backend='xla'.")
    kernels = device_kernels(backend)
    assert kernels is not None
    return kernels


def has_equal_bits(kernels: Kernels) -> bool:
    """Return whether a row's bits on this backend and device are known to ignore the rows beside it.

    On an accelerator, the XLA backend's bits rest on how XLA compiles a matmul, which it does not promise.
    """
    return on_cpu() or kernels is not pallas_kernels.XLA


def warn_if_inexact(backend: str | Kernels, target: TargetSpec) -> None:
    """Warn the caller of `generate` or `stream` if `"auto"` has to take XLA on an accelerator."""
    if backend == "auto" and not on_cpu() and (obstacle := pallas_obstacle(target)):
        warnings.warn(
            f"The Pallas kernels are not in use: {obstacle}. The XLA backend is slower, and its equal "
            "bits depend on the compiler; `jaxspec check` tests them. Pass backend='xla' to accept this.",
            stacklevel=3,
        )
