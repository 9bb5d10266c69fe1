"""Outside programs from PyPI, each in an environment of its own."""

import fcntl
import subprocess
import sys

from tests.support.processes import ROOT


def python_with(requirement):
    """The interpreter of an environment that holds `requirement`, made on first use."""
    home = ROOT / ".tools" / requirement.replace("==", "-")
    home.parent.mkdir(exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against the other test processes
        if not (home / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
            subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", requirement], check=True)
            (home / "installed").touch()
    return home / "bin/python"
