"""The host memory that `load_target` takes for Qwen3.8-27B shapes in NVFP4.

python benchmarks/loading_memory.py

The checkpoint is a sparse file of zeros, so it needs no room on the disk. On a CPU, the figure
includes the weights themselves. Needs Linux.
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path

import jax
import qwen3_27b

import jaxspec
from jaxspec.display.tables import format_bytes
from jaxspec.layers.params import named_tensors
from jaxspec.loading.formats.tensors import DTYPES


def write_zeros(folder, config):
    """Returns each tensor's bytes."""
    abstract = jaxspec.load_target(config, weights="abstract")
    header, sizes = {}, []
    for name, x in jax.eval_shape(lambda model: dict(named_tensors(model)), abstract).items():
        dtype = next(key for key, kind in DTYPES.items() if kind == x.dtype)
        start = sum(sizes)
        sizes.append(x.size * x.dtype.itemsize)
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": (start, sum(sizes))}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + sum(sizes))
    (folder / "config.json").write_text(json.dumps(config))
    return sizes


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=qwen3_27b.NVFP4["num_hidden_layers"])
    config = qwen3_27b.NVFP4 | {"num_hidden_layers": parser.parse_args().layers}
    with tempfile.TemporaryDirectory() as folder:
        sizes = write_zeros(Path(folder), config)
        jax.device_put(0).block_until_ready()  # the runtime's own memory is not the loader's
        before = peak_bytes()
        jaxspec.load_target(folder)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    print(f"Weights {format_bytes(sum(sizes))}, the largest tensor {format_bytes(max(sizes))}")
    print(
        f"Peak host memory {format_bytes(peak_bytes())}, and {format_bytes(before)} before loading"
    )
