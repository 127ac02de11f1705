"""Both consoles in a real browser, by keyboard alone, from login to a finished run's report."""

import os
from pathlib import Path

import pytest

from benchmarks.standing import LocalConsortium, until
from secure_fed.app.console.accounts import Accounts
from secure_fed.audit.verify import audit
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study.study import Study
from tests.browser import BROKEN_IMAGES, OVERFLOWING, launched

HOSTILE = '<script>alert(1)</script><img src="//x.invalid/a" onerror="alert(2)">{{ 7*7 }}'
WIDTHS = {"desktop": 1280, "phone": 360}
FOCUSED = (
    "() => document.activeElement.matches('a, button, summary') && document.activeElement.innerText"
)
UNLABELLED = (
    "[...document.querySelectorAll('input:not([type=hidden])')].filter(i => !i.labels.length)"
)


class Visitor:
    """Someone at a console who has no mouse. Set SCREENSHOTS to a folder to see what they see."""

    def __init__(self, browser, group, party, view):
        self.url = until(lambda: group.events(party, "console"))[-1]["url"]
        self._password = Accounts(group.folder / party / "state").create("officer", reset=True)
        self.party, self.view, self.faults = party, view, []
        self.page = page = browser.new_page(viewport={"width": WIDTHS[view], "height": 800})
        page.set_default_timeout(300_000)
        page.on("dialog", lambda dialog: (self.faults.append("dialog"), dialog.dismiss()))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", lambda said: "Policy" in said.text and self.faults.append(said.text))
        page.route(
            lambda url: not url.startswith(self.url),
            lambda asked: (self.faults.append(asked.request.url), asked.abort()),
        )

    def log_in(self):
        self.page.goto(self.url)
        self.sees("Log in", "login")
        self.page.wait_for_selector("input:focus")
        self.page.keyboard.type("officer")
        self.page.keyboard.press("Tab")
        self.page.keyboard.type(self._password)
        with self.page.expect_navigation():
            self.page.keyboard.press("Enter")

    def presses(self, text, *, navigates=True):
        """Tab to the control whose text begins so, and press Enter."""
        for _ in range(80):
            self.page.keyboard.press("Tab")
            if (self.page.evaluate(FOCUSED) or "").startswith(text):
                break
        else:
            pytest.fail(f"Tab never reaches {text!r} on {self.page.url}")
        if not navigates:
            return self.page.keyboard.press("Enter")
        with self.page.expect_navigation():
            return self.page.keyboard.press("Enter")

    def sees(self, text, name):
        """Wait for the page to show this by itself, and check the page at both widths."""
        until(lambda: text in self.page.inner_text("body"))
        assert self.page.evaluate(BROKEN_IMAGES) == self.page.evaluate(UNLABELLED) == []
        for view in sorted(WIDTHS, key=self.view.__eq__):
            self.page.set_viewport_size({"width": WIDTHS[view], "height": 800})
            assert self.page.evaluate(OVERFLOWING, True) == [], (name, view)
            if folder := os.environ.get("SCREENSHOTS"):
                file = Path(folder, f"{self.party}-{name}-{view}.png")
                self.page.screenshot(path=file, full_page=True)
        assert self.faults == []


def test_from_login_to_a_finished_runs_report(tmp_path):
    with launched() as browser, LocalConsortium(tmp_path, cap=8).start() as group:
        north = Visitor(browser, group, "north", "desktop")
        south = Visitor(browser, group, "south", "phone")
        centre = Visitor(browser, group, COORDINATOR, "desktop")
        for visitor in (north, south, centre):
            visitor.log_in()
        north.sees("Nothing is waiting", "empty")
        first = group.submit({"purpose": f"Describe the patients. {HOSTILE}"})
        for visitor in (north, south):
            visitor.sees(HOSTILE, "inbox")
            visitor.presses("Describe the patients")
            visitor.sees("How the data was read", "proposal")
            visitor.presses("Approve")
            visitor.sees("You approved this", "approved")
        centre.sees("2 of 3 sites approved", "studies")
        centre.presses("Describe the patients")
        centre.sees("Not yet answered", "study")
        group.approve(first, "east")
        for visitor in (north, south):
            visitor.sees("Read this site's report", "finished")
            visitor.presses("What left this site")
            visitor.sees("Verified", "sent")
            visitor.presses("Budget")
            visitor.sees("ε = 7 is left of 8", "budget")
            visitor.presses("Log")
            visitor.sees("officer (console)", "log")
            visitor.presses("Members")
            visitor.sees(group.inbox("east").identity.card.fingerprint, "members")
            visitor.presses("Runs")
            visitor.sees("Finished", "runs")
            visitor.presses("Describe the patients")
            visitor.presses("Read this site's report")
            visitor.sees("What left this site", "report")
        centre.sees("Read the report", "finished")
        centre.presses("Members")
        centre.sees("Online", "members")
        centre.page.go_back()
        centre.presses("Read the report")
        centre.sees("Table 1", "report")

        second = group.submit({"purpose": "Once more, under the rule.", "privacy.epsilon": 2})
        group.finish(second)
        assert group.reach("north", second, "finished").decided_by == "the rule small studies"
        group.analyst().follow(second, tmp_path / "results")
        assert not (tmp_path / "results" / COORDINATOR).exists()
        assert (tmp_path / "results/report.html").exists()
        study = Study.load(tmp_path / "results/study.toml")
        assert audit(group.joint_folder(second), study=study).verdict[0] == "Verified"
        assert [each.epsilon for each in group.inbox("east").budget.charges()] == [1, 2]
