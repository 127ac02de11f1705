"""What the package's shape promises: one home for each name, no torch for review, one import."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tomlkit

from secure_fed import Study
from secure_fed.learning.networks import measure
from secure_fed.plan.network import MEASURED_SHAPES, shapes_of
from tests import examples
from tests.plan.measured_shapes import measured

ROOT = Path(__file__).parents[2]
TOP = ("clients", "coordinator", "protocols", "threat_models")
SOURCES = [p for top in ("secure_fed", *TOP) for p in (ROOT / top).rglob("*.py")]


def python(code, folder, *path):
    code = f"import sys; sys.path[1:1] = {list(map(str, path))}\n{code}"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["gala", "ckks"])
def test_a_name_is_spelt_in_few_files(name):
    files = [p for p in SOURCES if p.parent.name not in ("upgrade", "threat_models")]
    assert 0 < sum(bool(re.search(f"[\"']{name}[\"']", p.read_text())) for p in files) <= 4


def test_only_the_upgrade_package_names_an_earlier_format():
    earlier = re.compile(r"(?i)(format|version)[ _][12]\b|\bleg(_|\b)|farewell|inherit")
    naming = [p for p in SOURCES if earlier.search(p.read_text())]
    assert naming
    assert [p for p in naming if p.parent.name != "upgrade"] == []


@pytest.mark.parametrize(
    "model",
    [
        *({"name": name} for name in ("cnn", "conv4", "digit5", "resnet18", "hog")),
        *({"name": "cnn", "norm": norm} for norm in ("batch", "layer", "group-hbin")),
        {"name": "resnet18", "freeze": "stage2"},
        {"name": "resnet50", "freeze": "none"},
    ],
    ids=str,
)
def test_the_shapes_in_a_plan_are_those_of_the_network(model):
    data = {"kind": "images", "classes": ["a", "b"], "image_size": 36}
    plan = Study(
        {"data": data, "sites": {s: {"rows": 9} for s in "abc"}, "model": model}
    ).compiled.plan
    assert shapes_of(plan.data, plan.model) == measure(plan.data, plan.model)


def test_the_table_of_shapes_is_what_the_real_modules_measure():
    assert json.loads(MEASURED_SHAPES.read_text()) == measured()


def test_only_tasks_declarations_and_init_name_a_task():
    name = re.compile(r'"(classification|multilabel|regression|survival)"')
    files = [p for p in SOURCES if p.parent.name not in ("tasks", "upgrade", "drafting")]
    files = [p for p in files if not p.name.startswith("view")]  # a formula decides its task
    files = [p for p in files if p.parent.name != "threat_models"]  # they make up studies
    lines = [line for p in files for line in p.read_text().splitlines() if name.search(line)]
    declaring = re.compile(r"tasks=|_TASKS = |COLUMNS = |measure = ")  # the last two head a curve
    assert lines
    assert [line for line in lines if not declaring.search(line)] == []


def test_the_commands_for_review_and_enrolment_import_no_torch(table_study, tmp_path):
    examples.run(table_study, tmp_path / "run", {"privacy.epsilon": 3, "rounds": 1})
    study = tomlkit.parse((tmp_path / "study.toml").read_text())
    study["privacy"]["epsilon"] = 3
    (tmp_path / "study.toml").write_text(tomlkit.dumps(study))
    commands = [
        "--help",
        "plan study.toml --set privacy.epsilon=3 --set method=gala",
        "audit run",
        "identity a --out a",
        "enroll study.toml a/a.card",
        "budget --identity a heart --epsilon 8",
    ]
    code = f"""
from secure_fed.app import cli
for command in {commands}:
    sys.argv = ["secure-fed", *command.split()]
    try:
        cli.main()
    except SystemExit as stopped:
        assert (stopped.code, "torch" in sys.modules) == (0, False), command
"""
    python(code, tmp_path, ROOT)


RUN = """
import secure_fed
assert secure_fed.__file__.startswith(sys.path[1])
assert abs(secure_fed.secure_sum([[0.1], [0.2], [0.3]])[0] - 0.6) < 1e-6
study = secure_fed.Study.load("study.toml", {"rounds": 1})
print(secure_fed.simulate(study, "run", progress=False).metrics["method"])
"""


def test_a_wheel_runs_among_files_of_the_folders_names_and_with_a_method_deleted(
    table_study, tmp_path
):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "wheel"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next((tmp_path / "wheel").iterdir())) as wheel:
        wheel.extractall(installed := tmp_path / "installed")
    assert [p.name for p in installed.iterdir() if p.suffix != ".dist-info"] == ["secure_fed"]
    for name in TOP:
        (tmp_path / f"{name}.py").write_text("raise ImportError('the user has this name')")
    shutil.rmtree(installed / "secure_fed/methods/gala")
    registry = installed / "secure_fed/plan/registry.py"
    registry.write_text(re.sub(r'\n +"gala": .*', "", registry.read_text()))
    assert python(RUN, tmp_path, installed) == "copa\n"
