"""What a Flower server could learn of one node. Each attempt has a control that succeeds."""

import itertools

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secure_fed import InputError
from secure_fed.aggregation import client, upload
from secure_fed.aggregation.record import ClientRecord
from secure_fed.flower import SecureAggregation, SecureClientApp, reply, secure_aggregation_mod
from tests.flower.grid import MODEL, ROWS, Grid, arrays, make_app, secured


def without_limits(monkeypatch, grid):
    """Make the nodes take any terms, refuse what is past a bound, and do so without end."""
    monkeypatch.setattr(ClientRecord, "pin", lambda *_: True)
    monkeypatch.setattr(
        client, "contribution", lambda *given, clip: upload.contribution(*given, clip=False)
    )
    for context in grid.contexts.values():
        context.node_config["secure-fed-refusals"] = 1000


def answers(grid, inner=FedAvg, model=MODEL, config=None, **terms):
    """Whether node 2 uploads, in a Flower run of its own."""
    grid.next_run()
    grid.train(grid.secure(inner(), **terms), 1, model, train_config=ConfigRecord(config or {}))
    return not any(r.has_error() and r.metadata.src_node_id == 2 for r in grid.replies)


def bisect(is_enough):
    low, high, seen = 0, 1024, []
    while high - low > 1:
        middle = (low + high) // 2
        seen.append(is_enough(middle))
        low, high = (low, middle) if seen[-1] else (middle, high)
    return seen, high


def test_new_runs_with_other_bounds_do_not_find_a_nodes_size(tmp_path, monkeypatch):
    grid = secured(tmp_path)
    assert bisect(lambda guess: answers(grid, max_weight=guess))[0] == [True] + [False] * 9
    without_limits(monkeypatch, grid)
    assert bisect(lambda guess: answers(grid, max_weight=guess))[1] == ROWS[2]


@pytest.mark.parametrize(
    "change",
    [
        {"bound": 0.1},
        {"bits": 16},
        {"metrics": {"loss": 3}},
        {"model": MODEL | {"more": np.zeros(2)}},
        {"inner": lambda: FedAvg(weighted_by_key="loss")},
    ],
)
def test_a_node_keeps_to_the_terms_of_its_rosters_first_run(tmp_path, change, caplog):
    grid = secured(tmp_path)
    assert [answers(grid), answers(grid, **change), answers(grid)] == [True, False, True]
    assert "give `run` a new name" in caplog.text


def test_a_model_that_steers_the_update_across_the_bound_is_always_answered(tmp_path, monkeypatch):
    """Training ends at a value of the node's own, so the server's model sets the change."""
    grid = secured(tmp_path, change=lambda n, model: model | {"own": np.array(ROWS[n] / 1e4)})

    def is_enough(guess):
        return answers(grid, model=MODEL | {"own": np.array((guess + 0.5) / 1e4 - 0.2)})

    assert bisect(is_enough)[0] == [True] * 10
    without_limits(monkeypatch, grid)
    assert bisect(is_enough)[1] == ROWS[2]


def test_clipping_is_counted_in_the_sum_and_the_server_warns(tmp_path, caplog):
    def change(node, model):
        return model | {"weight": MODEL["weight"] + (5 if node == 1 else 0.1)}

    grid = secured(tmp_path, change=change)
    model = grid.train(grid.secure(FedAvg(), metrics={"loss": 3.5}), 1)
    moved = 0.1 + 0.1 * ROWS[1] / sum(ROWS.values())
    np.testing.assert_allclose(model["weight"], MODEL["weight"] + moved, atol=1e-6)
    assert grid.result.train_metrics_clientapp[1]["clipped-clients"] == 2
    assert grid.result.evaluate_metrics_clientapp[1]["clipped-clients"] == 1
    assert "2 of 4 nodes clipped" in caplog.text
    assert not grid.errors()


def test_an_update_that_is_not_finite_is_answered_and_voids_the_round(tmp_path, caplog):
    def change(node, model):
        return model | {"weight": model["weight"] * (np.nan if node == 2 else 1)}

    grid = secured(tmp_path, change=change)
    assert (grid.train(grid.secure(FedAvg()), 1), grid.errors()) == ({}, [])
    assert "1 of 4 nodes have no finite array weight" in caplog.text


def fails_unless_batches_fit(message, context, call_next):
    if context.node_id == 2 and message.content["config"]["batch"] < ROWS[2]:
        raise ValueError("too many rows")
    return call_next(message, context)


def test_errors_that_the_config_provokes_end_at_the_third_across_runs(tmp_path, monkeypatch):
    grid = secured(tmp_path, mods=[fails_unless_batches_fit])

    def is_enough(guess):
        return answers(grid, config={"batch": guess})

    assert bisect(is_enough)[0] == [True] + [False] * 9
    assert not is_enough(1000)
    without_limits(monkeypatch, grid)
    assert bisect(is_enough)[1] == ROWS[2]


def test_no_answer_to_a_query_leaves(tmp_path):
    def ask(grid):
        return grid.send_and_receive([Message(RecordDict(), 2, "query")], None)[0]

    assert ask(Grid(tmp_path / "plain", make_app())).content["metrics"]["num-examples"] == ROWS[2]
    assert ask(secured(tmp_path / "app")).error.reason == "refused"
    with_mod = Grid(tmp_path / "mod", make_app(mods=[secure_aggregation_mod]))
    assert ask(with_mod).error.reason == "refused"


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_error_in_the_lifespan_stays_at_the_node(tmp_path, when):
    def errors(kind):
        app = make_app(kind, mods=[secure_aggregation_mod])

        @app.lifespan()
        def lifespan(context):
            if when == "after":
                yield
            yield float("Jane Doe")

        grid = Grid(tmp_path / kind.__name__, app)
        grid.train(grid.secure(FedAvg()), 1)
        return set(grid.errors())

    assert "Jane Doe" in errors(ClientApp).pop()
    assert errors(SecureClientApp) == {"refused"}


class TwoRecords(FedAvg):
    def configure_train(self, *arguments):
        messages = list(super().configure_train(*arguments))
        messages[0].content["z"] = arrays(MODEL)
        return messages


def test_a_second_array_record_is_refused_by_the_strategy_and_by_the_nodes(tmp_path, monkeypatch):
    trained = []
    grid = secured(tmp_path, change=lambda node, model: trained.append(node) or model)
    with pytest.raises(InputError, match="several array records"):
        answers(grid, TwoRecords)
    monkeypatch.setattr(SecureAggregation, "_sample", lambda _, make, *given: list(make(*given)))
    assert (answers(grid, TwoRecords), trained) == (False, [])
    assert answers(grid)


def test_a_node_that_is_given_a_run_config_of_its_own_does_not_train(tmp_path):
    """With a learning rate of zero at all the others, the sum would be its update."""
    trained = []
    grid = secured(tmp_path, change=lambda node, model: trained.append(node) or model)
    for node, context in grid.contexts.items():
        context.run_config = {"rate": 0.1 if node == 2 else 0.0}
    assert (answers(grid), sorted(trained), len(grid.result.arrays)) == (False, [1, 3, 4], 0)
    grid.contexts[2].run_config = {"rate": 0.0}
    assert answers(grid)


def test_a_metric_that_one_node_alone_reports_has_no_mean(tmp_path, monkeypatch):
    def means(folder):
        grid = secured(folder, report=lambda node: {"auc": 0.75} if node == 1 else {})
        grid.train(grid.secure(FedAvg(), metrics={"auc": 1}), 1)
        return dict(grid.result.evaluate_metrics_clientapp[1])

    assert means(tmp_path / "default") == {}
    as_reported = reply._reported
    monkeypatch.setattr(reply, "_reported", lambda answer: {"auc": 0} | as_reported(answer))
    assert means(tmp_path / "zeros")["auc"] * sum(ROWS.values()) == pytest.approx(0.75 * ROWS[1])


def test_the_mean_of_recalls_does_not_give_each_nodes_own(tmp_path, monkeypatch):
    rows, cases, found = (311, 742, 95, 508), (23, 41, 13, 37), (17, 30, 9, 21)
    choices = np.array(list(itertools.product(*(range(count + 1) for count in cases))))
    means = choices / cases @ rows / sum(rows)
    true = np.divide(found, cases) @ rows / sum(rows)

    def closer_than_the_truth(folder):
        def report(node):
            recall = found[node - 1] / cases[node - 1]
            return {"num-examples": rows[node - 1], "recall": recall}

        grid = secured(folder, report=report)
        grid.train(grid.secure(FedAvg(), max_weight=1000, metrics={"recall": 1}), 2)
        first, second = (m["recall"] for m in grid.result.evaluate_metrics_clientapp.values())
        assert first == pytest.approx(true, abs=3e-3)
        assert second == pytest.approx(first, abs=1e-7), "asking again would average the noise"
        return np.sum(np.abs(means - first) < abs(true - first) - 1e-12)

    assert max(closer_than_the_truth(tmp_path / str(trial)) for trial in range(5)) > 50
    monkeypatch.setattr(reply, "METRIC_NOISE", 0)
    assert closer_than_the_truth(tmp_path / "exact") == 0


def test_an_accuracy_over_a_nodes_examples_stays_exact(tmp_path):
    right = {node: int(0.71 * rows) + node for node, rows in ROWS.items()}
    grid = secured(tmp_path, report=lambda n: {"accuracy": float(np.float32(right[n] / ROWS[n]))})
    grid.train(grid.secure(FedAvg(), metrics={"accuracy": 1}), 1)
    expected = sum(right.values()) / sum(ROWS.values())
    assert grid.result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(
        expected, abs=2e-8
    )
