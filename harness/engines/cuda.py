"""The GPU and the CUDA toolkit of this machine."""

import ctypes
import os
import re
import shutil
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
    major, minor, reason = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    if status := driver.cuInit(0) or driver.cuDeviceComputeCapability(
        ctypes.byref(major), ctypes.byref(minor), 0
    ):
        driver.cuGetErrorString(status, ctypes.byref(reason))
        said = (reason.value or b"an error").decode()
        raise EngineError(f"--cuda needs a GPU, and NVIDIA's driver says: {said}. {advice}")
    return f"{major.value}{minor.value}"


def architectures(given: str, detect: bool) -> str:
    if given:
        return " ".join(re.findall(r"[0-9]+[a-z]?", given.replace(".", ""))) or given
    try:
        return capability() if detect else PORTABLE_ARCH
    except EngineError:
        return PORTABLE_ARCH


def nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    if home:
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def wheel_prefixes() -> list[Path]:
    """NVIDIA's wheels, which supply cuBLAS and cuRAND to a toolkit without them."""
    found = [p.parent for root in sys.path for p in Path(root, "nvidia").glob("*/include")]
    return [p for p in sorted(found) if any(p.glob("lib/libcu[br][la][an][sd].so*"))]
