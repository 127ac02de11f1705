"""A study with every default filled in, and the plan that it compiles to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from secure_fed.plan import stored
from secure_fed.plan.declaration import Declaration, Options
from secure_fed.plan.members import Member
from secure_fed.plan.network import NetworkShapes, shapes_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import Step
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import AnalysisView
from secure_fed.study.compiler import compile_steps
from secure_fed.study.keys.settings import Settings
from secure_fed.study.unused import unused_keys


@dataclass(frozen=True)
class Resolved:
    """A study's checked settings and its method. `settings` includes the methods' sections."""

    settings: Settings
    method: Declaration
    view: AnalysisView | None = None
    members: tuple[Member, ...] = ()

    @cached_property
    def used_keys(self) -> dict[str, Any]:
        """The settings that the digest covers. Finding them loads no code."""
        keys = self.settings.shared_keys()
        for unused in unused_keys(self.settings, self.method):
            section, _, last = unused.rpartition(".")
            (keys.get(section, {}) if section else keys).pop(last, None)
        return keys

    @cached_property
    def plan(self) -> Plan:
        """The compiled plan. It loads any network of the user's, so check the policy first."""
        data, model = self.settings.data, self.settings.model
        if not model.extractor:
            return self.compiled(shapes_of(data, model))
        from secure_fed.learning.networks import measure

        return self.compiled(measure(data, model, self.settings.seed))

    def compiled(self, network: NetworkShapes) -> Plan:
        """Return the plan for a network of these shapes."""
        method, terms = self.method, self.terms(network).through(self.view)
        if method.formula:
            terms = replace(terms, formula=method.formula(terms))
        steps, adapts = compile_steps(method, terms), method.adapts_in(terms)
        own = stored.store(terms, steps, adapts=adapts, replayed=method.replayed)
        agreed = self.used_keys | {stored.KEY: own}
        return self.assembled(terms, steps, agreed, adapts=adapts)

    def terms(self, network: NetworkShapes) -> Terms:
        """Return the study's public values, without the method's formula."""
        own, method = self.settings, self.method
        is_shared = method.may_share_target and own.target is not None and own.target.share
        no_holdout = {} if method.holds_out_rows else {"holdout": 0.0}
        return Terms(
            data=own.data,
            model=own.model,
            training=own.training,
            rounds=own.rounds,
            seed=own.seed,
            device=own.device,
            precision=own.precision,
            physical_batch_size=own.privacy.physical_batch_size,
            method=method.name,
            options=Options() if method.options is Options else getattr(own, method.options_key),
            sites=own.sites,
            target=own.target,
            evaluation=own.evaluation.model_copy(update=no_holdout),
            aggregation=own.aggregation,
            privacy=own.privacy,
            network=network,
            members=self.members,
            shared_target_rows=((own.target and own.target.rows) or 0) if is_shared else 0,
        )

    def assembled(
        self, terms: Terms, steps: tuple[Step, ...], agreed: Mapping[str, Any], *, adapts: bool
    ) -> Plan:
        """Build a plan from its parts, which were just compiled or were read from a file."""
        own = self.settings
        return Plan(
            **vars(terms),
            declaration=self.method,
            steps=steps,
            adapts=adapts,
            pins=own.pins,
            deployment=own.deployment,
            plugins=own.plugins,
            agreed=agreed,
        )
