"""The one list of risks and limits, from which each page selects those that concern its reader."""

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple

from secure_fed.plan.plan import Plan
from secure_fed.privacy.preflight import warnings_with_noise


class Page(Flag):
    """The pages that list risks."""

    APPROVAL = auto()
    RUN_REPORT = auto()
    SITE_REPORT = auto()
    RUN_CARD = auto()
    SITE_CARD = auto()
    AUDIT = auto()


class Risk(NamedTuple):
    """A risk, and the pages that state it. `applies` limits it to some studies.

    `brief` is its entry under `not_promised` in `plan --json`, which is the same for every study.
    """

    pages: Page
    text: str
    applies: Callable[[Plan], bool] | None = None
    brief: str = ""


_STUDY, _CARDS = Page.APPROVAL | Page.RUN_REPORT, Page.RUN_CARD | Page.SITE_CARD
_ADAPTED = "It is adapted to one target. It can reveal that target's data, which no ε covers."

RISKS = (
    Risk(
        Page.RUN_REPORT,
        "Comparing sums from before and after a dropout approximates the missing site's update, "
        "and a malicious coordinator can stage one.",
        lambda plan: plan.aggregation.threshold < len(plan.sites),
        "Without DP and below a threshold of all sites, a staged dropout reveals a site's update.",
    ),
    Risk(
        Page.RUN_REPORT,
        "A malicious coordinator can craft what the sites cannot check, and so extract rows.",
        lambda plan: bool(plan.unchecked),
        "Without DP, whatever the sites cannot check can be crafted to single out rows.",
    ),
    Risk(
        _STUDY,
        "A sum itself tells something about the sites in it, and with few sites a lot.",
        brief="Sums themselves leak, and with few sites a lot.",
    ),
    Risk(
        _STUDY,
        "Sites that collude with the coordinator can subtract themselves from a sum, and can "
        "defeat the other sites' checks.",
        brief="Sites that collude with the coordinator subtract themselves from a sum.",
    ),
    Risk(
        _STUDY, "A site can spoil the result with wrong data.", brief="A site can poison the model."
    ),
    Risk(
        Page.RUN_REPORT,
        "ε is for each {unit}, and does not cover the target, the declared rows, or anything in "
        "the study itself. It bounds what the leaks above can tell about one {unit} of a site.",
        lambda plan: plan.private,
        "DP is for each row, unless data.patient is set. Timing, presence and declared rows show.",
    ),
    Risk(
        Page.RUN_REPORT,
        "ε is not for each patient, so a patient with several rows is less protected.",
        lambda plan: plan.private and plan.unit == "row",
    ),
    Risk(Page.RUN_REPORT, "This run had no differential privacy.", lambda plan: not plan.private),
    Risk(Page.APPROVAL, "What has been summed cannot be taken back, even if a site withdraws."),
    Risk(
        _CARDS,
        "It comes from these sites' data alone. Before it informs any decision about a person, "
        "check it on data from where it will be used.",
    ),
    Risk(
        _CARDS, "Nothing here measures how it does in subgroups, such as by sex, age or ethnicity."
    ),
    Risk(_CARDS, "It knows only the ranges and categories above.", lambda p: bool(p.data.columns)),
    Risk(
        _CARDS,
        "DP's noise lowers its accuracy, and most of all for rare cases.",
        lambda p: p.private,
    ),
    Risk(
        _CARDS,
        "With no DP, it can reveal rows that it was made from. Share it as you would them.",
        lambda plan: not plan.private,
    ),
    Risk(Page.RUN_CARD, _ADAPTED, lambda plan: plan.declaration.needs_target or plan.adapts),
    Risk(
        Page.SITE_CARD,
        _ADAPTED,
        lambda plan: plan.declaration.needs_target or (plan.adapts and not plan.keeps_own_model),
    ),
    Risk(
        _CARDS,
        "Its sums had no protection: the coordinator saw each site's upload.",
        lambda plan: not plan.backend().protects,
    ),
    Risk(_CARDS, "No party could see another's data, so nobody has checked all of it for errors."),
    Risk(
        Page.AUDIT,
        "A ledger shows what the site's software recorded. It cannot show what left the machine "
        "by other ways.",
    ),
)


def risks_for(page: Page, plan: Plan | None = None) -> list[str]:
    """Return what a page states: any warnings of this study, and then its selection of `RISKS`."""
    risks = [risk for risk in RISKS if page in risk.pages]
    if plan is None:
        return [risk.text for risk in risks if risk.applies is None]
    texts = [r.text.format(unit=plan.unit) for r in risks if r.applies is None or r.applies(plan)]
    if page is Page.SITE_REPORT:
        return [*plan.warnings(), *texts]
    return [*warnings_with_noise(plan), *texts] if page in _STUDY else texts
