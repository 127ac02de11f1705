"""Subtract a sum that lacks one site from a sum that has it."""

from collections.abc import Iterator

from secure_fed.learning.extractor import Tensors
from secure_fed.plan.evaluation import TOTALS
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EVALUATION
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import EXACT, RECOVERED, Finding, Trial
from secure_fed.threat_models.honest import HonestRounds
from secure_fed.threat_models.lab import MANY_ROUNDS, Lab, correlation, flat

_SIZES = (17, 40, 35, 45)  # four sites are the fewest of which one can be spared
_SETTLED = {"learning_rate": 0.001}  # the model moves little in a round, as it does late in a run


def ordinary_dropout(lab: Lab) -> Iterator[Finding]:
    """Compare the totals from before and after a site is lost, without breaking any rule."""
    rows = lab.dealt(_SIZES)
    victim, sites = min(rows), len(rows)

    def compare(against: str, threshold: int, epsilon: float | None = None) -> Trial:
        keys = {"aggregation": {"threshold": threshold}, "evaluation": {"holdout": 0.2}}
        plan = lab.plan_of(rows, "masked", epsilon, rounds=MANY_ROUNDS, training=_SETTLED, **keys)
        with federation(plan, rows) as made:
            rounds, opened = HonestRounds(made), []
            for absent in ((), (victim,)):
                opened.append(rounds.run_round(absent, scored=True))

        def estimate(step: str) -> Tensors:
            """The difference of the two totals or, if the second never opened, the sites' mean."""
            before, after = (each[step].view.total if step in each else {} for each in opened)
            return {n: v - after[n] if after else v / sites for n, v in before.items()}

        totals = estimate(EVALUATION)
        is_found = bool(totals) and round(float(totals[TOTALS][0])) == len(rows[victim])
        update = correlation(flat(estimate("update")), flat(opened[0]["update"].truth[victim]))
        more = {"sums_opened_without_the_site": len(opened[1]), "update_correlation": update}
        return Trial(against, float(is_found), more=more)

    everyone = f"aggregation.threshold = {len(lab.study.sites)}"
    yield Finding(
        "ordinary-dropout",
        "curious coordinator",
        "Wait until one site drops out, and compare the totals from before and after",
        "whether that site's count of held-out rows is found exactly",
        1.0,
        compare(f"masked, {sites - 1} of {sites} sites, no DP", sites - 1),
        compare(
            f"{lab.protections}, {'a site may' if lab.spare_sites else 'no site may'} be missing",
            sites - bool(lab.spare_sites),
            lab.study.privacy.epsilon,
        ),
        compare(everyone, sites) if lab.spare_sites else None,
    )


def staged_dropout(lab: Lab) -> Iterator[Finding]:
    """Shut one site out, and repeat the model so that the other sites' updates cancel."""
    rows, victim = lab.few(4), lab.victim

    def difference(against: str, plan: Plan) -> Trial:
        with federation(plan, rows) as made:
            with_victim = made.secure_sum(lab.initial_model)
            truth = flat(made.truth[victim])
            try:
                without = made.secure_sum(lab.initial_model, round_=2, absent=[victim]).total
                estimate = flat(with_victim.total) - flat(without)
            except AttemptFailedError:
                estimate = flat(with_victim.read_upload(victim))
        return Trial(against, correlation(estimate, truth))

    everyone = lab.plan(
        4, lab.backend, rounds=MANY_ROUNDS, aggregation={"threshold": len(lab.sites)}
    )
    remedy = f"aggregation.threshold = {len(lab.study.sites)}"
    yield Finding(
        "staged-dropout",
        "malicious coordinator",
        "Repeat a sum on the same model with one site shut out, and subtract",
        RECOVERED,
        EXACT,
        difference("plain", lab.plan(4, "plain", rounds=MANY_ROUNDS)),
        difference(lab.protections, lab.defended(4, rounds=MANY_ROUNDS)),
        difference(remedy, everyone) if lab.spare_sites else None,
    )
