"""Compiles calls to machine code for a GPU that is not here. It needs JAX's CUDA plugin.

It takes one call of each kind, and as many random ones as it is told:

python -m tests.kernels.compile_calls sm_80 100
"""

import sys

import jax
from jax.experimental import topologies

import jaxops
from jaxops._core.chip import target_chip
from tests.kernels.calls import allclose, one_of_each_kind, random_call, random_fused_call

# XLA's description of a GPU. The sizes that are not the chip's only steer XLA's own kernels.
DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{chip.name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: {chip.multiprocessors}
  threads_per_core_limit: {chip.threads_per_multiprocessor}
  shared_memory_per_core: {chip.shared_memory_bytes}
  shared_memory_per_block_optin: {chip.shared_memory_bytes}
  shared_memory_per_block: 49152
  threads_per_block_limit: 1024 threads_per_warp: 32 fpus_per_core: 64
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 2000000000000 l2_cache_size: 40000000 clock_rate_ghz: 1.4
  device_memory_size: 80000000000
}}
"""


def compile_calls(count):
    chip = target_chip()
    major, minor = chip.compute_capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    description = DESCRIPTION.format(chip=chip, major=major, minor=minor, features=features)
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("device",)), jax.P())
    draws = (random_call, random_fused_call)
    drawn = (draw(seed, chip, most_elements=10**8) for seed in range(count) for draw in draws)
    # Only in large arrays do allclose's blocks stop one another.
    for call in (*one_of_each_kind(chip), allclose((1, 2**28), 0, 0), *drawn):
        compiled = jax.jit(call.fn, in_shardings=sharding).lower(*call.types).compile()
        assert "mosaic_gpu" in compiled.as_text()
    print(f"compiled {count} random calls for {chip.name}")


if __name__ == "__main__":
    with jaxops.target(sys.argv[1]):
        compile_calls(int(sys.argv[2]))
