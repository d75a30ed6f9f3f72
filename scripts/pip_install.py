"""`pip install`, in an environment that shares the checkout's one CPU build of torch.

On Linux, PyPI's torch brings gigabytes of CUDA libraries, and our side of a check runs on the
CPU. `./run` and tox install through this script, so it uses only the standard library.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip"]


def wanted_version() -> str:
    """TORCH_VERSION is for the tox environment that tests another release."""
    (pinned,) = re.findall(r"^torch==(\S+)$", (ROOT / "constraints.txt").read_text(), re.M)
    return os.environ.get("TORCH_VERSION", pinned)


def cpu_build(version: str) -> list[str]:
    """Pip's arguments for it. PyTorch's index is asked only if pip's own settings have none."""
    if sys.platform != "linux":  # there, PyPI's torch has no CUDA
        return [f"torch=={version}"]
    requirement = f"torch=={version}+cpu"
    offered = subprocess.run([*PIP, "index", "versions", "torch"], capture_output=True, text=True)
    if f"{version}+cpu" in re.split(r"[\s,]+", offered.stdout):
        return [requirement]
    return [requirement, "--index-url", CPU_INDEX]


def shared_torch(version: str, store: Path) -> Path:
    """The folder that holds torch alone. Its small requirements go into each environment."""
    build = f"{version}-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    folder = store / build / "site-packages"
    if folder.is_dir():
        return folder
    print(f"Installing torch {version} for the CPU into {store}, once.", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        arguments = ["--no-deps", "--no-compile", "--target", str(partial), *cpu_build(version)]
        if subprocess.run([*PIP, "install", *arguments]).returncode:
            sys.exit(
                f"Cannot install the CPU build of torch {version}. Check the network, or put its "
                "wheel in a folder and name that in PIP_FIND_LINKS."
            )
        partial.chmod(0o755)
        if not folder.is_dir():  # another environment may have been quicker
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def has_torch(version: str) -> bool:
    found = importlib.metadata.distributions(name="torch")
    return any(torch.version.partition("+")[0] == version for torch in found)


def main() -> None:
    version = wanted_version()
    if not has_torch(version):
        folder = shared_torch(version, ROOT / ".torch")
        Path(sysconfig.get_path("purelib"), "shared-torch.pth").write_text(f"{folder}\n")
    sys.exit(subprocess.run([*PIP, "install", *sys.argv[1:]]).returncode)


if __name__ == "__main__":
    main()
