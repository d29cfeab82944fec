"""The configs and tensor names of the `qwen3_5` family: Qwen3.5, 3.6 and 3.8, text only."""

from jaxspec.layers.geometry import DeltaGeometry, Geometry
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.geometry import read_geometry

FAMILIES = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_text": "Qwen3_5ForCausalLM"}
_LAYER_TYPES = ("full_attention", "linear_attention")


def text_config(config: Config) -> Config:
    """The language model's settings, which a release with a vision tower nests."""
    nested = config.values.get("model_type") == "qwen3_5"
    return config.section("text_config", REQUIRED) if nested else config


def tensor_name(stored: str) -> str | None:
    """A tensor's name in the flat layout, or None for the vision tower's and the MTP head's."""
    if stored.startswith(("model.visual.", "mtp.")):
        return None
    return stored.replace("model.language_model.", "model.", 1)


def mtp_tensor_name(stored: str) -> str | None:
    return stored if stored.startswith("mtp.") else None


def _recurrent_places(config: Config) -> tuple[int, ...]:
    layers = config.integer("num_hidden_layers")
    interval = config.integer("full_attention_interval", 4)
    types = [_LAYER_TYPES[(i + 1) % interval > 0] for i in range(layers)]
    if "layer_types" in config:
        types = config.strings("layer_types")
    if len(types) != layers or set(types) != set(_LAYER_TYPES):
        config.refuse(
            "layer_types", f"must list {layers} layers, with some of each of {_LAYER_TYPES}."
        )
    return tuple(i for i, kind in enumerate(types) if kind == "linear_attention")


def read_hybrid_geometry(config: Config) -> Geometry:
    # The names mislead: attention's gate is a sigmoid, and the swish gate is the DeltaNet's.
    config.choice("attn_output_gate", (True,), True)
    config.choice("output_gate_type", ("swish", "silu"), "swish")
    config.choice("attention_bias", (False,), False)
    delta = DeltaGeometry(
        places=_recurrent_places(config),
        key_heads=config.integer("linear_num_key_heads"),
        heads=config.integer("linear_num_value_heads"),
        key=config.integer("linear_key_head_dim"),
        value=config.integer("linear_value_head_dim"),
        taps=config.integer("linear_conv_kernel_dim", least=2),
    )
    if delta.heads % delta.key_heads:
        config.refuse("linear_num_key_heads", f"must divide linear_num_value_heads={delta.heads}.")
    return read_geometry(
        config,
        default_head=config.integer("head_dim"),
        rotary_share=0.25,
        windows=(None,) * (config.integer("num_hidden_layers") - len(delta.places)),
        head_norms=True,
        gated=True,
        centred_norms=True,
        delta=delta,
    )
