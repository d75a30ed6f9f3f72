"""The GPU and the CUDA toolkit of this machine."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness.errors import EngineError

PORTABLE_ARCH = "75"  # the oldest in CUDA 13. The driver compiles its PTX for any newer GPU.


def capability() -> str:
    """The first GPU's compute capability, such as 90."""
    advice = "Leave out --cuda to run on the CPU."
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise EngineError(f"--cuda needs a GPU, and no NVIDIA driver is here. {advice}") from None
    major = ctypes.c_int()
    minor = ctypes.c_int()
    status = driver.cuInit(0)
    if not status:
        status = driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    if status:
        reason = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(reason))
        said = (reason.value or b"an error").decode()
        raise EngineError(f"--cuda needs a GPU, and NVIDIA's driver says: {said}. {advice}")
    return f"{major.value}{minor.value}"


def architectures(given: str, detect: bool) -> str:
    """Return the capabilities to build for, such as "86 90": the user's, or else this GPU's."""
    if given:
        return " ".join(re.findall(r"[0-9]+[a-z]?", given.replace(".", ""))) or given
    try:
        return capability() if detect else PORTABLE_ARCH
    except EngineError:
        return PORTABLE_ARCH


def nvcc() -> str | None:
    """Find CUDA's compiler. Where CUDA_HOME is set, only that toolkit counts."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    places = [*_in_wheels("*/bin/nvcc"), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if found := shutil.which(str(place)):
            return found
    return None


def matching_wheels(compiler: str) -> list[Path]:
    """NVIDIA's wheels of cuBLAS and cuRAND for this compiler's major version.

    torch brings such wheels for its own version, which may need a newer driver.
    """
    if not shutil.which(compiler):
        return []
    banner = subprocess.run([compiler, "--version"], capture_output=True, errors="replace").stdout
    release = re.search(r"release (\d+)\.", banner)
    libraries = _in_wheels(f"*/lib/libcublas.so.{release[1]}") if release else []
    if not libraries:
        return []
    prefix = libraries[0].parents[1]
    # Before CUDA 13, each library has a folder of its own.
    return [prefix, prefix.with_name("curand")] if prefix.name == "cublas" else [prefix]


def _in_wheels(pattern: str) -> list[Path]:
    return [file.absolute() for root in sys.path for file in Path(root, "nvidia").glob(pattern)]
