"""The light distribution, with every package that it does not declare made unimportable."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from tests import examples

ROOT = Path(__file__).parents[2]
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
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    command = [sys.executable, "-c", f"{hide}; {code}", *map(str, arguments)]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_has_the_full_distributions_version_and_some_of_its_requirements():
    assert LIGHT["version"] == FULL["version"]
    assert set(LIGHT["dependencies"]) < set(FULL["dependencies"])


def test_it_sums():
    code = "import secure_fed.aggregation as a, secure_fed as s; print(s.secure_sum([[1]] * 3))"
    assert run_light(code) == "[3.]\n"


def test_it_audits_and_says_that_it_has_no_accountant(table_study, tmp_path):
    audit = "from secure_fed.app.light import main; main()", "audit"
    deployed = ROOT / "tests/stored/5b35fa4/finished-deployment/run"
    assert run_light(*audit, deployed, "--html", tmp_path / "page.html").startswith("Verified: ")
    examples.run(table_study, tmp_path / "run", {"rounds": 1, "privacy.epsilon": 8})
    assert run_light(*audit, tmp_path / "run").startswith("Simulation, except for ε: ")
