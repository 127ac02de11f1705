"""`secure-fed plan`: all that will leave each party. It reads the study, and no data."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from secure_fed.clients.assembly import privacy_plan
from secure_fed.clients.gate import contents
from secure_fed.protocols.backends import for_groups
from secure_fed.protocols.messages import COORDINATOR, Receipt
from secure_fed.protocols.pods import form_pods
from secure_fed.schedule import Step, broadcast_fields, steps_of
from secure_fed.schema.settings import Settings

FORMAT = 1

NOT_PROMISED = (
    "Without DP and below a threshold of all sites, a staged dropout reveals a site's update.",
    "Without DP, a crafted model or crafted notes, even shown to all, can single out rows.",
    "Sums themselves leak, and with few sites a lot.",
    "Sites that collude with the coordinator subtract themselves from a sum.",
    "A site can poison the model.",
    "DP is for each row, not each patient. Timing, presence and declared rows are visible.",
)


def make_plan(settings: Settings) -> dict[str, Any]:
    steps = steps_of(settings)
    plans = {site: privacy_plan(settings, site) for site in settings.sites}
    first = next(iter(plans.values()))
    shares = {
        step.name: sum(r.share for r in first.releases if r.step == step.name) if first else None
        for step in steps
    }
    return {
        "format": FORMAT,
        "study_digest": settings.digest().hex(),
        "method": settings.method,
        "rounds": settings.rounds,
        "sites": {site: plan and plan.summary() for site, plan in plans.items()},
        "site_fields": [f for step in steps for f in _fields(settings, step, shares[step.name])],
        "site_messages": list(_messages(settings, steps)),
        "coordinator_fields": [
            {"name": name, "shape": shape, "bytes": size, "recipient": "each site"}
            | {"protection": "none but TLS", "meaning": meaning}
            for name, (shape, size, meaning) in broadcast_fields(settings).items()
        ],
        "coordinator_learns": list(_learnt(settings, steps)),
        "warnings": list(warnings_for(settings)),
        "not_promised": NOT_PROMISED,
    }


def _fields(settings: Settings, step: Step, share: float | None) -> Iterator[dict[str, Any]]:
    backend, threshold = settings.aggregation.backend, settings.aggregation.threshold
    variants = [
        (step.by_group, for_groups(backend), 2, "when there are two groups"),
        (step.segments, backend, threshold, "when there are not" if step.by_group else None),
    ]
    for segments, protection, cohort, when in variants:
        for segment in segments:
            yield {
                "step": step.name,
                "name": segment.name,
                "shape": list(segment.shape),
                "bytes": math.ceil(segment.size * (8.06 if protection == "ckks" else 4)),
                "bound": segment.bound,
                "recipient": COORDINATOR,
                "protection": protection,
                "smallest_cohort": 1 if protection == "plain" else cohort,
                "epsilon_share": share,  # of the step as a whole
                "times": settings.rounds if step.rounds is None else len(step.rounds),
                "when": when,
            }


def _messages(settings: Settings, steps: tuple[Step, ...]) -> Iterator[dict[str, str]]:
    backend = settings.aggregation.backend
    used = [backend, *(for_groups(backend) for step in steps if step.by_group)]
    listed = ((kind, *said) for name in used for kind, said in contents(name).items())
    for kind, name, protection in dict.fromkeys(listed):
        if kind is not Receipt:
            recipient = (
                "peers, by way of the coordinator" if protection == "sealed" else COORDINATOR
            )
            yield {
                "kind": kind.kind(),
                "name": name,
                "protection": protection,
                "recipient": recipient,
            }


def _learnt(settings: Settings, steps: tuple[Step, ...]) -> Iterator[str]:
    whose = "Each site's own" if settings.aggregation.backend == "plain" else "The sum of"
    noised = ", noised" if settings.private else ""
    for step in steps:
        yield f"{whose} {step.meaning}{noised}."
    yield "Who takes part in each sum and when, and each site's declared rows."


def warnings_for(settings: Settings) -> Iterator[str]:
    sites, aggregation = len(settings.sites), settings.aggregation
    threshold = aggregation.threshold
    if aggregation.backend == "plain":
        yield "The back end is plain: the coordinator sees every site's update."
    if aggregation.backend == "ckks":
        yield "With ckks the sites share one key: one that colludes can read every upload."
    if not settings.private and threshold < sites:
        yield (
            f"There is no DP, and a sum opens with {threshold} of {sites} sites, so a coordinator "
            "that stages a dropout learns that site's update. "
            f"Set aggregation.threshold = {sites}, or privacy.epsilon."
        )
    if not settings.private:
        yield "There is no DP, so a crafted model can single out rows. Set privacy.epsilon."
    if settings.method == "gala":
        pods = "; ".join(", ".join(pod) for pod in form_pods(list(settings.sites))[:8])
        fixed = ", and the groups never change" if sites <= 5 else ""
        yield f"A GALA group can be two sites{fixed}. The pods begin: {pods}."
    yield f"The survivor list holds against fewer than {2 * threshold - sites} colluding sites."
    if settings.shares_target:
        yield "target.share sends the target's rows to every site."
    elif settings.method in ("copa", "gala"):
        yield "The adapted model, and any centroids, go to the sites and can leak the target."
    if settings.data.kind == "table" and not settings.data.reviewed:
        yield "The ranges and categories are unreviewed: if read from data, they are outside ε."
    if any(column.categories for column in settings.data.columns.values()):
        yield "A category or a class that only one site has is that site's own in the sum."


def as_text(plan: dict[str, Any]) -> str:
    def section(title: str, lines: list[str]) -> list[str]:
        return [
            "",
            title,
            *(
                textwrap.fill(line, 100, initial_indent="  - ", subsequent_indent="    ")
                for line in lines
            ),
        ]

    def shape(field: dict[str, Any]) -> str:
        return "×".join(map(str, field["shape"])) or "1"

    lines = [
        f"{plan['method']}, {plan['rounds']} rounds, study {plan['study_digest']}",
        *section("Warnings for this study", plan["warnings"]),
        "",
        f"What leaves each site ({', '.join(plan['sites'])}) for the coordinator",
        f"  {'step':<11}{'field':<32}{'shape':<12}{'bytes':>10}  "
        "protection  cohort  times  share of ε",
    ]
    for f in plan["site_fields"]:
        share = "no DP" if f["epsilon_share"] is None else f"{f['epsilon_share']:.0%} (step)"
        lines.append(
            f"  {f['step']:<11}{f['name']:<32}{shape(f):<12}{f['bytes']:>10,}  "
            f"{f['protection']:<12}"
            f"{f['smallest_cohort']:>3}+ {f['times']:>8}  {share}"
            + (f"; {f['when']}" if f["when"] else "")
        )
    messages = [
        f"{m['name']} ({m['protection']}), to {m['recipient']}" for m in plan["site_messages"]
    ]
    lines += section("With them go these messages, which hold no site's data", messages)
    lines += ["", "What leaves the coordinator for each site, protected only by TLS"]
    lines += [
        f"  {f['name']:<32}{shape(f):<16}{f['bytes']:>12,}  {f['meaning']}"
        for f in plan["coordinator_fields"]
    ]
    spent = [
        f"{site}: ε = {own['epsilon']:.3g}, δ = {own['delta']:g}"
        for site, own in plan["sites"].items()
        if own
    ]
    if spent:
        lines += section("What the whole run costs, for each row", spent)
    lines += section("What the coordinator learns", plan["coordinator_learns"])
    return "\n".join(lines + section("What no study is promised", list(plan["not_promised"])))
