"""Installs PyTorch for the tests if pip can get a CPU build. Without one, those tests skip."""

import importlib.util
import subprocess
import sys

VERSION = "2.13.0"

if __name__ == "__main__" and importlib.util.find_spec("torch") is None:
    wanted = f"torch=={VERSION}" + ("+cpu" if sys.platform == "linux" else "")
    command = [sys.executable, "-m", "pip", "install", "--quiet", wanted]
    if subprocess.run(command, capture_output=True).returncode:
        print(f"pip finds no {wanted}, so the tests with PyTorch will skip. To run them, install")
        print("PyTorch's CPU build into .venv, as pytorch.org describes.")
