"""The light distribution, with every package that it does not declare made unimportable."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOP = ("clients", "coordinator", "protocols", "threat_models")
FULL, LIGHT = (
    tomllib.loads((ROOT / path).read_text())["project"]
    for path in ("pyproject.toml", "light/pyproject.toml")
)


def named(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def with_their_own(requirements):
    names = {
        named(each)
        for each in requirements
        if not re.search(";.*(extra|python_version|Windows|win32)", each)
    }
    return names.union(*(with_their_own(requires(name) or ()) for name in names))


def run_light(code, *arguments):
    allowed = with_their_own(LIGHT["dependencies"]) | {"secure-fed"}
    owners = packages_distributions()
    hidden = [module for module in owners if allowed.isdisjoint(map(named, owners[module]))]
    hide = f"""
import sys
class Hide:
    def find_spec(name, *_):
        if name in {hidden}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Hide)
"""
    command = [sys.executable, "-c", hide + code, *map(str, arguments)]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_has_the_full_distributions_version_and_some_of_its_requirements():
    assert LIGHT["version"] == FULL["version"]
    assert set(LIGHT["dependencies"]) < set(FULL["dependencies"])


def test_it_sums():
    code = "import secure_fed.aggregation as a, secure_fed as s; print(s.secure_sum([[1]] * 3))"
    assert run_light(code) == "[3.]\n"


def test_it_audits_and_checks_epsilon(tmp_path):
    audit = "from secure_fed.app.light import main; main()", "audit"
    said = run_light(
        *audit, ROOT / "tests/stored/07914b3/deployed/run", "--html", tmp_path / "a.html"
    )
    assert (said.startswith("Partly checked: "), "Its ledger gives ε = 7.9" in said) == (True, True)


@pytest.fixture(scope="module")
def unzipped(tmp_path_factory):
    """The source as a ZIP or a checkout on Windows has it: each link is a small text file."""
    folder = tmp_path_factory.mktemp("unzipped")
    for name in ("secure_fed", "light", *TOP):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for name in TOP:
        (folder / "secure_fed" / name).unlink()
        (folder / "secure_fed" / name).write_text(f"../{name}")
    return folder


def files_in_wheel(source, out):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(out.iterdir())) as wheel:
        return sorted(name for name in wheel.namelist() if ".dist-info/" not in name)


def test_both_wheels_are_whole_without_links_and_share_no_file(unzipped, tmp_path):
    full = files_in_wheel(unzipped, tmp_path / "full")
    assert full == files_in_wheel(ROOT, tmp_path / "checkout")
    assert {f"secure_fed/{name}/__init__.py" for name in TOP} <= set(full)
    light = files_in_wheel(unzipped / "light", tmp_path / "light")
    assert light == ["secure_fed_light.pth", *(f"secure_fed_light/{name}" for name in full)]
    assert FULL["scripts"].keys().isdisjoint(LIGHT["scripts"])
