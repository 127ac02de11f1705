"""A study with every default filled in, and the plan that it compiles to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from secure_fed.plan import stored
from secure_fed.plan.compiler import compile_steps
from secure_fed.plan.method import Method, Options
from secure_fed.plan.network import NetworkShapes, shapes_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import Step
from secure_fed.plan.terms import Terms
from secure_fed.schema.settings import NETWORK_SECTIONS, Settings

# The digests of these methods' studies are in approvals and logs, and must never change. They
# cover both sections, used or not, and no steps: an audit derives those from the other keys.
FORMAT_1_METHODS = ("copa", "copa-dg", "gala", "fedavg")
FORMAT_1_SECTIONS = ("copa", "gala")


@dataclass(frozen=True)
class Resolved:
    """`settings` has a further attribute for each method's section that the study has."""

    settings: Settings
    method: Method

    @property
    def stores_steps(self) -> bool:
        """Whether the agreed study holds the plan's steps."""
        return self.method.name not in FORMAT_1_METHODS

    @cached_property
    def agreed_keys(self) -> dict[str, Any]:
        """The study's keys that the parties must share. Finding them loads no code."""
        used = (self.method.options_key,) if self.stores_steps else FORMAT_1_SECTIONS
        unused = () if self.method.network else (*NETWORK_SECTIONS, "evaluation")
        keys = [(k, value) for k, value in self.settings.agreed().items() if k not in unused]
        return {k: value for k, value in keys if k in Settings.model_fields or k in used}

    @property
    def agreed(self) -> Mapping[str, Any]:
        """All that the digest covers."""
        return self.plan.agreed if self.stores_steps else self.agreed_keys

    @cached_property
    def plan(self) -> Plan:
        """It loads the user's network, if the study has one, so a site's policy comes first."""
        data, model = self.settings.data, self.settings.model
        if not model.extractor:
            return self.compiled(shapes_of(data, model))
        from secure_fed.learning.networks import measure

        return self.compiled(measure(data, model))

    def compiled(
        self,
        network: NetworkShapes,
        steps_of: Callable[[Method, Terms], tuple[Step, ...]] = compile_steps,
    ) -> Plan:
        """The plan for a network of these shapes. An audit gives the steps that a log stores."""
        own, method = self.settings, self.method
        is_shared = method.may_share_target and own.target is not None and own.target.share
        terms = Terms(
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
            evaluation=own.evaluation.model_copy(update={} if method.network else {"holdout": 0.0}),
            aggregation=own.aggregation,
            privacy=own.privacy,
            network=network,
            shared_target_rows=((own.target and own.target.rows) or 0) if is_shared else 0,
        )
        if method.formula:
            terms = replace(terms, formula=method.formula(terms))
        steps = steps_of(method, terms)
        more = {stored.KEY: stored.store_steps(steps)} if self.stores_steps else {}
        return Plan(
            **vars(terms),
            declaration=method,
            steps=steps,
            pins=own.pins,
            deployment=own.deployment,
            plugins=own.plugins,
            agreed=self.agreed_keys | more,
        )
