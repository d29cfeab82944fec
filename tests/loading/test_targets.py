"""Checkpoints as they are found, and as they go wrong."""

import json
import os
import socket
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxspec import CheckpointError, load_target
from jaxspec.loading.source import INDEX
from tests.support import (
    GOLDEN,
    TINY,
    add_tokenizer,
    edit_json,
    golden_copy,
    golden_target,
    tiny_target,
)

UP = "model.layers.3.mlp.up_proj.weight"


def assert_same_model(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)  # the structures hold the configs


@pytest.fixture
def sharded(tmp_path):
    folder = golden_copy(tmp_path, "target")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def test_shards_load_like_one_file(sharded):
    assert_same_model(load_target(sharded), golden_target())


def test_a_missing_shard(sharded):
    (sharded / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lacks part-1\.safetensors.*Download every shard"):
        load_target(sharded)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("part-0.safetensors", "lacks the tensor extra"),
        ("../other.safetensors", "checkpoint's folder"),
    ],
)
def test_an_index_that_points_wrong(sharded, place, message):
    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map=places | {"extra": place})
    with pytest.raises(CheckpointError, match=message):
        load_target(sharded)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard(sharded, kept):
    shard = sharded / "part-2.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"part-2\.safetensors is truncated.*again"):
        load_target(sharded)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("model.safetensors", b"version https://git-lfs", "git lfs pull"),
        ("config.json", None, "config.json is missing"),
        ("config.json", b'{"a": ', "config.json is not valid JSON"),
        ("config.json", b"[]", "no JSON object"),
        pytest.param("config.json", b"[" * 100_000, "nested beyond the limit", id="nested"),
        ("config.json", b"\xff\xfe{", "not UTF-8"),
        ("tokenizer.json", b"{}", "tokenizer.json is not a tokenizer"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    path = golden_copy(tmp_path, "target") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        load_target(path.parent)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        (
            {UP: np.zeros((64, 31), np.float32)},
            rf"{UP} in model.safetensors has the shape \[64, 31\], not \[64, 32\]",
        ),
        ({UP: np.zeros((64, 32), np.uint8)}, f"{UP} in model.safetensors is U8"),
        ({UP + "_extra": np.zeros(1, np.float32)}, f"{UP}_extra is not part of this model"),
        ({UP + "_scale": np.zeros(1, np.float32)}, f"{UP} in model.safetensors is F32, not F8"),
        ({UP: None, "renamed": np.zeros(1, np.float32)}, f"{UP} is missing.*renamed is not part"),
        ({UP: None, "model.norm.weight": None}, f"{UP} is missing; model.norm.weight is missing"),
    ],
)
def test_tensors_must_match_the_config(tmp_path, tensors, message):
    """H5."""
    with pytest.raises(CheckpointError, match=message):
        load_target(golden_copy(tmp_path, "target", tensors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type="gpt2" is not supported.*LlamaForCausalLM'),
        ({"architectures": ["Qwen3DSparkModel"]}, "load_draft"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*NVFP4 or FP8"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "32"}, "whole number"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, 'rope_scaling.rope_type="dynamic"'),
        ({"is_causal": False}, "is_causal"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers=1000000"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"eos_token_id": [1, 64]}, "outside the vocabulary"),
    ],
)
def test_unsupported_configs(changes, message):
    """H4."""
    with pytest.raises(CheckpointError, match=message):
        load_target(TINY | changes, weights="abstract")


YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"rope_theta": 1000000, "rope_scaling": None}, {"rope_parameters": {"rope_theta": 1e6}}),
        ({}, {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}),
        (
            {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4}},
            {"rope_parameters": {"rope_theta": 1e6, "rope_type": "yarn"} | YARN},
        ),
        (
            {"dtype": None, "torch_dtype": "bfloat16"},
            {"dtype": "bfloat16", "torch_dtype": "float32"},
        ),
        ({"head_dim": None}, {"head_dim": 128}),
        ({"model_type": "llama", "head_dim": None}, {"model_type": "llama", "head_dim": 8}),
        ({"num_key_value_heads": None}, {"num_key_value_heads": 4}),
        ({"sliding_window": 4, "use_sliding_window": False}, {}),
        ({"architectures": ["FSDPQwen3ForCausalLM"]}, {}),
        ({"eos_token_id": 2}, {"eos_token_id": [2, 2]}),
    ],
)
def test_spellings_load_alike(one, other):
    """H4."""
    a, b = (load_target(TINY | c, weights="abstract") for c in (one, other))
    assert jax.tree.flatten(a) == jax.tree.flatten(b)


def test_the_rotary_base_is_read():
    """H4."""
    assert tiny_target(rope_theta=1e6).stack.spec != tiny_target().stack.spec


def test_generation_config_gives_the_stop_tokens(tmp_path):
    folder = golden_copy(tmp_path, "target")
    (folder / "generation_config.json").write_bytes(b'\xef\xbb\xbf{"eos_token_id": [9, 7]}\r\n')
    assert load_target(folder, weights="abstract").stop_ids == (7, 9)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    assert load_target(folder, weights="abstract").stop_ids == (2,)


def test_the_tokenizers_end_is_a_stop_token_too(tmp_path):
    folder = add_tokenizer(golden_copy(tmp_path, "target", eos_token_id=5))
    (folder / "generation_config.json").unlink()
    assert load_target(folder, weights="abstract").stop_ids == (2, 5)
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert load_target(folder, weights="abstract").stop_ids == (2, 9)


def test_a_tied_head_is_stored_once(tmp_path):
    embedding = np.asarray(golden_target().embedding)
    for head, stored in ((None, False), (embedding, False), (embedding + 1, True)):
        folder = golden_copy(tmp_path, "target", {"lm_head.weight": head}, tie_word_embeddings=True)
        target = load_target(folder)
        assert (target.lm_head is not None) == stored
        np.testing.assert_array_equal(target.head, embedding + stored)


def test_dtypes(tmp_path):
    target = load_target(GOLDEN / "target", "bfloat16")
    np.testing.assert_array_equal(
        target.head, np.asarray(golden_target().head).astype(ml_dtypes.bfloat16)
    )
    assert tiny_target(weights="abstract", dtype="float16").spec.dtype == "float32"
    with pytest.raises(CheckpointError, match="dtype='float16' is not supported"):
        load_target(GOLDEN / "target", "float16")


def test_random_weights_follow_the_seed():
    assert_same_model(load_target(TINY, weights="random"), tiny_target())
    assert (tiny_target(seed=1).head != tiny_target().head).any()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("~nobody-at-all/x", {}, "does not exist"),
        ("./no/such/folder", {}, "does not exist"),
        (GOLDEN / "target" / "model.safetensors", {}, "is a file"),
        (TINY, {}, "config alone"),
        (TINY, {"weights": "zeros"}, "weights='zeros'"),
        (TINY | {"vocab_size": 2**40}, {"weights": "random"}, "on a device that has"),
    ],
)
def test_bad_sources(source, options, message):
    with pytest.raises(CheckpointError, match=message):
        load_target(source, **options)


def test_no_network(tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        hub |= {"HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "*", "no_proxy": "*"}
        command = [sys.executable, "-m", "jaxspec", "generate", "Hello"]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert done.returncode == 2
    assert "could not be downloaded" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
