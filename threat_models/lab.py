"""The user's study and rows, cut down to the conditions that suit an attacker best."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from secure_fed.clients.dataset import SiteData, load_site_data
from secure_fed.data.rows import ArrayRows, Rows, as_input
from secure_fed.errors import InputError, Problems
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.machine import seeded
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.protocols.backend import least_threshold
from secure_fed.study.checks import validate

MOST_SITES = 8
MOST_ROWS = 2000
LEAST_ROWS = 30
DEFAULT_EPSILON = 3.0
MANY_ROUNDS = 1000  # in a plan this long, the learning rate barely decays during an attack

_NETWORKS = {"table": "mlp", "images": "cnn"}  # those that the attacks are written for
_STAND_IN_PIXELS = 32


def _caveats(study: Plan) -> Iterator[str]:
    """Yield a sentence for each way in which the attacked set-up differs from the study."""
    if study.model.name != (name := _NETWORKS[study.data.kind]):
        yield (
            f"The attacks are written for {name}, which stands in for {study.model.name}. They "
            "test this study's protections on its data, and not how much its own network leaks."
        )
    if study.shares_noise:
        yield "Only canaries-under-shared-noise shares its noise. Elsewhere each site adds its own."


def _with_stand_in(study: Plan) -> Plan:
    if study.model.name == (name := _NETWORKS[study.data.kind]):
        return study
    size = {"image_size": _STAND_IN_PIXELS} if study.data.kind == "images" else {}
    return replace(
        study,
        data=study.data.model_copy(update=size),
        model=study.model.model_copy(update={"norm": "layer"}),
        agreed={**study.agreed, "data": study.agreed["data"] | size, "model": {"name": name}},
    )


def read_sites(study: Plan, choose: Callable[[SiteData, object], ArrayRows]) -> dict[str, Rows]:
    """Load the study's first few sites, and return the rows that `choose(data, path)` picks."""
    problems, rows = Problems(), {}
    for name in sorted(study.sites)[:MOST_SITES]:
        with problems.gather(f"site {name}: "):
            if (path := study.sites[name].source) is None:
                raise InputError(f"the attacks need its data; set sites.{name}.path")
            rows[name] = choose(load_site_data(study, name, path), path).as_tensors()
    problems.raise_any()
    return rows


class Lab:
    """The attacks' set-up, with each site's rows split into members, outsiders and auxiliary."""

    def __init__(self, study: Plan) -> None:
        if study.data.kind not in _NETWORKS:
            raise InputError(
                f"this study's data is {study.data.kind}, but the attacks are written for tables "
                "and images; try the study's protections on one of those"
            )
        if not study.task.has_classes:
            raise InputError(
                f"this study's task is {study.data.task}, but the attacks on a network are written "
                "for classification; try the study's protections on a label with classes"
            )
        self.caveats = list(_caveats(study))
        self.study, self.generator = _with_stand_in(study), seeded(study.seed, "attacks")
        # The control is always plain, so a plain study is shown what masking would do for it.
        self.backend = study.aggregation.backend.replace("plain", "masked")
        self.epsilon = study.privacy.epsilon or DEFAULT_EPSILON
        self.spare_sites = len(study.sites) - study.aggregation.threshold  # that a sum may lack
        rows = read_sites(self.study, self._shuffled)
        self.sites = list(rows)
        self.victim = self.sites[0]
        thirds = {name: torch.arange(len(own)).tensor_split(3) for name, own in rows.items()}
        self.members = {name: rows[name].take(thirds[name][0]) for name in rows}
        self.outsiders = {name: rows[name].take(thirds[name][1]) for name in rows}
        self.auxiliary = Rows.join(rows[name].take(thirds[name][2][:600]) for name in rows)
        self._pool = as_input(Rows.join(rows.values()).x).flatten(1)

    def _shuffled(self, data: SiteData, path: object) -> ArrayRows:
        rows = Rows.join([data.train, data.held_out])
        if len(rows) < LEAST_ROWS:
            raise InputError(f"{path} has {len(rows)} rows; the attacks need {LEAST_ROWS} or more")
        return rows.take(torch.randperm(len(rows), generator=self.generator)[:MOST_ROWS])

    def few(self, count: int, heap: Mapping[str, Rows] | None = None) -> dict[str, Rows]:
        return {n: Rows(r.x[:count], r.y[:count]) for n, r in (heap or self.members).items()}

    def dealt(self, sizes: Sequence[int]) -> dict[str, Rows]:
        """Make up sites of these sizes, for an attack that needs a certain number of sites."""
        pool = Rows.join([*self.members.values(), *self.outsiders.values()])
        order = torch.randperm(len(pool), generator=self.generator)
        drawn = torch.split(order[torch.arange(sum(sizes)) % len(pool)], list(sizes))
        return {f"site-{n}": pool.take(own) for n, own in enumerate(drawn, 1)}

    def plan(self, rows: int, backend: str, epsilon: float | None = None, **more: Any) -> Plan:
        """Plan FedAvg on the study's network, one step a round. `more` adds keys, by section."""
        count = len(self.sites)
        threshold = max(least_threshold(count), count - self.spare_sites)
        return self._plan(dict.fromkeys(self.sites, rows), threshold, backend, epsilon, more)

    def plan_of(
        self, rows: Mapping[str, Rows], backend: str, epsilon: float | None = None, **more: Any
    ) -> Plan:
        """Make the same plan for the sites from `dealt`, with a threshold of all of them."""
        sizes = {name: len(own) for name, own in rows.items()}
        return self._plan(sizes, len(sizes), backend, epsilon, more)

    def _plan(
        self,
        sizes: Mapping[str, int],
        threshold: int,
        backend: str,
        epsilon: float | None,
        more: Mapping[str, Any],
    ) -> Plan:
        study, agreed = self.study, self.study.agreed
        norm = str(study.model.norm)
        norm = {"batch": "layer", "hbin": "group-hbin"}.get(norm, norm)
        document: dict[str, Any] = {
            "method": "fedavg",
            "rounds": 1,
            "seed": study.seed,
            "device": "cpu",
            "data": agreed["data"],
            "sites": {name: {"rows": rows} for name, rows in sizes.items()},
            "target": {},
            "evaluation": {"holdout": 0.0},
            "model": agreed["model"] | {"norm": norm},
            "training": {
                "batch_size": max(2, *sizes.values()),
                "learning_rate": 0.1,
                "weight_decay": 0.0,
                "augment": False,
            },
            "aggregation": {"backend": backend, "threshold": threshold},
            "privacy": {"epsilon": epsilon or math.inf, "delta": min(study.privacy.delta, 1e-5)},
        }
        for key, value in more.items():
            document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
        return validate(document).plan

    def defended(self, rows: int, **more: Any) -> Plan:
        """Make the same plan with the study's own protections."""
        return self.plan(rows, self.backend, self.study.privacy.epsilon, **more)

    def arms(self, rows: int, **more: Any) -> dict[str, Plan]:
        """Return plans for the control, the study's protections and, if those lack DP, for DP."""
        arms = {
            "plain": self.plan(rows, "plain", **more),
            self.protections: self.defended(rows, **more),
        }
        if not self.study.private:
            arms[self.dp_setting] = self.plan(rows, self.backend, self.epsilon, **more)
        return arms

    @property
    def protections(self) -> str:
        return self.backend + (f", DP at ε = {self.epsilon:g}" if self.study.private else ", no DP")

    @property
    def dp_setting(self) -> str:
        return f"privacy.epsilon = {self.epsilon:g}"

    @cached_property
    def network(self) -> Extractor:
        """The attacker's own copy of the architecture."""
        return Extractor(self.plan(1, "plain"))

    @cached_property
    def initial_model(self) -> Tensors:
        fresh = Extractor(self.plan(1, "plain"))
        return fresh.state() | {"head": fresh.initial_head}

    def trainable(self) -> dict[str, Tensor]:
        """Load the initial model into `network`, and return its parameters with its head."""
        self.network.load(self.initial_model)
        head = self.network.trainable(self.initial_model["head"])
        return dict(self.network.module.named_parameters(prefix=EXTRACTOR[:-1])) | {"head": head}

    def identified(self, originals: Tensor, guesses: Tensor) -> tuple[float, Tensor]:
        """Return the share of the originals that a guess singles out, and each one's best guess."""
        pool, flat = _standard(self._pool), _standard(guesses.flatten(1))
        truth = _standard(as_input(originals).flatten(1))
        likeness, nearest = truth @ flat.T, (pool @ flat.T).amax(0)
        found = (likeness >= nearest - 1e-5) & (likeness > 0.5)
        return float(found.any(1).double().mean()), guesses[likeness.argmax(1)]


def _standard(rows: Tensor) -> Tensor:
    centred = rows.nan_to_num() - rows.nan_to_num().mean(1, keepdim=True)
    return torch.nn.functional.normalize(centred, dim=1)


def flat(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def zeros(like: Tensors) -> Tensors:
    return {name: torch.zeros_like(value) for name, value in like.items()}


def correlation(guess: Tensor, truth: Tensor) -> float:
    return float((_standard(guess[None]) @ _standard(truth[None]).T).squeeze())
