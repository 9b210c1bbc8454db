import pytest

import shark
from shark.runtime import gpus
from shark.runtime.devices import Device


@pytest.mark.parametrize(
    ("capability", "arch"),
    [
        ((7, 5), "sm_75"),
        ((8, 0), "sm_80"),
        ((8, 7), "sm_86"),
        ((9, 0), "sm_90"),
        ((10, 0), "sm_80"),
        ((12, 0), "sm_120"),
    ],
)
def test_the_target_for_each_cuda_generation(capability, arch):
    targets = gpus.cuda_targets(*capability)
    assert targets[0].arch == arch
    assert all(int(target.arch[3:]) <= capability[0] * 10 + capability[1] for target in targets)
    assert ("sm_90" in [target.arch for target in targets]) == (capability == (9, 0))


@pytest.mark.parametrize(
    ("vendor", "matrices", "sizes", "arch"),
    [
        ("0x10de", "yes", (32, 32, 32), "ampere"),
        ("0x10de", "no", (32, 32, 32), "pascal"),
        ("0x1002", "yes", (64, 32, 64), "rdna3"),
        ("0x1002", "no", (64, 64, 64), "vp_android_baseline_2022"),
        ("0x8086", "yes", (32, 8, 32), "pascal"),
    ],
)
def test_the_target_for_each_vulkan_device(vendor, matrices, sizes, arch):
    description = (
        "vendor_id: {}\nfeatures: cooperativeMatrix={}\nsubgroup: size={} minSubgroupSize={} maxSubgroupSize={}"
    )
    assert gpus.vulkan_targets(description.format(vendor, matrices, *sizes))[0].arch == arch


def test_device_names():
    names = ["gpu", "cuda:1", "vulkan", "Vulkan:2"]
    assert [str(Device.parse(name)) for name in names] == ["cuda:0", "cuda:1", "vulkan:0", "vulkan:2"]


@pytest.mark.parametrize("device", ["cuda:99", "vulkan:99"])
def test_a_missing_device_fails_before_the_model_is_read(device):
    with pytest.raises(shark.DeviceError, match=f"no device {device}. This machine has: cpu"):
        shark.SharkRunner("no such model", (), device)
