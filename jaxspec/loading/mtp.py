"""Loading a target's multi-token prediction (MTP) head, from its own checkpoint or another."""

from collections.abc import Mapping
from typing import Any

from jaxspec.drafts.mtp import MtpDraft
from jaxspec.errors import CheckpointError
from jaxspec.loading.families import FAMILIES
from jaxspec.loading.families.common import Family
from jaxspec.loading.formats.fused import unfused
from jaxspec.loading.formats.orbax import read_manifest
from jaxspec.loading.formats.safetensors import read_header
from jaxspec.loading.formats.tensors import Tensors
from jaxspec.loading.source import MANIFEST, Source
from jaxspec.loading.weight_files import list_tensors
from jaxspec.loading.weights import LoadOptions, build
from jaxspec.protocols import Target
from jaxspec.targets.transformer import Transformer

SIDE_FILE = "model_mtp.safetensors"
_ELSEWHERE = (
    "Pass 'mtp:' and the hub id or folder of a release that has one, such as the base model."
)


def _mtp_tensors(source: Source) -> Tensors:
    """List the MTP head's tensors, from its own file if it has one, or from the main files."""
    side = None if source.file(MANIFEST) else source.weights.fetched(SIDE_FILE)
    tensors = (
        read_header(side)
        if side
        else list_tensors(source, lambda name: name if name.startswith("mtp.") else None)
    )
    if not tensors:
        raise CheckpointError(
            f"{source.name} has no MTP head: no tensor is named mtp.*. {_ELSEWHERE}"
        )
    return tensors


def _mtp_family(values: Mapping[str, Any]) -> Family | None:
    family = FAMILIES.get(str(values.get("model_type")))
    return family if family and family.has_mtp else None


def _check_release(source: Source, target: Transformer) -> None:
    """Check that `source` has the target's architecture, so that its MTP head fits the target."""
    if (family := _mtp_family(source.config.values)) is None:
        source.config.refuse("model_type", f"has no MTP head. {_ELSEWHERE}")
    # `repr` omits the RoPE, which may differ: a user can extend the target's context with YaRN.
    if repr(family.read_stack(family.language_config(source.config))) != repr(target.stack.spec):
        raise CheckpointError(
            f"{source.name} has other shapes than the target, so its MTP head does not fit. Pass a "
            "release of the same model."
        )


def read_mtp(source: Source | None, target: Target, options: LoadOptions) -> MtpDraft:
    """Load the MTP head from `source`, or from the target's own checkpoint if `source` is None."""
    if not isinstance(target, Transformer) or not (family := _mtp_family(target.meta.config)):
        raise CheckpointError(
            "This target has no MTP head: only Qwen3.5 and its successors do. Pass another draft."
        )
    source = source or Source(*target.meta.address())
    config = family.language_config(source.config)
    manifest = read_manifest(source)
    if not (manifest and manifest.kind == "mtp"):  # a saved head has no config of its own
        _check_release(source, target)
    layers = config.integer("mtp_num_hidden_layers", 1, least=0)
    if layers == 0:
        config.refuse("mtp_num_hidden_layers", f"says that there is no MTP head. {_ELSEWHERE}")
    config.choice("mtp_num_hidden_layers", (1,), 1)
    config.choice("mtp_use_dedicated_embeddings", (False,), False)

    def find(source: Source) -> Tensors:
        return unfused(_mtp_tensors(source), family.split_experts)

    return build(lambda w: MtpDraft(w, target), source, target.spec.dtype, options, find)
