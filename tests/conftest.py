import os
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from secure_fed.app import cli, logs
from secure_fed.learning import machine
from secure_fed.privacy import randomness
from secure_fed.protocols import fixed_point
from tests import examples
from tests.plugins import lab  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # Subprocesses too: the last bits of a model depend on it.


@pytest.fixture(autouse=True)
def repeat_noise(request):
    """Stand in for the system's entropy where it decides a result, so that no test passes by luck.

    Keys and masks keep the real one, and so does any other process. Call it to draw the same again.
    """
    entropy = random.Random()

    def rewind():
        entropy.seed(f"{os.environ.get('TEST_SEED', 0)} {request.node.nodeid}")
        torch.manual_seed(entropy.getrandbits(32))

    rewind()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(randomness, "os", SimpleNamespace(urandom=entropy.randbytes))
        patch.setattr(fixed_point, "os", SimpleNamespace(urandom=entropy.randbytes))
        patch.setattr(machine, "secrets", SimpleNamespace(randbits=entropy.getrandbits))
        yield rewind


@pytest.fixture(scope="session")
def drafted_tables(tmp_path_factory):
    examples.table_study(folder := tmp_path_factory.mktemp("drafted"))
    return folder


@pytest.fixture
def table_study(drafted_tables, tmp_path):
    """A copy of one draft, since drafting takes longer than most tests do."""
    for path in drafted_tables.iterdir():
        content = path.read_bytes().replace(bytes(drafted_tables), bytes(tmp_path))
        (tmp_path / path.name).write_bytes(content)
    return examples.load_table_study(tmp_path)


@pytest.fixture
def image_study(tmp_path):
    return examples.image_study(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the CLI in `tmp_path`. Returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["secure-fed", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        logs.configure()  # a service's log format must not outlive its test
        return stopped.value.code, *capsys.readouterr()

    return run
