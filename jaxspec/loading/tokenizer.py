"""Reading a checkpoint's tokenizer and chat template from its files."""

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import REFETCH, Config, read_text
from jaxspec.loading.source import Source
from jaxspec.text.tokenizer import Tokenizer


def _chat_template(source: Source, config: Config) -> str | None:
    """Read the chat template from its own file, or else from `tokenizer_config.json`."""
    if path := source.file("chat_template.jinja"):
        return read_text(path)
    stored = config.values.get("chat_template")
    if isinstance(stored, list):
        named = (entry for entry in stored if isinstance(entry, dict))
        stored = next((e.get("template") for e in named if e.get("name") == "default"), stored)
    if not isinstance(stored, str | None):
        config.refuse("chat_template", 'must be a string, or list a template named "default".')
    return stored


def load_tokenizer(source: Source) -> Tokenizer | None:
    """The checkpoint's tokenizer, or None if it has no `tokenizer.json`."""
    path = source.file("tokenizer.json")
    if path is None:
        return None
    config = source.json("tokenizer_config.json")
    special = {}
    for key, token in (source.json("special_tokens_map.json").values | config.values).items():
        token = token.get("content") if isinstance(token, dict) else token
        if key.endswith("_token") and isinstance(token, str):
            special[key] = token
    definition, template = read_text(path), _chat_template(source, config)
    try:
        return Tokenizer(definition, template, special)
    except Exception as error:  # tokenizers raises a bare Exception
        raise CheckpointError(f"{path} is not a tokenizer: {error}. {REFETCH}") from None
