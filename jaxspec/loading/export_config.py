"""The config of an exported draft, written so that vLLM and SGLang read it as jaxspec does.

Each engine looks for a setting in its own place: at the top level, under `dflash_config` or under
`eagle_config`. So the export keeps the draft's own format, and repeats each setting in all of them.
"""

from typing import Any

from jaxspec.drafts.block import BlockConfig, BlockDraft
from jaxspec.drafts.eagle3 import Eagle3Config, Eagle3Draft
from jaxspec.loading.config import Config
from jaxspec.loading.formats.draft_fields import EAGLE_SECTION, EAGLE_TAPS, LAYER_SECTION
from jaxspec.protocols import Target
from jaxspec.targets.transformer import Transformer

Values = dict[str, Any]


def _block_fields(config: BlockConfig, stored: Config) -> Values:
    is_dspark = config.layout == "next-token" or config.markov is not None
    shared: Values = {"mask_token_id": config.mask_token}
    shared["target_layer_ids"] = [tap - 1 for tap in config.taps]
    if config.markov:
        shared |= {"markov_rank": config.markov_rank, "markov_head_type": config.markov}
        shared["enable_confidence_head"] = config.confidence is not None
        shared["confidence_head_with_markov"] = config.confidence == "hidden+markov"
    nested = stored.section("dflash_config").values | shared
    if len(set(config.causal)) == 1 and config.stack.layers[0].attention.window:
        nested["causal"] = config.causal[0]
    layout = {"sample_from_anchor": False, "dspark_bonus_anchor": True}
    return {
        "architectures": ["Qwen3DSparkModel" if is_dspark else "DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": config.block_size,
        **shared,
        **(layout if is_dspark and config.layout == "in-place" else {}),
        **({"markov_rank": 0} if is_dspark and not config.markov else {}),
        "dflash_config": nested,
    }


def _eagle_fields(draft: Eagle3Draft, stored: Config) -> Values:
    config, has_qk_norm = draft.config, draft.layer.mixer.qk_norm is not None
    nested = {EAGLE_TAPS: [tap - 1 for tap in config.taps], "use_aux_hidden_state": True}
    return {
        "architectures": ["Eagle3Qwen3ForCausalLM" if has_qk_norm else "LlamaForCausalLMEagle3"],
        "model_type": "qwen3" if has_qk_norm else "llama",
        "draft_vocab_size": config.vocab_size,
        EAGLE_TAPS: list(config.taps),
        EAGLE_SECTION: stored.section(EAGLE_SECTION).values | nested,
    }


def exported_config(draft: BlockDraft | Eagle3Draft, target: Target) -> Values:
    """Return the draft's config, with the copies of its settings that the engines look for."""
    stored = Config(draft.config.meta.saved_config(target.spec.dtype), "config.json")
    values = stored.section(LAYER_SECTION).values | dict(stored.as_given)
    if isinstance(draft, Eagle3Draft):
        values |= _eagle_fields(draft, stored)
    else:
        values |= _block_fields(draft.config, stored)
    if "speculators_config" in stored:
        verifier: Values = {"architectures": [], "name_or_path": ""}
        if isinstance(target, Transformer):
            architectures = target.meta.config.get("architectures") or []
            verifier = {"architectures": architectures, "name_or_path": target.meta.name}
        values["speculators_config"] = values["speculators_config"] | {"verifier": verifier}
    return values


def obstacles(draft: BlockDraft | Eagle3Draft, target: Target) -> list[str]:
    """List, as sentences, what keeps vLLM 0.26 or SGLang 1.0 from running the draft as trained."""
    config: BlockConfig | Eagle3Config = draft.config
    taps, found = config.taps, {}
    found["vLLM and SGLang read taps only in rising order"] = list(taps) != sorted(set(taps))
    ends = {0, target.spec.layers}
    found["SGLang cannot tap the embedding or the last layer"] = not ends.isdisjoint(taps)
    if isinstance(draft, Eagle3Draft):
        found["SGLang has no norm_before_residual"] = draft.config.norm_before_residual
        found["SGLang has no EAGLE-3 with a QK norm"] = draft.layer.mixer.qk_norm is not None
    else:
        reduced, markov = config.vocab_size < target.spec.vocab_size, draft.config.markov
        found["SGLang has no DSpark or DFlash with a reduced vocabulary"] = reduced
        found[f"vLLM has no {markov} Markov head"] = markov in ("gated", "rnn")
        headless = draft.config.layout == "next-token" and not markov
        found["vLLM and SGLang run the next-token layout only with a Markov head"] = headless
    return [reason for reason, holds in found.items() if holds]
