"""Tiny models, checkpoints on disk, and a draft that says what it is told."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify
from safetensors.numpy import load_file, save_file

import jaxspec
from jaxspec.decoding.store import stored_names
from jaxspec.layers.params import named_tensors, with_tensors
from jaxspec.parallel.mesh import to_host
from jaxspec.protocols import BufferSpec, DraftSpec, Proposal

GOLDEN = Path(__file__).parent / "golden"

VOCAB = 64
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=[pytest.mark.slow, pytest.mark.exhaustive])
TINY = {
    "model_type": "qwen3",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
    "dtype": "bfloat16",
}

HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ("linear_attention", "full_attention", "linear_attention"),
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}


@functools.cache
def tiny_hybrid(mesh=None, **changes):
    """Its decays are slow, so that a wrong state is not forgotten within a few tokens."""
    config = TINY | HYBRID | changes
    model = jaxspec.load_target(json.loads(json.dumps(config)), weights="random", mesh=mesh)
    return with_tensors(model, {n: x - 3 for n, x in named_tensors(model) if n.endswith("A_log")})


@functools.cache
def tiny_target(seed=0, weights="random", mesh=None, **changes):
    return jaxspec.load_target(TINY | changes, weights=weights, seed=seed, mesh=mesh)


def mesh(data, model):
    """Of the simulated CPU devices."""
    if jax.default_backend() != "cpu":
        pytest.skip("the mesh tests run on simulated CPU devices")
    return jax.make_mesh((data, model), ("data", "model"), devices=jax.devices()[: data * model])


def block_draft(
    target, layout="next-token", block_size=7, weights="random", storage="checkpoint", **changes
):
    """A random DSpark for the next-token layout, or a DFlash for the in-place one."""
    config = TINY | {
        "architectures": ["Qwen3DSparkModel" if layout == "next-token" else "DFlashDraftModel"],
        "vocab_size": target.spec.vocab_size,
        "num_hidden_layers": 1,
        "block_size": block_size,
        "mask_token_id": 3,
        "target_layer_ids": [-1, 0],
        "markov_rank": 8 if layout == "next-token" else 0,
    }
    return jaxspec.load_draft(config | changes, target, weights=weights, storage=storage)


def any_draft(kind, target):
    """A draft of each kind, with random weights."""
    if kind == "ngram":
        return jaxspec.load_draft("ngram", target)
    if kind == "model":
        return jaxspec.load_draft(similar_model(target), target)
    dflash2 = {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 8, "selector_top_k": 8}
    layout, changes = {
        "dspark": ("next-token", {"markov_head_type": "rnn", "draft_vocab_size": 48}),
        "dflash": ("in-place", {}),
        "dflash2": ("in-place", {"architectures": ["DFlash2DraftModel"], **dflash2}),
        "eagle3": ("in-place", {"architectures": ["Qwen3Eagle3Model"], "draft_vocab_size": 48}),
    }[kind]
    return block_draft(target, layout, **changes)


def similar_model(target):
    """A model that agrees with the target about half the time."""
    noise = np.random.default_rng(0).normal(size=target.head.shape) / 16
    head = jnp.asarray(np.asarray(to_host(target.head), float) + noise, target.head.dtype)
    return with_tensors(target, {"lm_head.weight": head})


def paths(tokens, parents):
    """Each node's tokens from below the anchor."""
    found = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        found.append((*found[parent], int(token)))
    return found


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(VOCAB, size=length).tolist()


def padded(prompts, filler=0):
    tokens = np.full((len(prompts), max(map(len, prompts))), filler, np.int32)
    for row, ids in zip(tokens, prompts, strict=True):
        row[: len(ids)] = ids
    return tokens, np.array([len(ids) for ids in prompts], np.int32)


def plain(target, ids, count, **options):
    """Plain decoding of one prompt, alone."""
    options = {"stop_ids": ()} | options
    return jaxspec.generate(target, [ids], max_new_tokens=count, **options)[0]


def bits(completion):
    return completion.tokens, completion.logprobs, completion.finish_reason


def state_bits(state, row):
    state = state.to_host()
    new = state.output(row)
    arrays = (np.asarray(x)[row, new].tolist() for x in (state.tokens, state.logprobs))
    return *arrays, state.finish_reasons()[row]


def checked(plan, target, draft, count=None):
    """From padded prompts to the final state under one `jit`, failing on any index out of bounds."""

    def run(target, draft, tokens, lengths):
        state = jaxspec.prefill(plan, target, draft, tokens, lengths, stop_ids=())
        return jaxspec.decode(plan, target, draft, state, count)

    compiled = jax.jit(checkify.checkify(run, checkify.index_checks))

    def call(tokens, lengths):
        tokens = np.pad(tokens, ((0, 0), (0, plan.max_context - tokens.shape[1])))
        error, state = compiled(target, draft, tokens, lengths)
        error.throw()
        return state

    return call


def checked_decode(plan, target, draft, prompts, count=None):
    return checked(plan, target, draft, count)(*padded(prompts))


def packing(plan, packs=True):
    """An engine's plan with packed prefill, which a CPU otherwise does without."""
    return dataclasses.replace(plan, cache=dataclasses.replace(plan.cache, packs_chunks=packs))


def long_passes(monkeypatch):
    """Give long packed passes to the XLA backend too, as the only one that is quick on a CPU."""
    monkeypatch.setattr("jaxspec.engine.packing.WITHOUT_LONG_PASS", ())


def abstract_store(plan):
    """The shapes of an engine's arrays on the device, for tracing its programs."""
    names = stored_names(plan, "slots", "snapshots", "automata", "log", "packed")
    return {name: jax.ShapeDtypeStruct(*plan.buffers[name][:2]) for name in names}


class ScriptedDraft(nnx.Module):
    """Proposes a fixed tree whose `right` nodes hold the true text, and whose others never do.

    `parents` lists nodes 1 and up. Its state records the tokens and features that were committed.
    """

    def __init__(self, texts, parents, right, chain=False, **spec):
        self.texts = jnp.asarray([text + [0] * (320 - len(text)) for text in texts])
        depths = [0]
        for parent in parents:
            depths.append(depths[parent] + 1)
        self.parents, self.depths = jnp.asarray(parents), jnp.asarray(depths[1:])
        rows = right if right and isinstance(right[0], list) else [right] * len(texts)
        self.right = jnp.asarray(
            [[node + 1 in row for node in range(len(parents))] for row in rows]
        )
        self.chain = chain
        state = (
            BufferSpec("tokens", ("batch", "capacity"), "int32"),
            BufferSpec("features", ("batch", "capacity", "features"), "float32"),
        )
        self.spec = DraftSpec(
            "scripted", 4, **{"max_topk": 16, "taps": (1,), "state": state} | spec
        )

    def propose(self, plan, target, state, context):
        truth = jnp.take_along_axis(
            self.texts, context.lengths[:, None] + self.depths[None], axis=1
        )
        wrong = (truth + 1 + jnp.arange(len(self.parents))[None] % 7) % plan.target.vocab_size
        tokens = jnp.where(self.right, truth, wrong)
        parents = None if self.chain else jnp.broadcast_to(self.parents, tokens.shape)
        return Proposal(tokens, parents), state

    def commit(self, plan, target, state, rows):
        at = (rows.sequences[:, None], rows.start[:, None] + jnp.arange(rows.tokens.shape[1])[None])
        return {
            "tokens": state["tokens"].at[at].set(rows.tokens),
            "features": state["features"].at[at].set(rows.features.astype(jnp.float32)),
        }


def random_tree(rng, depth, topk, nodes):
    """Parents of a tree within the limits, and a random path from its root."""
    parents, depths = [], [0]
    while len(depths) < nodes:
        free = [n for n, d in enumerate(depths) if d < depth and parents.count(n) < topk]
        parents.append(int(rng.choice(free)))
        depths.append(depths[parents[-1]] + 1)
    path = [int(rng.integers(1, nodes))]
    while parents[path[-1] - 1]:
        path.append(parents[path[-1] - 1])
    return parents, path


def true_texts(target, prompts, count=48, **options):
    return [ids + plain(target, ids, count, **options).tokens for ids in prompts]


def scripted_chain(texts, depth, right, **spec):
    """A chain whose first `right` tokens are true: one number, or one for each text."""
    counts = right if isinstance(right, list) else [right] * len(texts)
    rows = [list(range(1, count + 1)) for count in counts]
    return ScriptedDraft(texts, list(range(depth)), rows, chain=True, **spec)


@functools.cache
def golden_target():
    return jaxspec.load_target(GOLDEN / "target")


def expected(case):
    return load_file(GOLDEN / case / "expected.safetensors")


def edit_json(path, **changes):
    """Set keys of a JSON file. None removes one."""
    values = json.loads(path.read_bytes()) | changes
    path.write_text(
        json.dumps({k: v for k, v in values.items() if k not in changes or v is not None})
    )


def golden_copy(tmp_path, case, tensors=None, **changes):
    """A golden checkpoint with changes to its config, and `tensors` applied to its weights."""
    folder = shutil.copytree(GOLDEN / case, tmp_path / case, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    if tensors:
        weights = load_file(folder / "model.safetensors") | tensors
        save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    return folder


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }} {{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def add_tokenizer(folder, size=96, stem="w", template=CHAT_TEMPLATE):
    """Give a checkpoint a tokenizer whose words are `w5`, `w6` and so on."""
    words = ["<unk>", "<s>", "</s>", "user", "assistant", *(f"{stem}{i}" for i in range(5, size))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": words[i], "special": True} | flags for i in (1, 2)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {w: i for i, w in enumerate(words)},
            "unk_token": "<unk>",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = {"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def word_target(tmp_path, template=CHAT_TEMPLATE, weights="abstract"):
    """A one-layer target with the tokenizer of `add_tokenizer`."""
    folder = add_tokenizer(golden_copy(tmp_path, "target", num_hidden_layers=1), template=template)
    return jaxspec.load_target(folder, weights=weights)
