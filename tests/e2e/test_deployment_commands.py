"""Setting a deployment up, and what each command refuses before it connects."""

import io
import json
import re
import socket
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.parties import Deployment
from secure_fed import Study
from secure_fed.protocols.identity import Identity
from secure_fed.protocols.messages import COORDINATOR
from tests import examples


@pytest.fixture
def deployment(table_study, tmp_path):
    keys = {"deployment.join_seconds": 0.2, "privacy.epsilon": 10}
    deployment = Deployment(tmp_path / "study.toml", keys, policy=None)
    yield deployment
    deployment.stop()


def test_an_identity_is_private_and_is_never_replaced(command, tmp_path):
    status, out, _ = command("identity", "a", "--out", "id")
    key = tmp_path / "id/private-key.json"
    before = key.read_bytes()
    assert (status, key.stat().st_mode & 0o777) == (0, 0o600)
    assert re.search(r"([A-Z2-7]{4}-){5}[A-Z2-7]{4}", out)
    assert json.loads((tmp_path / "id/a.card").read_text()).keys() == {"format", "name", "card"}
    assert command("identity", "a", "--out", "id")[0] == 2
    assert key.read_bytes() == before


def test_enrolment_pins_cards_and_keeps_comments(command, table_study, tmp_path):
    for name, folder in [("a", "id"), ("a", "new"), ("z", "z")]:
        command("identity", name, "--out", folder)
    text = (tmp_path / "study.toml").read_text()
    status, _, err = command("enroll", "study.toml", "id/a.card")
    assert (status, "privacy.epsilon" in err, "secure-fed sweep" in err) == (2, True, True)
    assert (tmp_path / "study.toml").read_text() == text
    (tmp_path / "study.toml").write_text(text.replace("[privacy]", "[privacy]\nepsilon = inf"))
    before = Study.load("study.toml").digest
    assert "Still to enrol: coordinator, b, c, d" in command("enroll", "study.toml", "id/a.card")[1]
    assert "# Each site's rows are public" in (tmp_path / "study.toml").read_text()
    pinned = Study.load("study.toml").digest
    for card, message in [
        ("new/a.card", "--replace"),
        ("z/z.card", "no such site"),
        ("id/private-key.json", "holds private keys"),
        ("a.csv", "damaged"),
    ]:
        status, _, err = command("enroll", "study.toml", card)
        assert (status, message in err, Study.load("study.toml").digest) == (2, True, pinned)
    assert command("enroll", "study.toml", "new/a.card", "--replace")[0] == 0
    assert len({before, pinned, Study.load("study.toml").digest}) == 3


EXPIRED = Identity.generate(COORDINATOR, 1, datetime.now(UTC) - timedelta(days=9)).card.pin


@pytest.mark.parametrize(
    ("more", "policy", "message"),
    [
        (["--set", "aggregation.backend=plain"], "", "backend is plain"),
        (["--set", "data.reviewed=false"], "", "data.reviewed is false"),
        (["--set", "rounds=99"], "", "does not match this study's digest"),
        (["--set", f"coordinator.card={EXPIRED}"], "", "expires on"),
        (["--set", "sites.a.card=xyz"], "", "damaged"),
        (["--coordinator", "no port"], "", "HOST:PORT"),
        (["--approve", ""], "", "does not match"),
        ([], 'methods = ["gala"]', "the method copa"),
        ([], "backends = []", "the back end masked"),
        ([], 'backends = ["plain"]', "it should be 'masked' or 'ckks'"),
        ([], 'releases = ["update"]', "the step agreement"),
        (["--set", "aggregation.threshold=3"], "", "a threshold of 3, below 4"),
        (["--set", "aggregation.threshold=3"], "min_threshold = 4", "a threshold of 3"),
        (["--set", "aggregation.backend=ckks"], "", "the back end ckks"),
        (["--set", "privacy.epsilon=inf"], "", "training without differential privacy"),
        (["--set", "privacy.epsilon=10.5"], "", "training at ε = 10.5"),
        (["--set", "method=glm", "--set", "privacy={min_cell = 9}"], "", "min_cell of 9"),
        ([], 'min_threshold = "most"', 'it should be "all", or a number'),
        ([], "min_threshold = 2", 'it should be "all", or a number'),
        ([], "max_weight_ratio = 2", "a weight ratio of 4"),
        (
            ["--set", "privacy.epsilon=inf"],
            "max_epsilon = 3\ntraining_without_dp = true",
            "does not allow ε = inf",
        ),
        (
            ["--set", "privacy.epsilon=1", "--set", "privacy.delta=0.9"],
            "max_epsilon = 1",
            "δ = 0.9",
        ),
        (["--set", "privacy.epsilon=1", "--set", "privacy.delta=0.9"], "format = 1", "δ = 0.9"),
        ([], "max_delta = 1", "less than 1"),
        ([], "max_refusals = -1", "max_refusals"),
        ([], "min_treshold = 4", "did you mean min_threshold"),
    ],
)
def test_a_site_refuses_before_it_writes_or_dials(
    command, deployment, tmp_path, more, policy, message
):
    (tmp_path / "policy.toml").write_text(policy or "# the defaults")
    given = ["--approve", deployment.loaded.digest, "--policy", "policy.toml", *more]
    status, _, err = command(*deployment.arguments("a"), *given)
    assert (status, len(err.splitlines())) == (2, 1)
    assert message in err
    assert not deployment.out("a").exists()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_operator_sees_the_terms_and_approves_once(command, deployment, monkeypatch):
    arguments = deployment.arguments("a")
    status, out, err = command(*arguments)
    assert (status, "--approve DIGEST" in err) == (2, True)
    assert all(term in out for term in ("agreement", "update", "age ", deployment.loaded.digest))
    monkeypatch.setattr("sys.stdin", Terminal(f"yes\n{deployment.loaded.digest[:8]}\n"))
    assert "does not match" in command(*arguments)[2]
    assert "nothing answers at" in command(*arguments)[2]  # approved, so it dialled
    assert command(*arguments)[1] == ""  # and is not asked again
    assert (
        "has changed in rounds since it was approved" in command(*arguments, "--set", "rounds=9")[2]
    )


def test_the_operator_sees_how_the_file_was_read_before_approving(
    command, deployment, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.stdin", Terminal("no\n"))
    header, *rows = examples.table_rows(0)
    examples.write_csv(tmp_path / "a.csv", [header, *rows[:40], *(["", *r[1:]] for r in rows[40:])])
    _, *common = deployment.arguments("a")
    doctor, (_, _, log) = command("doctor", *common)[1], command("site", *common)
    gaps = "'age': 50% missing, 0% unknown"
    assert re.search(f"warn +data +{gaps}", doctor)
    assert f"warning: {gaps}" in log
    for text in (doctor, log):
        assert "80 rows were read" in text
        assert not re.search("warn.*'(ward|dose)'", text)
        assert "'dose': 10% missing" in text
    assert "does not match" in log.splitlines()[-1]


def test_a_sites_log_holds_no_cell_but_doctor_shows_it(command, deployment, tmp_path):
    examples.write_csv(
        tmp_path / "a.csv", [*examples.table_rows(0), ["Jo 1960", "1", "east", "no"]]
    )
    _, *common = deployment.arguments("a")
    err = command("site", *common, "--approve", deployment.loaded.digest, "--log", "json")[2]
    assert "line 82, column 'age'" in json.loads(err.splitlines()[-1])["message"]
    assert "Jo 1960" not in err
    assert "Jo 1960" in command("doctor", *common)[1]


def test_a_key_that_others_can_read_is_refused(command, deployment, tmp_path):
    (tmp_path / "a/identity/private-key.json").chmod(0o644)
    assert "chmod 600" in command(*deployment.arguments("a"))[2]


def test_the_coordinator_names_who_never_came_and_a_port_in_use(command, deployment):
    assert "absent: a, b, c, d" in command(*deployment.arguments(COORDINATOR))[2]
    assert "add --resume" in command(*deployment.arguments(COORDINATOR)[:-1])[2]
    with socket.create_server(("127.0.0.1", int(deployment.address.split(":")[1]))):
        assert "cannot listen" in command(*deployment.arguments(COORDINATOR))[2]


def test_doctor_names_each_cause(command, table_study, tmp_path, monkeypatch):
    deployment = Deployment(tmp_path / "study.toml")

    def failures(*more):
        status, out, _ = command("doctor", *deployment.arguments("a")[1:], *more)
        found = re.findall(r"^FAIL  (.{13})", out, re.MULTILINE)
        assert status == (2 if found else 0)
        return [name.strip() for name in found]

    assert failures() == ["port"]
    assert failures("--proxy", deployment.address) == ["proxy"]
    assert command("doctor", *deployment.arguments(COORDINATOR)[1:-1])[0] == 0
    deployment.start(COORDINATOR)
    try:
        deployment.await_event(COORDINATOR, "listening")
        assert failures() == []
        assert failures("--set", "rounds=7") == ["study digest"]
        assert failures("--data", "study.toml") == ["data"]
        assert failures("--set", f"coordinator.card={EXPIRED}") == ["expiry", "TLS"]
        assert failures("--set", f"sites.a.card={Identity.generate('a', 1).card.pin}") == ["pins"]
        monkeypatch.setattr("secure_fed.transport.rpc.dialer.WIRE_VERSION", 99)
        monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10}))
        assert failures() == ["versions", "disk space"]
    finally:
        deployment.stop()

    def no_such_name(*_):
        raise socket.gaierror

    monkeypatch.setattr("socket.getaddrinfo", no_such_name)
    assert "name look-up" in failures()
