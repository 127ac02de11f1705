"""Everything that you need to write a method. `docs/guides/own-method.md` works through one.

The built-in methods lie in the folders beside this file: a declaration, and a half for each role.
The names that need torch load on first use, so a declaration by itself costs none.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from secure_fed.extras import needing_extras
from secure_fed.plan.declaration import Options
from secure_fed.plan.method import Method
from secure_fed.plan.registry import register_method
from secure_fed.plan.results import (
    Curve,
    Curves,
    Estimate,
    Forest,
    Headline,
    Listing,
    Result,
    Section,
    Table,
)
from secure_fed.plan.steps import Field, Release, Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.study.keys.draft import Draft

if TYPE_CHECKING:
    from secure_fed.learning.objective import Objective
    from secure_fed.runtime.broadcasts import StepInput
    from secure_fed.runtime.coordinator_half import (
        CoordinatorHalf,
        Round,
        Sum,
        on_target,
    )
    from secure_fed.runtime.coordinator_method import CoordinatorMethod
    from secure_fed.runtime.site_half import SiteHalf
    from secure_fed.runtime.site_method import SiteMethod

__all__ = [
    "CoordinatorHalf",
    "CoordinatorMethod",
    "Curve",
    "Curves",
    "Draft",
    "Estimate",
    "Field",
    "Forest",
    "Headline",
    "Listing",
    "Method",
    "Objective",
    "Options",
    "Release",
    "Result",
    "Round",
    "Section",
    "SiteHalf",
    "SiteMethod",
    "Step",
    "StepInput",
    "Sum",
    "Summand",
    "Table",
    "Terms",
    "on_target",
    "register_method",
]

_HOMES = {
    "learning.objective": ("Objective",),
    "runtime.broadcasts": ("StepInput",),
    "runtime.coordinator_half": ("CoordinatorHalf", "Round", "Sum", "on_target"),
    "runtime.coordinator_method": ("CoordinatorMethod",),
    "runtime.site_half": ("SiteHalf",),
    "runtime.site_method": ("SiteMethod",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            with needing_extras(f"secure_fed.methods.{name}"):
                return resolve_name(f"secure_fed.{home}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
