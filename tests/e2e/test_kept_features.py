"""Whole runs and a site's report use the features that a node has kept."""

import sqlite3
from contextlib import closing

import pytest
import torch

from benchmarks.standing import SITES, LocalConsortium
from secure_fed import Study, load_model
from secure_fed.clients.dataset import load_site_data
from secure_fed.consortium.studies import propose
from secure_fed.learning.feature_store import FEATURES_FILE, keeping_features
from secure_fed.learning.text_encoder import TextEncoder
from secure_fed.reports import site as site_report
from tests import examples, texts


def entries(file):
    """An entry gets a new id whenever it is written."""
    with closing(sqlite3.connect(file)) as opened:
        return set(opened.execute("SELECT id, key FROM features"))


def test_a_sites_report_encodes_nothing_and_agrees_with_predict(tmp_path, monkeypatch):
    study = texts.text_study(tmp_path).replace({"evaluation.holdout": 0.3, "method": "fedavg"})
    plan, site, scored = study.compiled.plan, tmp_path / "run/sites/a", []
    data, score = load_site_data(plan, "a", tmp_path / "a.csv"), site_report.score_rows
    monkeypatch.setattr(site_report, "score_rows", lambda *g: scored.append(g[1]) or score(*g))
    with keeping_features(tmp_path / FEATURES_FILE, 10**6, "notes"):
        examples.run(study, tmp_path / "run")
        (site / "model.safetensors").write_bytes((tmp_path / "run/model.safetensors").read_bytes())
        wanted = load_model(site).predict(torch.from_numpy(data.held_out.x))
        monkeypatch.setattr(TextEncoder, "forward", None)
        site_report.write_site_pages(plan, "a", site, data)
    torch.testing.assert_close(torch.as_tensor(scored[0]), wanted, atol=1e-5, rtol=0)
    assert "What joining gained" in (site / "report.html").read_text()


@pytest.mark.slow
def test_a_nodes_second_study_encodes_only_the_new_rows(tmp_path):
    group, weights = LocalConsortium(tmp_path), [str(texts.tiny_encoder())]
    group.configure("coordinator", weights=weights)
    for seed, site in enumerate(SITES):
        examples.write_csv(tmp_path / site / "heart.csv", texts.note_rows(seed))
        group.configure(site, weights=weights, rules=[])
    group.configure(SITES[2], feature_cache_mb=0)
    sites = {site: {"rows": 60, "data": "heart"} for site in SITES}
    del (model := texts.model_keys())["encoder"]["repository"]
    study = Study({"data": texts.data_keys(), "sites": sites, "model": model})
    files = [tmp_path / site / "state" / FEATURES_FILE for site in SITES]

    def run(keys):
        analyst = group.analyst()
        proposed = propose(study.replace(keys), analyst.consortium, None, again=False)
        group.approve(proposal := analyst.submit(proposed, 1))
        group.finish(proposal)
        return [entries(file) for file in files[:2]]

    with group.start():
        first = run({"privacy.epsilon": 2})
        examples.write_csv(tmp_path / SITES[1] / "heart.csv", texts.note_rows(1, 63))
        second = run({"privacy.epsilon": 3, "evaluation.holdout": 0.4})
    assert [len(each) for each in (*first, *second)] == [60, 60, 60, 63]
    assert (first[0] == second[0], first[1] < second[1], files[2].exists()) == (True, True, False)
