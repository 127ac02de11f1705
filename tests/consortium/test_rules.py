"""What a rule approves, what it never does, and what the inbox points out."""

import tomlkit

from benchmarks.standing import DATA, RULE, study_of
from secure_fed.clients.node.comparison import Difference, compare
from secure_fed.consortium.processes import JobResult
from secure_fed.consortium.studies import propose
from secure_fed.study.study import Study

EXACT = {"privacy.epsilon": float("inf")}
ONLY_NON_SMOKERS = {"data.columns.smoker.categories": ["no"]}


def test_a_rule_approves_only_what_it_may(bench):
    bench.reopen(rules=[RULE | {"datasets": ["heart", "registry"], "methods": ["statistics"]}])
    first = bench.study()
    assert "the first study" in first.note
    bench.inbox.approve(first.id, "officer")
    for keys, dataset, why in (
        ({"privacy.epsilon": 2.5}, "heart", "above the rule's 2"),
        (EXACT, "registry", "no differential privacy"),
        ({}, "registry", "has no cap"),
        ({"method": "glm"}, "heart", "does not list the method glm"),
        (ONLY_NON_SMOKERS, "heart", "reads the column 'smoker'"),
        ({"data.classes": ["no", "maybe"]}, "heart", "reads the outcome"),
    ):
        item = bench.study(keys, dataset)
        assert (item.state, why in item.note) == ("waiting", True), item.note
    fewer = {"data.columns": {"age": DATA["columns"]["age"]}, "privacy.epsilon": 2}
    items = [bench.study(fewer | {"purpose": purpose}) for purpose in "abc"]
    assert [item.state for item in items] == ["approved", "approved", "waiting"]
    assert (items[0].decided_by, "cap of 5" in items[2].note) == ("the rule small studies", True)


def test_a_rule_approves_no_cohort_that_no_person_has_seen(bench):
    def several(where):
        analysis = {"name": "a", "method": "statistics", "formula": "~ age", "where": where}
        keys = study_of().as_written | {"analyses": [analysis]}
        del keys["method"]
        return Study(keys)

    def offered(study):
        return bench.offer(bench.signed(propose(study, bench.inbox.consortium, None, again=True)))

    bench.inbox.approve(offered(several("age > 40")).id, "officer")
    assert offered(several("age > 40")).state == "approved"
    other = offered(several("age > 79"))
    assert (other.state, "selects rows by 'age > 79'" in other.note) == ("waiting", True)
    difference = Difference("analyses.a.where", "age > 40", "age > 79")
    assert compare(bench.inbox, other).differences == [difference]
    assert bench.study({"where": "age > 79"}).state == "waiting"


def test_nothing_that_a_node_sends_by_itself_depends_on_the_data_check(bench):
    described = bench.group.folder / "north/described.toml"
    described.write_text(tomlkit.dumps(study_of().as_written))
    bench.reopen(datasets={"heart": {"path": "heart.csv", "described_by": "described.toml"}})
    fits, misfits = bench.study({"privacy.epsilon": 3}), bench.study(ONLY_NON_SMOKERS)
    assert [item.check.fits for item in (fits, misfits)] == [True, False]
    poll = bench.link._poll()
    assert (poll.open, poll.decisions) == ([fits.id, misfits.id], [])
    # A rule answers before any row is read, and so answers alike for a file that cannot be read.
    (bench.group.folder / "north/heart.csv").write_text("age\n1")
    ruled = bench.study()
    assert (ruled.state, ("check_data", ruled.id) in bench.started) == ("approved", False)
    assert not bench.item(fits.id).check.fits  # the changed file was checked again


def test_a_failed_run_pauses_the_rules_until_a_person_approves_again(bench):
    bench.inbox.approve(bench.study().id, "officer")
    ruled = bench.begin(bench.study({"purpose": "By the rule"}).id)
    queued = bench.study({"purpose": "Approved before the other one fails"})
    bench.endings[ruled.id] = JobResult("error", "a cell cannot be read")
    bench.settle()
    assert (queued.state, bench.begin(queued.id).state) == ("approved", "declined")
    paused = bench.study({"purpose": "Another try"})
    assert (paused.state, "paused" in paused.note) == ("waiting", True)
    bench.inbox.approve(paused.id, "officer")
    assert bench.study({"purpose": "And another"}).state == "approved"


def test_the_inbox_shows_differences_and_near_repeats(bench, command):
    first = bench.inbox.approve(bench.study(EXACT, "registry").id, "officer")
    second = bench.study(EXACT | {"data.columns.age.range": [18, 79]}, "registry")
    found = compare(bench.inbox, second)
    assert found.differences == [Difference("data.columns.age.range", "18, 100", "18, 79")]
    assert [each.other.id for each in found.near_repeats] == [first.id]
    assert compare(bench.inbox, bench.study({}, "registry")).near_repeats == []
    node = "--node", "north/node.toml"
    assert f"NEARLY REPEATS {first.short}" in command("inbox", *node)[1]
    status, out, _ = command("inbox", second.short, *node)
    assert (status, "18, 79" in out, "What leaves each site" in out) == (0, True, True)
    assert command("decline", second.short, "--by", "the officer", *node)[0] == 0
    assert "declined by the officer (command line" in command("inbox", "--log", *node)[1]
    assert command("approve", second.short, *node)[::2] == (
        2,
        f"error: {second.short} is declined, so it cannot be approved\n",
    )
