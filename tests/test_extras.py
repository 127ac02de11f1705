"""A missing extra gets the command that installs it."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from secure_fed import InputError
from secure_fed.extras import EXTRAS, require

PROJECT = tomllib.loads((Path(__file__).parents[1] / "light/pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_gets_the_command_that_installs_what_pyproject_lists(extra, monkeypatch):
    module = next(iter(EXTRAS[extra]))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"This needs the extra .* lacks {module}") as refusal:
        require(extra, "This")
    command = shlex.split(str(refusal.value).partition("install it with: ")[2])
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert sorted(command[4:]) == sorted(PROJECT["optional-dependencies"][extra])
