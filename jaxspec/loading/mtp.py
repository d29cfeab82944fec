"""Finding a target's MTP head, in its own checkpoint or in another."""

from jaxspec.drafts.mtp import MtpDraft
from jaxspec.errors import CheckpointError
from jaxspec.loading import hybrid
from jaxspec.loading.source import Source
from jaxspec.loading.tensors import read_header
from jaxspec.loading.weights import Tensors, WeightsMode, build, list_tensors
from jaxspec.protocols import Target
from jaxspec.targets.hybrid import Hybrid

SIDE_FILE = "model_mtp.safetensors"
_ELSEWHERE = (
    "Pass 'mtp:' and the hub id or folder of a release that has one, such as the base model."
)


def _mtp_tensors(source: Source) -> Tensors:
    tensors = list_tensors(source, hybrid.mtp_tensor_name)
    if not tensors and (path := source.fetch([SIDE_FILE]) / SIDE_FILE).exists():
        tensors = read_header(path)
    if not tensors:
        raise CheckpointError(
            f"{source.name} has no MTP head: no tensor is named mtp.*. {_ELSEWHERE}"
        )
    return tensors


def read_mtp(
    source: Source | None, target: Target, weights: WeightsMode, seed: int, progress: bool
) -> MtpDraft:
    """Without a `source`, the head is in the checkpoint that the target came from."""
    if not isinstance(target, Hybrid):
        raise CheckpointError(
            "This target has no MTP head: only Qwen3.5 and its successors do. Pass another draft."
        )
    source = source or Source(*target.origin.address())
    config = hybrid.text_config(source.config)
    layers = config.integer("mtp_num_hidden_layers", 1, least=0)
    if layers == 0:
        config.refuse("mtp_num_hidden_layers", f"says that there is no MTP head. {_ELSEWHERE}")
    config.choice("mtp_num_hidden_layers", (1,), 1)
    config.choice("mtp_use_dedicated_embeddings", (False,), False)
    dtype = target.spec.dtype
    return build(
        lambda w: MtpDraft(w, target), source, dtype, weights, seed, progress, _mtp_tensors
    )
