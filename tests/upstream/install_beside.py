"""`pip install ARGUMENTS`, failing if that changes a package that was there, or adds an OpenCV."""

import json
import subprocess
import sys

PIP = [sys.executable, "-m", "pip"]


def packages():
    rows = json.loads(subprocess.check_output([*PIP, "list", "--format=json"]))
    return {(row["name"], row["version"]) for row in rows if row["name"] != "darknet-harness"}


before = packages()
subprocess.run([*PIP, "install", "--quiet", *sys.argv[1:]], check=True)
after = packages()
changed = (before - after) | {package for package in after - before if "opencv" in package[0]}
if changed:
    sys.exit(f"Installing us changed {sorted(changed)}.")
print(f"All {len(before)} packages are as they were.")
