"""What a machine offers a GPU build of torch, and the remedy for each thing that it lacks."""

import grp
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

ROCM_INDEX = "https://download.pytorch.org/whl/rocm7.2"
_AMD_VENDOR = "0x1002"
_STRIX_HALO = "gfx1151"
_VISIBILITY = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class DeviceFile:
    path: str
    group: str
    is_open_to_us: bool


@dataclass(frozen=True)
class Host:
    kernel: str
    environment: Mapping[str, str]
    rocm: str | None
    cuda: str | None
    """The release that torch was built for, if any."""
    has_amd_card: bool
    amd_files: list[DeviceFile]
    nvidia_files: list[DeviceFile]
    has_triton: bool
    has_compiler: bool
    has_python_headers: bool
    kernel_cache: Path
    kernel_cache_is_usable: bool

    @classmethod
    def inspect(cls, root: Path = Path("/")) -> "Host":
        """Touches no GPU, so it works where that would crash."""

        def files(*patterns: str) -> list[DeviceFile]:
            paths = sorted(path for pattern in patterns for path in root.glob(pattern))
            return [_device_file(path, root) for path in paths]

        vendors = root.glob("sys/class/drm/card*/device/vendor")
        home = Path(os.environ.get("TRITON_HOME", "~")).expanduser()
        cache = Path(os.environ.get("TRITON_CACHE_DIR", home / ".triton/cache")).absolute()
        existing = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
        is_executable = not os.statvfs(existing).f_flag & getattr(os, "ST_NOEXEC", 0)
        return cls(
            kernel=platform.release(),
            environment=os.environ,
            rocm=getattr(torch.version, "rocm", None) or torch.version.hip,
            cuda=torch.version.cuda,
            has_amd_card=any(path.read_text().strip() == _AMD_VENDOR for path in vendors),
            amd_files=files("dev/kfd", "dev/dri/renderD*"),
            nvidia_files=files("dev/nvidiactl", "dev/nvidia[0-9]*"),
            has_triton=find_spec("triton") is not None,
            has_compiler=any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))),
            has_python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
            kernel_cache=cache,
            kernel_cache_is_usable=os.access(existing, os.W_OK) and is_executable,
        )

    @property
    def has_kfd(self) -> bool:
        return any(file.path == "/dev/kfd" for file in self.amd_files)

    @property
    def has_gpu(self) -> bool:
        return self.has_amd_card or self.has_kfd or bool(self.nvidia_files)


def _device_file(path: Path, root: Path) -> DeviceFile:
    gid = path.stat().st_gid
    group = next((group.gr_name for group in grp.getgrall() if group.gr_gid == gid), str(gid))
    return DeviceFile(f"/{path.relative_to(root)}", group, os.access(path, os.R_OK | os.W_OK))


def access_faults(host: Host) -> Iterator[str]:
    """Why torch may see no GPU."""
    if not host.has_gpu:
        yield (
            "No AMD or NVIDIA GPU is visible. A container needs /dev/kfd and /dev/dri passed in "
            "for AMD, or the NVIDIA container toolkit."
        )
        return
    if host.rocm or not host.nvidia_files:
        yield from _amd_faults(host)
    elif not host.cuda:
        yield "This torch has no CUDA support. Install PyPI's build of it."
    for file in host.amd_files if host.rocm else host.nvidia_files:
        if not file.is_open_to_us:
            yield (
                f"This user may not open {file.path}. Run `sudo usermod -aG {file.group} $USER` "
                "and log in again, or give a container that group's number."
            )
    for name in _VISIBILITY:
        if (value := host.environment.get(name)) in ("", "-1"):
            yield f"{name} is {value or 'empty'}, which hides every GPU. Unset it."


def _amd_faults(host: Host) -> Iterator[str]:
    if not (host.has_amd_card or host.has_kfd):
        yield "This torch is built for ROCm, but the GPU is NVIDIA's. Install PyPI's build of it."
        return
    if not host.rocm:
        yield f"This torch has no ROCm support. Install the build from {ROCM_INDEX}."
    if not host.has_kfd:
        yield "/dev/kfd is missing. Load the amdgpu driver, or pass it to the container."
    elif len(host.amd_files) == 1:
        yield "/dev/dri has no render node. Pass /dev/dri to the container."
    if host.environment.get("HSA_OVERRIDE_GFX_VERSION") == "":
        yield "HSA_OVERRIDE_GFX_VERSION is empty, which hides every GPU. Unset it."


def kernel_faults(host: Host, architecture: str) -> Iterator[str]:
    """Why kernels may fail on a GPU that torch sees."""
    if not host.has_triton:
        yield "Triton is missing. Reinstall torch's GPU build, which brings the right one."
    if not host.has_compiler:
        yield "Triton needs a C compiler. Install gcc and libc6-dev."
    if not host.has_python_headers:
        yield "Triton needs Python's headers. Install python3-dev."
    if not host.kernel_cache_is_usable:
        yield (
            f"Triton cannot write and run files in {host.kernel_cache}. Point TRITON_CACHE_DIR "
            "at a folder where it can."
        )
    if architecture != _STRIX_HALO:
        return
    if _numbers(host.rocm or "")[:2] in ((7, 0), (7, 1), (7, 9), (7, 10)):
        yield f"{_STRIX_HALO} crashes on ROCm {host.rocm}. Install torch from {ROCM_INDEX}."
    if host.rocm == "7.2.0":
        yield f"ROCm 7.2.0 has faults on {_STRIX_HALO}. Install a torch built on 7.2.1 or later."
    release = _numbers(host.kernel)
    is_fixed_oem = host.kernel.endswith("-oem") and release >= (6, 14, 0, 1018)
    if release < (6, 18, 4) and not is_fixed_oem:
        yield (
            f"{_STRIX_HALO} is unstable on Linux {host.kernel}. Install 6.18.4 or later, or "
            "Ubuntu's OEM kernel 1018 or later."
        )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
