"""The supported families of target models.

Each family is one file, which turns a config into layer specs and maps the checkpoint's tensor
names to jaxspec's.
"""

from jaxspec.loading.config import Config
from jaxspec.loading.families import (
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from jaxspec.loading.families.common import Family

_DENSE = (llama, mistral, phi3, qwen2, qwen3, qwen3_5, smollm3, gemma3)
_WITH_EXPERTS = (gemma4, gpt_oss, qwen3_moe, qwen3_5_moe)
FAMILIES = {
    model_type: module.FAMILY
    for module in (*_DENSE, *_WITH_EXPERTS)
    for model_type in module.FAMILY.architectures
}
ARCHITECTURES = [family.architectures[model_type] for model_type, family in FAMILIES.items()]


def is_language_model(architecture: str, family: Family) -> bool:
    """Whether a class is one of a family's language models, with its LM head or without."""
    stems = {name.partition("For")[0].lower() for name in family.architectures.values()}
    endings = ("forcausallm", "forconditionalgeneration", "model", "textmodel")
    name = architecture.removeprefix("FSDP").lower()  # as PyTorch renames a class that it shards
    return any(name == stem + ending for stem in stems for ending in endings)


def family_of(config: Config) -> Family:
    """Return a config's family, or raise a `CheckpointError` that lists the supported ones."""
    model_type = str(config.values.get("model_type"))
    advice = f"Targets are {', '.join(ARCHITECTURES)}; a draft loads with load_draft."
    if (family := FAMILIES.get(model_type)) is None:
        problem = "is not supported" if "model_type" in config else "is missing"
        config.refuse("model_type", f"{problem}. {advice}")
    if not all(is_language_model(name, family) for name in config.strings("architectures")):
        config.refuse("architectures", f"is not supported. {advice}")
    return family
