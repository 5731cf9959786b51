"""Virtual devices for the JAX tests, and property tests that repeat exactly."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=64"
# With fewer threads than devices, queued collectives can deadlock on a small machine.
os.environ["PJRT_NPROC"] = "64"
os.environ["SCHEDC_CACHE_DIR"] = ""
# JAX's caches hold many objects, which each full collection walks.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def quick_code():
    """For tests that spend their time compiling: XLA's own passes all run, but LLVM's do not."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
