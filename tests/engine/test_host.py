"""Each fault of a GPU host, and its remedy."""

from dataclasses import replace
from pathlib import Path

import pytest

from lwt_engine.devices.host import DeviceFile, Host, access_faults, kernel_faults

KFD = DeviceFile("/dev/kfd", "render", True)
RENDER = DeviceFile("/dev/dri/renderD128", "render", True)
NVIDIA = {
    "has_amd_card": False,
    "amd_files": [],
    "nvidia_files": [DeviceFile("/dev/nvidiactl", "root", True)],
}
STRIX_HALO = Host(
    kernel="6.18.4-arch1-1",
    environment={},
    rocm="7.2.1",
    cuda=None,
    has_amd_card=True,
    amd_files=[RENDER, KFD],
    nvidia_files=[],
    has_triton=True,
    has_compiler=True,
    has_python_headers=True,
    kernel_cache=Path("/cache"),
    kernel_cache_is_usable=True,
)


def faults(changes, architecture="gfx1151"):
    host = replace(STRIX_HALO, **changes)
    return [*access_faults(host), *kernel_faults(host, architecture)]


@pytest.mark.parametrize(
    ("changes", "architecture"),
    [
        ({}, "gfx1151"),
        ({"kernel": "6.14.0-1018-oem"}, "gfx1151"),
        ({"kernel": "7.0.1", "rocm": "7.11.0"}, "gfx1151"),
        ({"kernel": "5.15.0", "rocm": "7.0.2"}, "gfx942"),
        ({"environment": {"HIP_VISIBLE_DEVICES": "1"}}, "gfx1100"),
        (NVIDIA | {"rocm": None, "cuda": "13.0", "has_amd_card": True}, "sm_90"),
    ],
)
def test_a_sound_host_has_no_faults(changes, architecture):
    assert faults(changes, architecture) == []


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"has_amd_card": False, "amd_files": []}, "No AMD or NVIDIA GPU"),
        ({"amd_files": [RENDER]}, "/dev/kfd is missing"),
        ({"amd_files": [KFD]}, "no render node"),
        ({"amd_files": [RENDER, replace(KFD, is_open_to_us=False)]}, "usermod -aG render"),
        ({"rocm": None, "cuda": "13.0"}, "whl/rocm7.2"),
        (NVIDIA, "the GPU is NVIDIA's"),
        (NVIDIA | {"rocm": None}, "no CUDA support"),
        ({"environment": {"HSA_OVERRIDE_GFX_VERSION": ""}}, "HSA_OVERRIDE_GFX_VERSION is empty"),
        ({"environment": {"ROCR_VISIBLE_DEVICES": "-1"}}, "ROCR_VISIBLE_DEVICES is -1"),
        ({"has_triton": False}, "Triton is missing"),
        ({"has_compiler": False}, "Install gcc"),
        ({"has_python_headers": False}, "python3-dev"),
        ({"kernel_cache_is_usable": False}, "TRITON_CACHE_DIR"),
        ({"rocm": "7.1.25424"}, "crashes on ROCm 7.1"),
        ({"rocm": "7.10.0"}, "crashes on ROCm 7.10"),
        ({"rocm": "7.2.0"}, "7.2.1 or later"),
        ({"kernel": "6.18.3"}, "6.18.4 or later"),
        ({"kernel": "6.14.0-1017-oem"}, "6.18.4 or later"),
        ({"kernel": "6.17.0-1020-generic"}, "6.18.4 or later"),
    ],
)
def test_each_fault_has_its_one_remedy(changes, remedy):
    (fault,) = faults(changes)
    assert remedy in fault


def test_a_hosts_files_are_found(tmp_path):
    assert not Host.inspect(tmp_path).has_gpu
    for name in ("sys/class/drm/card1/device/vendor", "dev/kfd", "dev/dri/renderD128"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("0x1002\n")
    host = Host.inspect(tmp_path)
    assert (host.has_amd_card, host.has_kfd, host.nvidia_files) == (True, True, [])
    assert [file.path for file in host.amd_files] == [RENDER.path, KFD.path]
