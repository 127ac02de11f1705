"""Several analyses at a site. Each has its own half, on its own view of the same rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from secure_fed.analyses.composite.census import OverlapCensus
from secure_fed.analyses.composite.flow import COUNTS, TESTS, Flow
from secure_fed.analyses.composite.limits import limited_pairs, limits_test, weighting_of
from secure_fed.analyses.composite.naming import speaking_for
from secure_fed.analyses.composite.nested_bins import counted_by_both, rows_between, votes_between
from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.composite.questions import OVERLAPS
from secure_fed.analyses.composite.steps import ACTIVE, FULL, NESTED, joint_steps
from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.patients import patient_of_each_row
from secure_fed.learning.analysis_rows import columns_of, values_of
from secure_fed.learning.propensity import treatment_weights
from secure_fed.learning.tensor_files import in_group
from secure_fed.methods import SiteHalf, StepInput, Terms
from secure_fed.plan.members import Member
from secure_fed.plan.view import PROPENSITY
from secure_fed.runtime.rows import SiteRows


class CompositeSite(SiteHalf):
    """Answers a joint step with the summands of each analysis that it is for, and else zeros."""

    def __init__(self, terms: Terms, name: str, rows: SiteRows) -> None:
        super().__init__(terms, name, rows)
        self._joint = {joint.name: joint for joint in joint_steps(terms.members)}
        self._halves: dict[str, SiteHalf] = {}

    @cached_property
    def _census(self) -> OverlapCensus:
        return OverlapCensus(self.terms.members, self.rows.as_read)

    def _half(self, member: Member) -> SiteHalf:
        if member.name not in self._halves:
            kind: type[SiteHalf] = member.plan.declaration.half("site")
            self._halves[member.name] = kind(member.plan, self.name, self.rows.of_member(member))
        return self._halves[member.name]

    def contribute(self, step: str, given: StepInput, memory: Arrays) -> Arrays:
        if step == OVERLAPS:
            return floats(self._census.answers(given.notes))
        if step in (TESTS, COUNTS):
            return floats(self._excluded(given.notes.get("shown")))
        names = (member.name for member in self.terms.members)
        is_active, summands = dict(zip(names, given.notes[ACTIVE].tolist(), strict=True)), Arrays()
        for member, own in self._joint[step].parts:
            if is_active[member.name]:
                values = self._answer(member, own.name, given, memory)
            else:
                values = {s.name: np.zeros(s.shape) for s in own.sums}
            summands |= {member.prefix + name: value for name, value in values.items()}
        if self._joint[step].wave and self._joint[step].is_first:
            summands |= floats(self._at_the_limits(given.notes))
        return summands

    def _at_the_limits(self, notes: Arrays) -> Arrays:
        """Test the patients of each of the `limited_pairs`, if both analyses have begun."""
        members, read, counts = self.terms.members, self.rows.as_read, []
        for pair in limited_pairs(members):
            reaches, is_in_both = np.zeros(len(read), bool), np.ones(len(read), bool)
            for place, member in ((n, members[n]) for n in pair):
                fitted, keys = notes.get(member.prefix + PROPENSITY), weighting_of(member)
                is_in_both &= (self._census.parts[place] & RowPart.COUNTED > 0) & (
                    fitted is not None
                )
                if fitted is not None and keys and keys.limit:
                    reaches |= treatment_weights(member.plan, read, fitted) >= keys.limit
            counts.append(len(np.unique(patient_of_each_row(read)[reaches & is_in_both])))
        return limits_test(members).answer(counts)

    def _excluded(self, shown: Floats | None) -> Arrays:
        """Test the patients whom each inclusion criterion leaves out, or count the rows `shown`."""
        flow, read = Flow(self.terms), self.rows.as_read
        columns, patients = columns_of(self.terms, read), patient_of_each_row(read)
        meets = np.array([values_of(node, columns) == 1 for _, node in flow.criteria])
        fails = np.equal.outer(range(len(meets)), meets.argmin(0)) & ~meets.all(0)
        if shown is None:
            return flow.test.answer([len(np.unique(patients[own])) for own in fails])
        return {"excluded": fails.sum(1) * shown}

    def _answer(self, member: Member, step: str, given: StepInput, memory: Arrays) -> Arrays:
        model, notes, kept = (
            in_group(t, member.prefix) for t in (given.model, given.notes, memory)
        )
        with speaking_for(member):
            values = self._half(member).contribute(
                step, replace(given, model=model, notes=notes, opened={}), kept
            )
        if FULL in values:
            values[FULL] = self._with_nested(member, values[FULL], given.notes[NESTED], notes)
        memory |= {member.prefix + name: value for name, value in kept.items()}
        return values

    def _with_nested(self, member: Member, votes: Floats, nested: Floats, notes: Arrays) -> Floats:
        """Lower the votes on bins to those of the patients between this cohort and a nested one."""
        members, parts = self.terms.members, self._census.parts
        place = [each.name for each in members].index(member.name)
        for other in np.flatnonzero(nested[place]).tolist():
            rows = rows_between(self.rows.as_read, parts[place], parts[other])
            between = votes_between(member.plan, self.name, rows, notes)
            is_shared = counted_by_both(member.plan, members[other].plan)
            votes = np.where(is_shared, np.minimum(votes, between), votes)
        return votes
