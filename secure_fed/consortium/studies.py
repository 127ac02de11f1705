"""Turn an analyst's study into the text of a proposal, and that text back into a study.

A proposal says nothing that is local to a party: no path, no hardware, no layout of a file, and no
card. Each party fills those in from its own files. The plan's digest then shows that all agree.
"""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from msgspec import Struct

from secure_fed.consortium.members import Consortium
from secure_fed.consortium.proposals import ProposalError, ProposedStudy, RefusalCode
from secure_fed.errors import InputError
from secure_fed.plan import registry
from secure_fed.plan.plan import Plan
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.storage import MODEL_FILE, sha256_of
from secure_fed.study.keys.draft import Document, lookup
from secure_fed.study.study import Study
from secure_fed.study.toml_file import parse_toml
from secure_fed.text import printable
from secure_fed.upgrade.studies import upgrade_study

STUDY_FILE = "study.toml"  # these files are in each proposal's folder
SETTINGS_FILE = "settings.json"
PLAN_PAGE = "plan-sections.html"
PLAN_TEXT = "plan.txt"
LOG_FILE = "log.txt"
RUN_FOLDER = "run"

_OF_A_HOLDER = ("path", "dataset", "data")
_OF_A_SITE = (*_OF_A_HOLDER, "encoding", "layout", "card")
_LOCAL = {
    (): ("device", "precision", "simulation", COORDINATOR),
    ("privacy",): ("physical_batch_size",),
    ("data",): ("encoding",),
    ("model",): ("weights", "start_from"),
    ("target",): _OF_A_HOLDER,
    ("evaluation",): _OF_A_HOLDER,
}


class Outline(Struct, frozen=True):
    """The few facts about a compiled study that lists and rules need."""

    purpose: str
    method: str
    method_title: str
    rounds: int
    unit: str
    epsilon: float | None  # the site's own, or at the coordinator the highest; None without DP
    delta: float
    is_analysis: bool
    runs_outside_code: bool

    @classmethod
    def of(cls, plan: Plan, site: str | None) -> "Outline":
        """Outline a plan for one site, or for the coordinator."""
        epsilon = max(map(plan.epsilon_of, [site] if site else plan.sites))
        return cls(
            purpose=" ".join(printable(plan.agreed.get("purpose") or "").split()),
            method=plan.method,
            method_title=plan.declaration.title or plan.method,
            rounds=plan.rounds,
            unit=plan.unit,
            epsilon=None if epsilon == math.inf else epsilon,
            delta=plan.privacy.delta if plan.private else 0.0,
            is_analysis=plan.declaration.policy_key == "min_cell",
            runs_outside_code=bool(plan.plugins) or plan.method not in registry.BUILT_IN,
        )

    @property
    def title(self) -> str:
        """The start of the purpose, or the method if the study states none."""
        text = self.purpose or f"{self.method_title}, with no stated purpose"
        return text if len(text) <= 120 else f"{text[:119]}…"


def propose(
    study: Study, consortium: Consortium, dataset: str | None, *, again: bool
) -> ProposedStudy:
    """Make the proposal of a study. `dataset` is for the sites that name no data set themselves."""
    settings, document = study.compiled.settings, study.as_written
    upgrade_study(document)
    if strangers := [name for name in settings.sites if name not in consortium.sites]:
        raise InputError(
            f"the consortium has no site {', '.join(strangers)}; name some of "
            f"{', '.join(consortium.sites)}"
        )
    named = {name: site.data or dataset or "" for name, site in settings.sites.items()}
    if lacking := [name for name in named if not named[name]]:
        raise InputError(
            f"the study names no data set for {', '.join(lacking)}; set sites.{lacking[0]}.data "
            "to the name in that site's node.toml, or give one name for all with --dataset"
        )
    for key, holder in (("target", settings.target), ("evaluation", settings.evaluation)):
        if holder and holder.source and not holder.data:
            raise InputError(
                f"a proposal cannot carry {key}.path; set {key}.data to the name of that data set "
                "in the coordinator's serve.toml"
            )
    trains = study.compiled.method.policy_key == "training_without_dp"
    if trains and "epsilon" not in document.get("privacy", {}):
        raise InputError(
            "the study trains a model, and does not state privacy.epsilon; see what each ε costs "
            "with `secure-fed sweep`, and write your choice under [privacy]"
        )
    if start := settings.model.start:
        document["model"]["start"] = start.model_dump(exclude_none=True)
    if settings.evaluation.source:  # its default follows from that path
        document["evaluation"]["holdout"] = settings.evaluation.holdout
    shared = _without_local_keys(document)
    digest = Study(with_cards(document, consortium)).digest
    if Study(with_cards(shared, consortium)).digest != digest:
        raise InputError(
            "a default of this study follows from one of its local paths, which a proposal cannot "
            "carry; state that key in the study"
        )
    target, evaluation = settings.target.data if settings.target else None, settings.evaluation.data
    return ProposedStudy(tomlkit.dumps(shared), digest, named, target, evaluation, again)


def with_cards(document: Document, consortium: Consortium) -> Document:
    """Return a copy of a study that pins the consortium's cards."""
    pinned: Document = copy.deepcopy(document) | {COORDINATOR: {"card": consortium.coordinator}}
    for name, site in pinned["sites"].items():
        site["card"] = consortium.sites[name]
    return pinned


def compile_proposal(
    proposed: ProposedStudy, consortium: Consortium, allowed_code: Collection[str]
) -> Study:
    """Compile a stranger's study, which may load only `allowed_code`. Raises `ProposalError`."""
    try:
        document = parse_toml(proposed.text)
    except ValueError as error:
        raise ProposalError(RefusalCode.INVALID, f"it is not TOML ({error!s:.200})") from None
    sites = document.get("sites")
    if not (
        isinstance(sites, dict)
        and sites.keys() == proposed.datasets.keys() <= consortium.sites.keys()
        and all(isinstance(site, dict) for site in sites.values())
    ):
        raise ProposalError(RefusalCode.INVALID, "its study and its list of sites disagree")
    try:
        upgrade_study(document)  # so that no earlier spelling of a local key gets by
        if _without_local_keys(document) != document:
            raise InputError("it sets a path, or another key that each party sets for itself")
        _admit((name for name in _methods(document) if name not in registry.BUILT_IN), allowed_code)
        study = Study(with_cards(document, consortium))
        _admit(study.compiled.settings.plugins.values(), allowed_code)
        if study.digest != proposed.digest:
            raise InputError(
                "it compiles to another plan here than its author signed; compare the releases of "
                "secure-fed, and the consortium files"
            )
    except ProposalError:
        raise
    except InputError as error:
        raise ProposalError(RefusalCode.INVALID, *error.problems) from None
    return study


def with_local_keys(study: Study, keys: Mapping[str, Any], weights: Collection[Path]) -> Study:
    """Add a party's own keys, and whichever of its files of `weights` the study pins."""
    stated = {key: value for key, value in keys.items() if value is not None}
    if pinned := study.compiled.settings.model.sha256:
        for path in weights:
            if sha256_of(path / MODEL_FILE if path.is_dir() else path) == pinned:
                stated["model.weights"] = str(path)
    local = study.replace(stated) if stated else study
    if local.digest != study.digest:
        raise InputError("this party's own settings change the study's plan; remove them")
    return local


def _methods(document: Document) -> Iterator[str]:
    parts = document.get("analyses")
    for part in (document, *(parts if isinstance(parts, list) else ())):
        if isinstance(part, dict) and isinstance(name := part.get("method"), str):
            yield name


def _admit(names: Iterator[str] | Collection[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            text = f"it names the code {name!r:.80}, which is not listed under plugins here"
            raise ProposalError(RefusalCode.PLUGIN, text)


def _without_local_keys(document: Document) -> Document:
    shared = copy.deepcopy(document)
    places = _LOCAL | {("sites", name): _OF_A_SITE for name in shared["sites"]}
    for place, keys in places.items():
        if isinstance(section := lookup(shared, *place), dict):
            for key in keys:
                section.pop(key, None)
    return shared
