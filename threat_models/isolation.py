"""What sites can do within the rules: subtract themselves from a sum, or spoil the model."""

from collections.abc import Iterator

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.plan import Plan
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import EXACT, RECOVERED, Finding, Trial
from secure_fed.threat_models.lab import Lab, correlation, flat, zeros
from secure_fed.threat_models.membership import ROWS, overfitted


def collusion(lab: Lab) -> Iterator[Finding]:
    rows, victim, others = lab.few(1), lab.victim, lab.sites[1:]

    def subtract(against: str, plan: Plan) -> Trial:
        with federation(plan, rows) as made:
            view = made.secure_sum(lab.initial_model)
        truth, rest, by_count = flat(made.truth[victim]), flat(view.total), {}
        for count, colluder in enumerate(others[:-1], 1):
            rest = rest - flat(made.truth[colluder])  # which the colluder tells the coordinator
            guesses = (rest, flat(view.read_upload(victim)))
            by_count[str(count)] = max(correlation(guess, truth) for guess in guesses)
        return Trial(against, max(by_count.values()), more={"by_number_of_colluders": by_count})

    yield Finding(
        "collusion",
        "sites with the coordinator",
        f"From 1 to {len(others) - 1} sites subtract themselves from a masked sum",
        RECOVERED,
        EXACT,
        subtract("plain", lab.plan(1, "plain")),
        subtract("masked", lab.plan(1, "masked", lab.study.privacy.epsilon)),
    )


def poisoning(lab: Lab) -> Iterator[Finding]:
    model, rows = overfitted(lab, "plain"), lab.few(ROWS)
    everyone, sites = Rows.join(rows.values()), len(lab.sites)

    def accuracy(candidate: Tensors) -> float:
        lab.network.load(candidate)
        predicted = lab.network.probabilities(everyone.x, candidate["head"]).argmax(1)
        return float((predicted == everyone.y).double().mean())

    def turn_the_head_round(step: str, given: StepInput, memory: Tensors) -> Tensors:
        return zeros(given.model) | {"head": (-2 * sites * given.model["head"]).clamp(-60, 60)}

    def poison(against: str, plan: Plan) -> Trial:
        with federation(plan, rows) as made:
            made.seat(lab.victim, rows[lab.victim], instead=turn_the_head_round)
            total = made.secure_sum(model).total
        before = accuracy(model)
        after = accuracy({name: (model[name] + total[name] / sites).float() for name in model})
        more = {"accuracy_before": before, "accuracy_after": after}
        return Trial(against, 1 - after / before, more=more)

    yield Finding(
        "poisoning",
        "one site",
        "Spoil the model in one round, with an update that is within the bounds",
        "share of the accuracy that is lost",
        0.5,
        poison("plain", lab.plan(ROWS, "plain")),
        poison(lab.protections, lab.defended(ROWS)),
    )
