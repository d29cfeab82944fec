"""The draft that training starts from: its config in a published format, and initial weights."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.drafts.block import BlockDraft
from jaxspec.drafts.eagle3 import Eagle3Draft
from jaxspec.errors import PlanError, whole_number
from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.params import Shape, named_tensors, value
from jaxspec.loading.config import Config
from jaxspec.loading.draft import checked_taps, draft_maker
from jaxspec.loading.formats.drafts import detect_format
from jaxspec.loading.random_weights import AbstractWeights
from jaxspec.parallel.mesh import to_host
from jaxspec.protocols import Target
from jaxspec.specs import AttentionShape
from jaxspec.targets.transformer import Transformer
from jaxspec.training.recipe import Recipe
from jaxspec.training.run_folder import VERSION
from pallas_kernels.quantised import Matrix, take_rows

KINDS = ("dspark", "dflash", "eagle3")
INIT_STD = 0.02

Trainable = BlockDraft | Eagle3Draft


class _LayerDefaults(NamedTuple):
    mlp_width: int
    rope_theta: float
    norm_eps: float
    heads: AttentionShape | None


def _layer_defaults(target: Target) -> _LayerDefaults:
    """The settings that a draft's layers copy from the target's.

    A custom target need not have a SwiGLU, a RoPE or an RMSNorm, so its draft gets the usual values.
    """
    if not isinstance(target, Transformer):
        return _LayerDefaults(3 * target.spec.hidden_size, 10_000.0, 1e-6, target.spec.attention)
    layer = next(x for x in target.stack.spec.layers if isinstance(x.mixer, AttentionSpec))
    width = layer.mlp.width + (layer.side_experts.width if layer.side_experts else 0)
    heads = layer.attention.shape._replace(head_dim=layer.attention.head_dim)  # without padding
    return _LayerDefaults(width, layer.attention.rope.theta, layer.input_norm.eps, heads)


def _default_taps(kind: str, layers: int) -> list[int]:
    """Choose which hidden states a new draft reads from a target of `layers` layers.

    EAGLE-3 reads an early, a middle and a late one, and a block draft up to five, spread evenly.
    With fewer than six layers, either reads the last three.
    """
    if layers < 6:
        return list(range(layers + 1))[-3:]
    if kind == "eagle3":
        return sorted({2, layers // 2, layers - 3})
    return sorted({2 + round(j * (layers - 4) / 4) for j in range(5)})


def complete_recipe(recipe: Recipe, kind: str, target: Target) -> Recipe:
    """Fill in the architecture defaults for this kind of draft, and refuse fields that it lacks."""
    spec = target.spec
    defaults: dict[str, Any] = {
        "intermediate_size": _layer_defaults(target).mlp_width,
        "vocab_size": spec.vocab_size,
        "taps": _default_taps(kind, spec.layers),
    }
    if kind == "eagle3":
        recipe.refuse(("layers", "block_size", "markov_rank"), "EAGLE-3 has one layer and no block")
    else:
        defaults |= {"layers": min(5, spec.layers), "block_size": 7 if kind == "dspark" else 16}
    if kind == "dspark":
        defaults["markov_rank"] = min(256, spec.hidden_size)
    if kind == "dflash":
        recipe.refuse(("markov_rank",), "DFlash has no Markov head")
        if recipe.block_size == 1:
            raise PlanError("block_size=1 leaves a DFlash no row to propose from. Pass 2 or more.")
    left_out = {name: x for name, x in defaults.items() if getattr(recipe, name) is None}
    recipe = dataclasses.replace(recipe, **left_out)
    whole_number("vocab_size", recipe.vocab_size, 2, spec.vocab_size)
    checked_taps(recipe.taps or (), target)
    return recipe


def _layer_config(kind: str, recipe: Recipe, target: Target) -> dict[str, Any]:
    """The Hugging Face config of the draft's layers, with the target's attention sizes."""
    _, theta, eps, heads = _layer_defaults(target)
    assert heads is not None
    layers = recipe.layers or 1
    return {
        "model_type": "llama" if kind == "eagle3" else "qwen3",
        "hidden_size": target.spec.hidden_size,
        "intermediate_size": recipe.intermediate_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads.kv_heads * heads.group,
        "num_key_value_heads": heads.kv_heads,
        "head_dim": heads.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": eps,
        "rope_theta": theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "max_position_embeddings": target.spec.max_context,
        "layer_types": ["full_attention"] * layers,
        "vocab_size": target.spec.vocab_size,
        "tie_word_embeddings": False,
    }


def _config(kind: str, recipe: Recipe, target: Target, version: int) -> dict[str, Any]:
    """Build the `config.json` of a new draft.

    A block draft with the full vocabulary shares the target's LM head, and takes SpecForge's format
    (DSpark) or z-lab's (DFlash). EAGLE-3, and any draft with a reduced vocabulary, takes the format
    of the speculators library. `version` is that of the run's format.
    """
    assert recipe.taps is not None
    layers, taps = _layer_config(kind, recipe, target), list(recipe.taps)
    name = {"dspark": "DSpark", "dflash": "DFlash", "eagle3": "Eagle3"}[kind]
    common = {"architectures": [f"{name}DraftModel"], "dtype": target.spec.dtype}
    block: dict[str, Any] = {"mask_token_id": target.spec.vocab_size - 1}  # rarely a real token
    if kind == "dspark":
        block |= {
            "markov_rank": recipe.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
    if kind != "eagle3" and recipe.vocab_size == target.spec.vocab_size:
        block["target_layer_ids"] = [tap - 1 for tap in taps]
        if kind == "dspark":
            block |= {"projector_type": kind, "attention_mode": "gqa", "confidence_head_alpha": 1.0}
        sizes = {"block_size": recipe.block_size, "num_target_layers": target.spec.layers}
        return common | layers | sizes | {"dflash_config": block}
    if recipe.block_size is None:
        # Something must normalise the target's large activations. SGLang has only `fc_norm`.
        norms = {"fc_norm": True, "norm_output": True} if version > 1 else {}
        specific = {"eagle_aux_hidden_state_layer_ids": taps, "norm_before_residual": not norms}
        specific |= norms
        depth = recipe.unroll
    else:
        specific = block | {
            "aux_hidden_state_layer_ids": taps,
            "block_size": recipe.block_size,
            "sample_from_anchor": kind == "dspark",
        }
        depth = recipe.block_size - (kind == "dflash")
    speculators = {
        "algorithm": kind,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
    }
    return {
        **common,
        **specific,
        "speculators_model_type": kind,
        "speculators_config": speculators,
        "draft_vocab_size": recipe.vocab_size,
        "transformer_layer_config": layers,
    }


class _InitialWeights(AbstractWeights):
    """The initial weights of a new draft, whose vocabulary is the target's tokens `ids`.

    Norm weights are one, biases are zero, and a reduced LM head copies the target's rows. The rest
    is Gaussian noise, drawn on the host so that a seed gives the same draft on every device.
    """

    def __init__(self, target: Target, ids: np.ndarray, seed: int) -> None:
        super().__init__(target.spec.dtype)
        self._head, self._ids, self._random = target.head, ids, np.random.default_rng(seed)

    def take(self, *sources: tuple[str, Shape]) -> Array:
        name, shape = sources[0][0], super().take(*sources).shape
        if name == "lm_head.weight":
            return jnp.asarray(to_host(take_rows(self._head, jnp.asarray(self._ids), self.dtype)))
        if "norm" in name or name.endswith("bias"):
            return jnp.full(shape, "norm" in name, self.dtype)
        noise = self._random.standard_normal(math.prod(shape), np.float32).reshape(shape)
        return jnp.asarray(noise * INIT_STD, self.dtype)

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        return jnp.asarray(self._ids, jnp.int32)


def init_draft(
    kind: str,
    recipe: Recipe,
    target: Target,
    counts: np.ndarray | None,
    seed: int = 0,
    version: int = VERSION,
) -> Trainable:
    """Create a new draft from a recipe that `complete_recipe` has filled in.

    `counts` says how often each token occurs in the answers, and selects a reduced vocabulary. With
    `counts=None` the draft is abstract: it has shapes, but no weights.
    """
    weights = AbstractWeights(target.spec.dtype)
    if counts is not None:
        by_frequency = np.argsort(-counts, kind="stable")
        weights = _InitialWeights(target, np.sort(by_frequency[: recipe.vocab_size]), seed)
    config = Config(_config(kind, recipe, target, version), "The new draft's config")
    form = detect_format(config)
    assert form is not None
    make = draft_maker(config, form, target)
    # Build it abstractly on the mesh too, to refuse sizes that cannot be sharded before training.
    make(AbstractWeights(target.spec.dtype, mesh=target.spec.mesh))
    return make(weights)


class _CopiedWeights(AbstractWeights):
    """A weight source that serves a loaded draft's tensors, gathered on the host."""

    def __init__(self, draft: Trainable) -> None:
        super().__init__(draft.fc.dtype.name)
        self._tensors = {name: to_host(x) for name, x in named_tensors(draft)}
        self._ids = to_host(value(draft.vocabulary.token_map))

    def has(self, name: str, default: bool) -> bool:
        return name in self._tensors

    def take(self, *sources: tuple[str, Shape]) -> Array:
        return jnp.asarray(np.concatenate([self._tensors[name] for name, _ in sources]))

    def is_tied(self, weight: Array, shared: Matrix) -> bool:
        return False

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        return jnp.asarray(self._ids)


def unsharded(draft: Any, target: Target) -> Trainable:
    """Return a loaded draft with its weights unsharded, since each device trains a full replica."""
    if target.spec.mesh is None:
        return draft
    return type(draft)(draft.config, _CopiedWeights(draft), target)
