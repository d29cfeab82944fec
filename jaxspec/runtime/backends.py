"""The choice between the Pallas kernels and XLA, for the default device and a pair of models."""

import warnings

import pallas_kernels
from jaxspec.errors import PlanError
from jaxspec.runtime.devices import default_device, on_cpu
from jaxspec.runtime.lowering_cache import with_lowering_cache
from jaxspec.specs import DraftSpec, TargetSpec
from pallas_kernels import Kernels

BACKENDS = ("auto", "pallas", "xla")


def pallas_obstacle(target: TargetSpec, draft: DraftSpec | None = None) -> str | None:
    """Return why the Pallas kernels cannot run these models here, or None if they can."""
    return (
        pallas_kernels.device_obstacle(default_device())
        or target.kernel_obstacle
        or (draft.kernel_obstacle if draft else None)
    )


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
    if obstacle := pallas_obstacle(target, draft):
        raise PlanError(f"The Pallas kernels cannot run here: {obstacle}. Pass backend='xla'.")
    return pallas_kernels.pallas(wrap=with_lowering_cache)


def has_equal_bits(kernels: Kernels) -> bool:
    """Return whether a row's bits on this backend and device ignore the rows beside it."""
    return on_cpu() or kernels is not pallas_kernels.XLA


def warn_if_inexact(backend: str | Kernels, target: TargetSpec) -> None:
    """Warn the caller of `generate` or `stream` if `"auto"` has to give up batch invariance."""
    if backend == "auto" and not on_cpu() and (obstacle := pallas_obstacle(target)):
        warnings.warn(
            f"The Pallas kernels are not in use: {obstacle}. On the XLA backend a draft or a batch "
            "can change the output's rounding, and so its tokens; `jaxspec check` tests that. Pass "
            "backend='xla' to accept this.",
            stacklevel=3,
        )
