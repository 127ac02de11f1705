"""The front of the report on several analyses: who is in each, and their effects side by side."""

from collections.abc import Iterator, Sequence

from secure_fed.analyses.inference.coefficients import written
from secure_fed.methods import Estimate, Forest, Headline, Result, Section, Table
from secure_fed.plan.members import Member
from secure_fed.plan.results import Chapter

_NONE = "–"


def overview(
    members: Sequence[Member], chapters: Sequence[Chapter], flow: Sequence[Result]
) -> list[Result]:
    """Return the study's results: the `flow` of patients, a summary, and then each chapter."""
    headlines = [
        next((part for part in chapter.results if isinstance(part, Headline)), Headline([]))
        for chapter in chapters
    ]
    done = sum(not chapter.problems for chapter in chapters)
    figures = [(f"{done} of {len(chapters)}", "analyses have results")]
    sites = max((each.sites for each in headlines if each.sites), default=None)
    rows = [list(_flow(*each)) for each in zip(members, chapters, headlines, strict=True)]
    columns = ["Analysis", "Its own criteria", "Weights", "In the analysis"]
    shown = [n for n in range(len(columns)) if any(row[n] != _NONE for row in rows)]
    caption = (
        "A patient is in an analysis if they meet the study's criteria and its own, and have its "
        "outcome. A model also needs each of its values, and says below how many lack one."
    )
    return [
        Headline(figures, sites),
        *flow,
        Section("Patients in each analysis"),
        Table([columns[n] for n in shown], [[row[n] for n in shown] for row in rows], caption),
        *_effects(members, chapters),
        *chapters,
    ]


def _flow(member: Member, chapter: Chapter, headline: Headline) -> Iterator[str]:
    yield member.title
    yield member.keys.where or _NONE
    yield f"from {member.source}" if member.source else member.keys.weights or _NONE
    counts = ", ".join(f"{figure} {label}" for figure, label in headline.figures)
    yield "no result" if chapter.problems else counts or _NONE


def _effects(members: Sequence[Member], chapters: Sequence[Chapter]) -> Iterator[Result]:
    """Compare the first term of models that share it and their outcome."""
    found: dict[tuple[str, str, str, bool], list[Estimate]] = {}
    for member, chapter in zip(members, chapters, strict=True):
        forest = next((part for part in chapter.results if isinstance(part, Forest)), None)
        if forest and forest.estimates and member.plan.formula:
            first, data = forest.estimates[0], member.plan.data
            if first.name in member.plan.formula.names:
                outcome = f"{data.label} over {data.time}" if data.time else data.label or ""
                line = Estimate(member.title, first.value, first.low, first.high)
                key = first.name, outcome, forest.measure, forest.ratios
                found.setdefault(key, []).append(line)
    for (term, outcome, measure, ratios), lines in found.items():
        if len(lines) > 1:
            text = f"Each line is the first term of one model of {outcome}, with its 95% interval."
            yield Section(f"The effect of {term} in each analysis")
            rows = [[line.name, *written(line)] for line in lines]
            yield Table(["Analysis", measure, "95% interval"], rows)
            yield Forest(measure, lines, ratios, text)
