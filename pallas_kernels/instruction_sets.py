"""The instructions that the kernels may use, which follow from a GPU's compute capability."""

from typing import Any, NamedTuple

Capability = tuple[int, int]
AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)


class InstructionSet(NamedTuple):
    """What a set of kernels may use. A portable set has no wgmma."""

    wgmma: bool
    """Whether to multiply with Hopper's wgmma, and not with `mma.sync`."""
    tma: bool
    """Whether to fill shared memory with the tensor memory accelerator, and not with `cp.async`."""
    fp8: bool
    """Whether an instruction converts from FP8."""

    @property
    def smem_bytes(self) -> int:
        """The shared memory of a thread block. Consumer cards, such as an RTX 5090, have 99 KB."""
        return (227 if self.wgmma else 99) * 1024

    @property
    def pipeline_bytes(self) -> int:
        """The part of `smem_bytes` that is not kept for barriers and reductions."""
        return self.smem_bytes - 3 * 1024


HOPPER_SET = InstructionSet(wgmma=True, tma=True, fp8=True)


def portable_set(capability: Capability) -> InstructionSet:
    return InstructionSet(wgmma=False, tma=capability >= HOPPER, fp8=capability >= ADA)


def compute_capability(device: Any) -> Capability | None:
    """Return the compute capability of an NVIDIA GPU, or None for any other device."""
    major, _, minor = getattr(device, "compute_capability", "").partition(".")  # a name on AMD's
    return (int(major), int(minor)) if device.platform == "gpu" and major.isdigit() else None
