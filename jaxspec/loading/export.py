"""Exporting a trained draft as safetensors, in the published format that its config describes."""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.drafts.block import BlockDraft
from jaxspec.drafts.eagle3 import Eagle3Draft
from jaxspec.layers.params import named_tensors, value
from jaxspec.loading.config import Config
from jaxspec.loading.export_config import exported_config, obstacles
from jaxspec.loading.formats.drafts import detect_format, stores_copies
from jaxspec.parallel.mesh import to_host
from jaxspec.parallel.multihost import on_leader
from jaxspec.protocols import Target
from jaxspec.runtime.files import write_bytes
from pallas_kernels.quantised import take_rows


def draft_tensors(draft: BlockDraft | Eagle3Draft) -> Iterator[tuple[str, Any]]:
    """Yield a draft's tensors by name. A reduced vocabulary is stored in `d2t`, as id offsets."""
    yield from named_tensors(draft)
    if (ids := value(draft.vocabulary.token_map)) is not None:
        yield "d2t", np.asarray(ids, np.int64) - np.arange(len(ids), dtype=np.int64)


def export_draft(draft: BlockDraft | Eagle3Draft, target: Target, folder: Path) -> None:
    """Write the draft in the format of its config, with every tensor that the format requires.

    That can include copies of the target's embedding and LM head, and the vocabulary maps `d2t`
    (draft to target) and `t2d` (a mask of the target's tokens that the draft has). A warning says if
    vLLM or SGLang cannot run the draft.
    """
    meta, full = draft.config.meta, target.spec.vocab_size
    form = detect_format(Config(meta.config, "config.json"))
    assert form is not None
    tensors = dict(draft_tensors(draft))
    copies = stores_copies(meta.config, form)
    for name, table in (("embed_tokens.weight", target.embedding), ("lm_head.weight", target.head)):
        if name in copies and name not in tensors:
            tensors[name] = take_rows(table, jnp.arange(full), target.spec.dtype)
    if form.writer == "flat":
        tensors.setdefault("d2t", np.zeros(full, np.int64))
        tensors = {re.sub(r"^layers\.0\.", "midlayer.", name): x for name, x in tensors.items()}
    if (offsets := tensors.get("d2t")) is not None:
        tensors["t2d"] = np.isin(np.arange(full), np.arange(len(offsets)) + offsets)
    arrays = {name: np.ascontiguousarray(to_host(x)) for name, x in tensors.items()}
    config = json.dumps(exported_config(draft, target), indent=2) + "\n"
    on_leader(target.spec.mesh, lambda: _write_export(folder, arrays, config))
    if reasons := obstacles(draft, target):
        warnings.warn(
            f"The draft in {folder} runs in jaxspec, but not in every other engine: "
            f"{'; '.join(reasons)}.",
            stacklevel=5,
        )


def _write_export(folder: Path, arrays: dict[str, np.ndarray], config_text: str) -> None:
    """Write the weights, and then the config.

    An earlier draft's config is removed just before the new weights appear, so that a crash never
    leaves the two together.
    """
    import safetensors.numpy

    config = folder / "config.json"
    weights = safetensors.numpy.save(arrays, metadata={"format": "pt"})
    write_bytes(
        folder / "model.safetensors", weights, before_rename=lambda: config.unlink(missing_ok=True)
    )
    write_bytes(config, config_text.encode())
