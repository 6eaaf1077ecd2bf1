import gc
import os
import tempfile
from pathlib import Path

import jax
import pytest

from benchmarks import shared

jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests' time is nearly all compilation, which these two cut to a third.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # later versions lack the flag
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# Tracing makes millions of objects, and notes the call stack of each operation.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Otherwise the first process to find a GPU takes most of its memory, and the workers get none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    """The workers, which inherit the folder, share what they compile in this run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_report_header():
    return f"device: {shared.machine()}"


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    """Compiled code uses up memory mappings, of which Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    count = maps.read_bytes().count(b"\n") if maps.exists() else 0
    if count > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
