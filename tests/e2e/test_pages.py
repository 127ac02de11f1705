"""Pages in a real browser. The tests of a sweep, the attacks and the demo open their own."""

import re
import shutil

import pytest

from secure_fed import Study, simulate
from secure_fed.app.evaluation import evaluate
from secure_fed.audit.verify import audit
from secure_fed.clients.dataset import load_site_data
from secure_fed.protocols.identity import Identity
from secure_fed.reports.approval import write_summary
from secure_fed.reports.audit import write_audit_page
from secure_fed.reports.site import write_site_pages
from tests import examples
from tests.browser import faults_of, launched

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


def test_the_check_finds_each_kind_of_fault(browser, tmp_path):
    (page := tmp_path / "bad.html").write_text(
        "<!doctype html><script>alert(1); missing()</script><img src='absent.png'>"
        "<div class='wide' style='overflow-x: auto'><p style='width: 700px'>wide</p></div>"
        "<p style='width: 400px'>narrower</p>"
    )
    kinds = {fault.split(":")[0] for fault in faults_of(browser, page)}
    assert kinds >= {"script", "dialog", "request", "overflow on phone", "overflow on A4"}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Of a study under DP whose names are long, or are markup."""
    folder = tmp_path_factory.mktemp("pages")
    keys = examples.table_study(folder).as_written
    for name in ("a", "b", "c", "d", "target"):
        path = folder / f"{name}.csv"
        path.write_text(path.read_text().replace("ward", HOSTILE).replace("yes", f"yes{HOSTILE}"))
    keys["data"]["columns"][HOSTILE] = keys["data"]["columns"].pop("ward")
    keys["data"]["classes"] = ["no", f"yes{HOSTILE}"]
    keys["sites"]["W" * 64] = keys["sites"].pop("d")
    dropout = {"site": "W" * 64, "round": 2}
    more = {"method": "gala", "privacy.epsilon": 8, "evaluation.holdout": 0.3, "purpose": HOSTILE}
    study = Study(keys).replace(
        more | {"simulation.dropouts": [dropout], "aggregation.threshold": 3}
    )
    run, plan = simulate(study, folder / "run", progress=False).path, study.compiled.plan
    site = shutil.copytree(run / "sites/a", folder / "a")
    shutil.copy(run / "model.safetensors", site)
    write_site_pages(plan, "a", site, load_site_data(plan, "a", folder / "a.csv"))
    write_summary(plan, folder / "plan.html")
    write_audit_page(audit(run), folder / "audit.html")
    evaluate(run, folder / "target.csv", folder / "evaluation")
    return study, folder


@pytest.mark.parametrize(
    "name",
    [
        "plan.html",
        "run/report.html",
        "run/model-card.html",
        "a/report.html",
        "a/model-card.html",
        "audit.html",
        "evaluation/report.html",
    ],
)
def test_a_page(browser, pages, name):
    assert faults_of(browser, pages[1] / name) == []


def test_the_pages_of_a_regression(browser, pages, tmp_path):
    study = pages[0].replace(
        {"method": "glm", "privacy": {}, "simulation": {}, "aggregation": {}, "rounds": 20}
    )
    run, plan = simulate(study, tmp_path / "run", progress=False).path, study.compiled.plan
    site = shutil.copytree(run / "sites/a", tmp_path / "a")
    shutil.copy(run / "model.safetensors", site)
    write_site_pages(plan, "a", site, load_site_data(plan, "a", pages[1] / "a.csv"))
    assert "likely too good" in (site / "report.html").read_text()
    for page in (run / "report.html", run / "model-card.html", site / "report.html"):
        assert faults_of(browser, page) == []


def test_a_plan_prints_on_one_sheet(browser, table_study, tmp_path):
    cards = {f"sites.{n}.card": Identity.generate(n, 1).card.pin for n in "abcd"}
    study = table_study.replace(cards | {"method": "gala", "privacy.epsilon": 8})
    write_summary(study.compiled.plan, path := tmp_path / "plan.html")
    page = browser.new_page()
    page.goto(path.as_uri())
    for paper in ("A4", "Letter"):
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) == 1
