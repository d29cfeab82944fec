"""Reading a checkpoint's tokenizer and chat templates, so that they give transformers' ids."""

import json
import warnings
from pathlib import Path
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.loading import added_tokens
from jaxspec.loading.added_tokens import Token
from jaxspec.loading.config import REFETCH, Config, read_text
from jaxspec.loading.families.common import Family
from jaxspec.loading.source import NAMED_TEMPLATES, OLDER_TOKENIZER_FILES, TOKENIZER_FILES, Source
from jaxspec.loading.tokenizer_classes import CLASSES, GENERIC, TokenizerClass
from jaxspec.text.tokenizer import Tokenizer

Files = dict[str, Path]


def tokenizer_files(source: Source) -> Files:
    """Find the files of a checkpoint's tokenizer. An adapter's own tokenizer replaces its base's."""
    files: Files = {}
    for place in filter(None, (source.base, source.adapter)):
        vocabulary, merges, added = OLDER_TOKENIZER_FILES
        names = [*TOKENIZER_FILES]
        if not place.file("tokenizer.json"):
            names += [vocabulary, merges]
        config = place.json("tokenizer_config.json")
        names += [added] * ("added_tokens_decoder" not in config)
        if older := names[len(TOKENIZER_FILES) :]:
            place.fetch(older, silent=True)
        names += sorted(f"{NAMED_TEMPLATES}/{p.name}" for p in _named_templates(place.folder))
        found = {name: path for name in names if (path := place.file(name))}
        if "chat_template" in config:  # which the base's template files must not override
            files = {name: path for name, path in files.items() if not name.endswith(".jinja")}
        files = found if found.keys() & {"tokenizer.json", vocabulary} else files | found
    return files


def _named_templates(folder: Path) -> list[Path]:
    return list((folder / NAMED_TEMPLATES).glob("*.jinja"))


def _read(files: Files, name: str) -> Config:
    return Config.read(files[name]) if name in files else Config({}, name)


def _chat_templates(files: Files, config: Config) -> dict[str, str]:
    """Read the chat templates from their own files, or else from `tokenizer_config.json`."""
    templates = {
        "default" if name == "chat_template.jinja" else path.stem: read_text(path)
        for name, path in files.items()
        if name.endswith(".jinja")
    }
    stored = templates or config.values.get("chat_template", {})
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    stored = {"default": stored} if isinstance(stored, str) else stored
    if not isinstance(stored, dict) or not all(isinstance(x, str) for x in stored.values()):
        config.refuse("chat_template", 'must be a string, or list objects with a "template".')
    return stored


def _class_of(
    source: Source, family: Family, config: Config, definition: dict[str, Any]
) -> TokenizerClass | None:
    """Choose the class as `AutoTokenizer` does. None means that the file is used as it is."""
    named = config.string("tokenizer_class", source.config.string("tokenizer_class", None))
    is_forced = source.config.values["model_type"] in family.ignores_tokenizer_class
    name = (family.tokenizer_class if is_forced or not named else named).removesuffix("Fast")
    if name in GENERIC:
        return None
    steps = [definition.get(key) for key in ("pre_tokenizer", "decoder", "post_processor")]
    kind, byte_level = CLASSES.get(name), '"ByteLevel"' in json.dumps(steps)
    if kind and "merges" in definition["model"] and kind.byte_level == byte_level:
        return kind
    if named and not (name == "LlamaTokenizer" and byte_level):  # which transformers also keeps
        warnings.warn(
            f"{config.origin}: the class {name} is unknown to jaxspec, or is not of the kind of "
            "tokenizer.json. That file is used as it is, so the ids may differ from transformers'.",
            stacklevel=2,
        )
    return None


def _definition(files: Files) -> dict[str, Any]:
    """Read `tokenizer.json`, or make its equivalent of `vocab.json` and `merges.txt`."""
    if "tokenizer.json" in files:
        return dict(Config.read(files["tokenizer.json"]).as_given)
    lines = read_text(files["merges.txt"]).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    model = {"type": "BPE", "vocab": Config.read(files["vocab.json"]).as_given, "merges": merges}
    byte_level = CLASSES["GPT2Tokenizer"].pipeline(Config({}, ""))
    return {"version": "1.0", "model": model, **byte_level}


def _added_tokens(
    files: Files, config: Config, definition: dict[str, Any], kind: TokenizerClass | None
) -> tuple[list[Token], dict[str, str]]:
    """Return every token that is matched before the text is split, and the named special tokens."""
    in_file, is_listed = definition.get("added_tokens") or [], "added_tokens_decoder" in config
    older = {} if is_listed else _read(files, "special_tokens_map.json").as_given
    if "additional_special_tokens" in config:  # the one setting that the older file cannot change
        older = {**older, "additional_special_tokens": config.values["additional_special_tokens"]}
    defaults = kind.special if kind else {}
    named, unnamed = added_tokens.special_tokens({**defaults, **config.as_given, **older})
    specials, names = [*named.values(), *unnamed], {x["content"] for x in named.values()}
    if is_listed:
        listed = added_tokens.from_config(config)
    else:
        contents = {x["content"] for x in specials}
        listed = added_tokens.from_older_files(_read(files, "added_tokens.json"), in_file, contents)
    tokens = {} if kind else {x["content"]: added_tokens.token(x, False) for x in in_file}
    for entry in listed:
        content = entry["content"]
        tokens[content] = entry | {"special": entry["special"] or content in names}
    for entry in specials:
        tokens.setdefault(entry["content"], entry)
        if kind and kind.resets_special:
            tokens[entry["content"]] = added_tokens.token(entry["content"], True)
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # a Unigram model lists tokens with their scores
        vocabulary = {content: index for index, (content, _) in enumerate(vocabulary)}
    by_name = {name: entry["content"] for name, entry in named.items()}
    return added_tokens.with_ids(tokens.values(), vocabulary), by_name


def _wrapping(tokens: list[Token], before: str | None, after: str | None) -> dict[str, Any]:
    """Make the post-processor that puts these special tokens around a text."""
    ids = {x["content"]: x["id"] for x in tokens if x["content"] in (before, after)}
    first, last = ([{"SpecialToken": {"id": x, "type_id": 0}}] * bool(x) for x in (before, after))
    one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*first, one, *last],
        "pair": [*first, one, other, *last],
        "special_tokens": {x: {"id": x, "ids": [i], "tokens": [x]} for x, i in ids.items()},
    }


def _build(source: Source, family: Family, files: Files) -> Tokenizer:
    config, definition = _read(files, "tokenizer_config.json"), _definition(files)
    kind = _class_of(source, family, config, definition)
    tokens, special = _added_tokens(files, config, definition, kind)
    definition["added_tokens"] = tokens
    if kind:
        model = {key: definition["model"][key] for key in ("vocab", "merges")}
        model |= dict.fromkeys(("byte_fallback", "fuse_unk"), not kind.byte_level)
        definition |= {"model": {"type": "BPE", **model}, **kind.pipeline(config)}
    ends = {"bos": kind and kind.adds_bos, "eos": None}
    if "tokenizer.json" not in files:  # otherwise its post-processor overrides these settings
        ends = {end: config.flag(f"add_{end}_token") for end in ends}
    if ends["bos"] is not None:
        wrapped = (special.get(f"{end}_token") if added else None for end, added in ends.items())
        definition["post_processor"] = _wrapping(tokens, *wrapped)
    flags = map(config.flag, ("split_special_tokens", "sanitize_control_tokens"))
    return Tokenizer(json.dumps(definition), _chat_templates(files, config), special, *flags)


def load_tokenizer(source: Source, family: Family, files: Files) -> Tokenizer | None:
    """Build the tokenizer from the result of `tokenizer_files`, or return None if there is none."""
    if "tokenizer.json" not in files and not files.keys() >= {"vocab.json", "merges.txt"}:
        return None
    try:
        return _build(source, family, files)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises a bare Exception
        path = files.get("tokenizer.json") or files["vocab.json"]
        raise CheckpointError(f"{path} is not a tokenizer: {error!r}. {REFETCH}") from None
