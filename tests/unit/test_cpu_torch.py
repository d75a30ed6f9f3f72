"""Where ./run and tox take torch from. Both indexes are local folders."""

import os
import sys
import zipfile

import pytest

from scripts import pip_install

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyPI's has no CUDA")


def index(folder, *versions):
    """Wheels that say which index they came from."""
    (folder / "torch").mkdir(parents=True)
    names = [f"torch-{version}-py3-none-any.whl" for version in versions]
    for version, name in zip(versions, names, strict=True):
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr("torch.py", f"{version} from {folder.name}")
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    (folder / "torch/index.html").write_text("".join(f'<a href="{n}">{n}</a>' for n in names))
    return folder.as_uri()


@pytest.mark.parametrize(
    ("offered", "chosen"), [(["2.0.0", "1.0.0+cpu"], "pytorch"), (["2.0.0", "2.0.0+cpu"], "own")]
)
def test_pytorchs_index_serves_only_where_pips_settings_do_not(here, monkeypatch, offered, chosen):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_INDEX_URL", index(here / "own", *offered))
    monkeypatch.setattr(pip_install, "CPU_INDEX", index(here / "pytorch", "2.0.0+cpu"))
    folder = pip_install.shared_torch("2.0.0", here / "store")
    assert (folder / "torch.py").read_text() == f"2.0.0+cpu from {chosen}"
    monkeypatch.setattr(pip_install, "PIP", None)  # the next environment installs nothing
    assert pip_install.shared_torch("2.0.0", here / "store") == folder
