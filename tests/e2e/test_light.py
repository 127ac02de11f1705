"""The light distribution, with every package that it does not declare made unimportable."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import numpy as np
import pytest

import secure_fed
from benchmarks import light_size
from tests import examples, outcomes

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


def run_light(code, *arguments, folder=None):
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
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_has_the_full_distributions_version_and_some_of_its_requirements():
    assert LIGHT["version"] == FULL["version"]
    assert set(LIGHT["dependencies"]) < set(FULL["dependencies"])
    extras = dict(LIGHT["optional-dependencies"])
    own = {name: extras.pop(name) for name in extras.keys() & FULL["optional-dependencies"].keys()}
    assert own.items() <= FULL["optional-dependencies"].items()
    assert set(LIGHT["dependencies"]).union(*extras.values()) == set(FULL["dependencies"])


def test_it_sums():
    code = "import secure_fed.aggregation as a, secure_fed as s; print(s.secure_sum([[1]] * 3))"
    assert run_light(code) == "[3.]\n"


def test_a_sum_that_needs_an_extra_says_how_to_install_it():
    code = """
from secure_fed import InputError, secure_sum
try:
    secure_sum([[1]] * 3, "ckks")
except InputError as error:
    print(error)
"""
    assert "pip install 'tenseal" in run_light(code)


def test_it_audits_and_checks_epsilon(tmp_path):
    audit = "from secure_fed.app.cli import main; main()", "audit"
    said = run_light(
        *audit, ROOT / "tests/stored/07914b3/deployed/run", "--html", tmp_path / "a.html"
    )
    assert (said.startswith("Partly checked: "), "Its ledger gives ε = 7.9" in said) == (True, True)


COMMANDS = """
import contextlib, io, json, sys
from secure_fed.app import cli
found = []
for command in sys.argv[1:]:
    sys.argv, said = ["secure-fed", *command.split()], io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            cli.main()
        except SystemExit as stopped:
            found.append([stopped.code, said.getvalue()])
print(json.dumps(found))
"""
SITES = "--site a.csv --site b.csv --site c.csv"
NETWORK_LIBRARIES = {"torch", "torchvision", "opacus", "timm", "sklearn"}


def imported_by(folder, *commands):
    """The packages that these commands import in the full install. Each must succeed."""
    code = f"{COMMANDS}print(*{{name.partition('.')[0] for name in sys.modules}})"
    words = [sys.executable, "-c", code, *commands]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    found, packages = done.stdout.splitlines()
    assert [each for each in json.loads(found) if each[0]] == []
    return set(packages.split())


def test_it_drafts_checks_fits_predicts_and_scores_as_the_full_install_does(tmp_path):
    outcomes.write_hospitals(tmp_path, "survival", rows=400)
    commands = [
        f"init {SITES} --time days --label status --method cox",
        "doctor study.toml --data a.csv",
        "simulate study.toml --out run",
        "predict run outside.csv --out risks.csv",
        "evaluate run outside.csv --out scores",
        "audit run",
        "status run",
        "simulate study.toml --out noised --set privacy.epsilon=30 --set method=statistics",
    ]
    api = "from secure_fed import load_model\nmodel = load_model('run')\n"
    api += "print(model.predict(model.read('outside.csv')[:]).tolist())"
    found, risks = run_light(COMMANDS + api, *commands, folder=tmp_path).splitlines()
    assert [each for each in json.loads(found) if each[0]] == []
    as_module = secure_fed.load_model(tmp_path / "run").predict(tmp_path / "outside.csv")
    assert json.loads(risks) == pytest.approx(as_module.numpy(), rel=1e-12)
    written = np.loadtxt(tmp_path / "risks.csv", delimiter=",", skiprows=1)[:, 1:]
    assert written == pytest.approx(as_module.numpy(), rel=1e-7)
    assert json.loads((tmp_path / "scores/metrics.json").read_text())["concordance"] > 0.75


def test_what_needs_torch_says_how_to_install_it_in_one_line(table_study, tmp_path):
    examples.run(table_study, tmp_path / "run", {"rounds": 1})
    refused = [
        "simulate study.toml --out other",
        "sweep study.toml --out other",
        "predict run a.csv --out other.csv",
        "evaluate run a.csv --out other",
        "export run --out other.pt2",
        "attack study.toml --out other",
        "demo --out other",
    ]
    *found, doctor = json.loads(
        run_light(COMMANDS, *refused, "doctor study.toml --data a.csv", folder=tmp_path)
    )
    for status, said in found:
        assert status == 2
        assert re.fullmatch(r"error: .* lacks \w+; install it with: .* install 'torch>=.*\n", said)
    assert not list(tmp_path.glob("other*"))
    assert doctor[0] == 0
    assert re.search(r"warn +model .* lacks torch.*80 rows fit the study", doctor[1], re.DOTALL)


def test_the_full_install_imports_no_network_library_for_an_analysis(table_study, tmp_path):
    commands = [
        f"init {SITES} --label outcome --method glm --out glm.toml",
        "doctor glm.toml --data a.csv",
        "simulate glm.toml --out run",
        "plan glm.toml --set privacy.epsilon=8",
        "evaluate run target.csv --out scores",
    ]
    assert not imported_by(tmp_path, *commands) & (NETWORK_LIBRARIES | {"dask", "pandas"})


def test_a_table_network_predicts_with_torch_alone(table_study, tmp_path):
    examples.run(table_study, tmp_path / "run", {"rounds": 1})
    found = imported_by(tmp_path, "predict run a.csv --out a-predicted.csv")
    heavy = {"torch", "torchvision", "opacus", "timm", "sklearn", "dask", "matplotlib"}
    assert found & heavy == {"torch"}


@pytest.mark.slow
def test_a_real_light_install_is_small_and_runs_the_clinical_example(tmp_path):
    light_size.install(venv := tmp_path / "venv")
    assert light_size.megabytes(venv) < light_size.LIMIT_MB
    assert not [name for name in NETWORK_LIBRARIES if any(venv.glob(f"lib/*/*/{name}"))]
    environment = {"PATH": f"{venv / 'bin'}:{os.defpath}", "HOME": str(tmp_path)}
    for command in (
        ["sh", ROOT / "examples/clinical/study.sh", "out"],
        ["secure-fed", "sweep", "out/study.toml", "--epsilon", "inf", "--out", "sweep"],
        ["secure-fed-light", "audit", "out/run"],
    ):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert "treatment" in (tmp_path / "out/run/weighted/coefficients.csv").read_text()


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
    assert LIGHT["scripts"] == dict.fromkeys(
        ["secure-fed", "secure-fed-light"], *FULL["scripts"].values()
    )
