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
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    places = [
        *(f"{prefix}/bin/nvcc" for prefix in wheel_prefixes()),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    return next(filter(None, map(shutil.which, places)), None)


def wheel_prefixes() -> list[Path]:
    """NVIDIA's wheels, which can supply the whole toolkit or only cuBLAS and cuRAND."""
    libraries = (f"nvidia/*/lib/lib{name}.so*" for name in ("cublas", "curand"))
    found = (
        file for pattern in libraries for root in sys.path for file in Path(root).glob(pattern)
    )
    return sorted({file.absolute().parents[1] for file in found})
