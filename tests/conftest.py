import dataclasses
import gc
import json
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from shark.runtime import cpu, gpus
from shark.targets import CPU_TARGETS

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The frameworks' idle threads would spin beside the other tests.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARK_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def write_config(tmp_path):
    def write(*options, **rest):
        path = tmp_path / "tuning.json"
        path.write_text(json.dumps({"version": 1, **rest, "options": options}))
        return path

    return write


@pytest.fixture(params=["avx512", "avx2", "neon"])
def arch(request, monkeypatch):
    """Each instruction set's kernels. Where this CPU lacks it, LLVM maps the same vectors to those it has."""
    target, host = CPU_TARGETS[request.param], cpu.supported_targets()[0]
    if not cpu.runs(target):
        stand_in = dataclasses.replace(host, arch=target.arch, lanes=target.lanes, registers=target.registers, dots=())
        monkeypatch.setitem(CPU_TARGETS, target.arch, stand_in)
    return target.arch


def pytest_collection_finish():
    # The frameworks leave millions of objects, which every full collection would walk again.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus.find_gpus("cuda"):
        pytest.skip("There is no CUDA GPU.")
    if item.get_closest_marker("vulkan") and not gpus.find_gpus("vulkan"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "There is no Vulkan device. Install mesa-vulkan-drivers."
        )
