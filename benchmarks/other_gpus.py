"""Compile a model's prefill and rounds for an NVIDIA GPU that is not at hand. Nothing is run.

    python benchmarks/other_gpus.py {8.0,8.6,8.9,10.0,12.0} TARGET [DRAFT] [--batch 1]

It needs `jax[cuda13]`, and no GPU. Only the models' configs are read. The portable kernels go through
CUDA's assembler for the given compute capability, within that GPU's shared memory. To see each kernel's
registers and spills, set MOSAIC_GPU_DUMP_PTXAS=1.
"""

import argparse
import functools
import os
import types
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

import jaxspec
import pallas_kernels
from pallas_kernels.instruction_sets import HOPPER, portable_set

SMEM_KB = {"8.0": 163, "8.6": 99, "8.9": 99, "10.0": 227, "12.0": 99}
"""The most shared memory of a thread block, from NVIDIA's CUDA programming guide."""

# Only the capability and the shared memory decide what compiles. The other figures guide XLA's cost model.
DESCRIPTION = """
platform_name: "CUDA"  dnn_version_info {{ major: 9 }}  runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {smem}  shared_memory_per_core: {smem}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 1536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536  core_count: 128  fpus_per_core: 128
  memory_bandwidth: 1000000000000  l2_cache_size: 40000000  clock_rate_ghz: 2
  device_memory_size: 1000000000000
}}"""


def decode(plan, target, draft, tokens):
    state = jaxspec.prefill(plan, target, draft, tokens, tokens[:, 0])
    return jaxspec.decode(plan, target, draft, state).tokens


def count_kernels(gpu, target, draft, batch):
    """Compile, and return the program's launches of Pallas kernels."""
    major, minor = capability = tuple(map(int, gpu.split(".")))
    smem, features = SMEM_KB[gpu] * 1024, "ACCELERATED_FEATURES" if capability >= HOPPER else "NONE"
    description = DESCRIPTION.format(major=major, minor=minor, features=features, smem=smem)
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    there = jax.sharding.SingleDeviceSharding(topology.devices[0])
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there),
        (target, draft, jax.ShapeDtypeStruct((batch, 4), "int32")),
    )
    # jaxspec and Mosaic both ask the default device what to trace, so they are told of the absent one.
    device = types.SimpleNamespace(platform="gpu", compute_capability=gpu, memory_stats=dict)
    with (
        mock.patch.object(jax, "local_devices", return_value=[device]),
        mock.patch.object(utils, "_infer_arch", return_value=capability),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", smem),
    ):
        kernels = pallas_kernels.pallas(instructions=portable_set(capability))
        sizes = {"batch": batch, "max_context": 2048, "memory_limit": 1e12}
        run = functools.partial(decode, jaxspec.make_plan(target, draft, backend=kernels, **sizes))
        lowered = jax.jit(run, compiler_options=jaxspec.compiler_options()).lower(*arguments)
    return lowered.compile().as_text().count('custom_call_target="mosaic_gpu')


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gpu", choices=SMEM_KB, help="its compute capability")
parser.add_argument("target")
parser.add_argument("draft", nargs="?", default="ngram")
parser.add_argument("--batch", type=int, default=1)
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16", weights="abstract")
draft = jaxspec.load_draft(args.draft, target, weights="abstract")
launches = count_kernels(args.gpu, target, draft, args.batch)
print(f"Compute capability {args.gpu}: compiled, with {launches} launches of Pallas kernels")
