"""Examples in `--help`, completion, and the progress of long work."""

import itertools
import re
import shlex

import numpy as np
import pytest
import typer

from secure_fed import meter
from secure_fed.app import cli
from secure_fed.data.counting import rows_in
from tests import examples

COMMANDS = typer.main.get_command(cli.app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_it_accepts(command, name):
    status, out, _ = command(name, "--help")
    lines = re.findall(f"^ +secure-fed {name} (.*)", out.replace("\\\n", ""), re.MULTILINE)
    assert (status, bool(lines)) == (0, True)
    for line in lines:
        COMMANDS[name].make_context(name, shlex.split(line))


def test_the_shell_completes_a_command_and_an_option(command, monkeypatch):
    monkeypatch.setenv("_SECURE_FED_COMPLETE", "complete_bash")
    for typed, wanted in (("secure-fed with", "withdraw"), ("secure-fed status --j", "--json")):
        monkeypatch.setenv("COMP_WORDS", typed)
        monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
        assert command()[1].split() == [wanted]


def test_long_work_shows_its_share_and_the_time_left(table_study, command, tmp_path, monkeypatch):
    examples.run(table_study, tmp_path / "run", {"rounds": 1})
    examples.write_csv(tmp_path / "new.csv", examples.table_rows(0, 1023))
    predict = "predict", "run", "new.csv", "--out", "p.csv", "--force"
    clock = type("Clock", (), {"monotonic": lambda: 0})
    monkeypatch.setattr(meter, "time", clock)
    assert "Predicting" not in command(*predict)[2]
    clock.monotonic = itertools.count(step=20).__next__
    assert "Predicting: 256 rows, 25%; 1 min 0 s left\n" in command(*predict)[2]
    _, out, err = command("audit", "run")
    entries = re.search(r"([\d,]+) entries", out)[1]
    assert err.endswith(f"Verifying: {entries} entries, 100%; 0 s left\n")


def test_images_are_counted_without_being_read(image_study, tmp_path):
    assert rows_in(tmp_path / "a.npz", image_study.compiled.plan.data) == len(
        np.load(tmp_path / "a.npz")["y"]
    )
