"""Install the light distribution in a new virtual environment, and measure that.

Usage: python -m benchmarks.light_size [FOLDER]. Give a folder to keep the environment.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

LIGHT = Path(__file__).parents[1] / "light"
LIMIT_MB = 450


def install(folder):
    """Make the environment as a user would, with pip and its compiled bytecode."""
    venv.create(folder, with_pip=True, symlinks=True)
    subprocess.run([folder / "bin/python", "-I", "-m", "pip", "install", "-q", LIGHT], check=True)


def megabytes(folder):
    """The space on disk as `du -m` counts it: whole blocks, in units of 2²⁰ bytes."""
    return sum(path.lstat().st_blocks * 512 for path in (folder, *folder.rglob("*"))) / 2**20


def main():
    with tempfile.TemporaryDirectory() as scratch:
        install(folder := Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())
        sizes = {path.name: megabytes(path) for path in folder.glob("lib/*/site-packages/*")}
        for name in sorted(sizes, key=sizes.get, reverse=True)[:20]:
            print(f"{sizes[name]:5.0f} MB  {name}")
        print(f"{megabytes(folder):5.0f} MB  in all, where the limit is {LIMIT_MB}")
        print(f"Its files hold {sum(p.lstat().st_size for p in folder.rglob('*')):,} bytes.")


if __name__ == "__main__":
    main()
