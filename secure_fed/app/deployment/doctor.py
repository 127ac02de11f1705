"""`secure-fed doctor` tries everything that a run will need, and names what is wrong."""

import os
import shutil
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from secure_fed.clients.agent import charge_for
from secure_fed.clients.approval import Approval, find_approval
from secure_fed.clients.budget import Budget
from secure_fed.clients.dataset import load_site_data
from secure_fed.clients.identity_store import BUDGET_FILE
from secure_fed.clients.policy import load_policy, refuse_emptied
from secure_fed.clients.run_store import LEDGER_FILE
from secure_fed.coordinator.dataset import load_coordinator_data
from secure_fed.errors import InputError, SecureFedError
from secure_fed.extras import is_installed, release
from secure_fed.plan.plan import Plan
from secure_fed.privacy.preflight import privacy_plan
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR, WIRE_VERSION
from secure_fed.runtime.readiness import check_ready, needs_trial, require_libraries
from secure_fed.study import roster
from secure_fed.study.binding import RUN_FILE, Binding
from secure_fed.study.identities import load_identity
from secure_fed.study.keys.spelling import listing
from secure_fed.transport.rpc.dialer import Dialer, RefusedError
from secure_fed.transport.rpc.route import Address, Route, RouteError

_SOON = timedelta(days=30)
_NETWORK_SECONDS = 10


@dataclass(frozen=True)
class PartyOptions:
    """The options that the `site` or `coordinator` command will be given."""

    out: Path
    data: Path | None
    policy: Path | None
    dataset: str | None
    route: Route | None
    listen: Address
    spool_bytes: int


class Doctor:
    def __init__(self, plan: Plan, given: PartyOptions) -> None:
        self._plan, self._given = plan, given
        self._failed: list[str] = []
        self._identity: Identity | None = None
        self._cards: Mapping[str, Card] = {}
        self._approval: Binding | None = None

    def examine(self, home: Path) -> None:
        """Check the party whose identity is in `home`. Raises `SecureFedError` on a failure."""
        self._check("study", self._study)
        self._check("identity", lambda: self._load_identity(home))
        if identity := self._identity:
            if self._check("pins", lambda: self._pins(identity)):
                self._check("expiry", lambda: self._expiry(identity.card))
            if identity.card.name == COORDINATOR:
                self._check("model", self._model)
                self._check("data", self._coordinator_data)
                self._check("port", self._can_listen)
            else:
                name = identity.card.name
                self._study_at_a_site(will_run=True)
                if self._check("budget", lambda: self._budget(identity, home)) and self._cards:
                    self._check("privacy", lambda: self._privacy(name, home))
                self._check("data", lambda: self._site_data(name))
                self._network(identity)
        self._check("disk space", self._disk)
        self._conclude()

    def examine_without_keys(self, site: str | None) -> None:
        """Check a data file against a study or a draft. Nothing is written or sent."""
        sites, data = self._plan.sites, self._given.data
        if site is not None and site not in sites:
            raise InputError(f"the study has no site {site!r}; give one of {listing(list(sites))}")
        if site is None and data and data.stem in sites:
            site = data.stem
        try:
            self._say("ok", "study", self._study())
        except InputError as error:
            for line in error.problems:
                self._say("warn", "study", line)
        self._study_at_a_site(will_run=False)
        is_undecided = not (
            self._plan.private or self._given.policy or all(self._plan.pins.values())
        )
        if is_undecided and self._plan.declaration.policy_key == "training_without_dp":
            text = "this draft has no privacy.epsilon, and by default a site trains only with one"
            self._say("warn", "privacy", text)
        elif site:
            self._check("privacy", lambda: self._privacy(site, None))
        self._check("data", lambda: self._site_data(site))
        if site is None:
            self._say(
                "skip", "site", "give --site, to check its declared rows, its encoding and its ε"
            )
        self._say("skip", "keys", "give --identity, once the study pins this site's card")
        self._conclude()

    def _study_at_a_site(self, *, will_run: bool) -> None:
        if self._plan.plugins:
            self._check("plugins", self._plugins)
        self._check("policy", self._policy)
        try:
            require_libraries(self._plan)
        except InputError as error:  # the data can be checked all the same
            self._say("FAIL" if will_run else "warn", "model", str(error))
        else:
            self._check("model", self._model)

    def _conclude(self) -> None:
        if self._failed:
            raise SecureFedError(
                f"these checks failed: {', '.join(self._failed)}; see their FAIL lines for the fix"
            )

    def _say(self, verdict: str, name: str, text: str) -> None:
        print(f"{verdict:<5} {name:<13} {text}", flush=True)
        if verdict == "FAIL" and name not in self._failed:
            self._failed.append(name)

    def _check(self, name: str, check: Callable[[], str | None]) -> bool:
        """Run a check, which returns what it found, or None if it has printed that itself."""
        try:
            if found := check():
                self._say("ok", name, found)
        except (SecureFedError, OSError) as error:
            for line in str(error).splitlines():
                self._say("FAIL", name, line)
            return False
        return True

    def _study(self) -> str:
        roster.check_deployable(self._plan)
        return f"digest {self._plan.digest.hex()}"

    def _load_identity(self, home: Path) -> str:
        self._identity = load_identity(home)
        card = self._identity.card
        if card.name != COORDINATOR and not os.access(home, os.W_OK):
            raise InputError(
                f"{home} must be writable, since it records the runs that this site joins"
            )
        return f"{card.name}, {card.fingerprint}"

    def _pins(self, identity: Identity) -> str:
        cards = roster.pinned_cards(self._plan.pins)
        roster.check_pinned(identity, cards)
        self._cards = cards
        return f"all {len(cards)} parties are pinned, this one among them"

    def _expiry(self, own: Card) -> str | None:
        roster.check_current(own, self._cards[COORDINATOR])
        first = min(self._cards.values(), key=lambda card: card.expires)
        text = f"the first card to expire is {first.name}'s, on {first.expires:%Y-%m-%d}"
        self._say("warn" if first.expires < datetime.now(UTC) + _SOON else "ok", "expiry", text)
        return None

    def _plugins(self) -> str:
        load_policy(self._given.policy).check_plugins(self._plan.plugins)
        return f"the policy allows {', '.join(self._plan.plugins.values())}"

    def _model(self) -> str:
        check_ready(self._plan)
        declared = self._plan.declaration
        return f"{declared.subject(self._plan)} can be {declared.verb} here"

    def _policy(self) -> str:
        refuse_emptied(self._given.policy)
        load_policy(self._given.policy).check(self._plan)
        return f"{self._given.policy or 'the default policy'} allows this study"

    def _budget(self, identity: Identity, home: Path) -> str:
        out = self._given.out
        Budget(home / BUDGET_FILE).charges()
        # --out defaults to the working directory, which is seldom a run's folder.
        if (out / RUN_FILE).exists() or (out / LEDGER_FILE).exists():
            self._approval = find_approval(out, identity.card.name, self._plan)
        if self._approval is None:
            return "the budget and the records of runs are sound"
        Approval(out, home, identity.signing_key)
        return f"the budget is sound, and the approval in {out} can go on"

    def _privacy(self, name: str, home: Path | None) -> str:
        plan, given = self._plan, self._given
        load_policy(given.policy).check_privacy(plan, name)
        own = privacy_plan(plan, name)
        if home is None:
            return f"the policy allows ε = {own.epsilon:.3g}" if own else "the policy allows no DP"
        approval = self._approval.nonce if self._approval else ""
        charge = charge_for(plan, name, given.dataset, given.out, approval)
        Budget(home / BUDGET_FILE).check(charge)
        return (
            f"ε = {own.epsilon:.3g} fits the budget"
            if own
            else "the study has no DP, and no cap needs it"
        )

    def _site_data(self, name: str | None) -> str | None:
        if self._given.data is None or name not in (None, *self._plan.sites):
            self._say("skip", "data", "give --data, with the identity of one of the study's sites")
            return None

        def show(line: str, is_high: bool) -> None:
            self._say("warn" if is_high else "ok", "data", line)

        data = load_site_data(self._plan, name, self._given.data, show)
        self._say("ok", "data", f"{len(data.train) + len(data.held_out):,} rows fit the study")
        may_try = not self._failed and is_installed("networks")  # load no code that was refused
        if needs_trial(self._plan) and may_try:
            from secure_fed.runtime.rehearsal import check_bounds  # it imports torch

            site = name or min(self._plan.sites)
            self._check("bounds", lambda: check_bounds(self._plan, site, data.train))
        return None

    def _coordinator_data(self) -> str:
        data = load_coordinator_data(self._plan)
        rows = 0 if data.target is None else len(data.target)
        return f"{rows:,} target rows fit the study; scores will come from: {data.source}"

    def _can_listen(self) -> str:
        address = self._given.listen
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            socket.create_server((address.host, address.port), family=family).close()
        except OSError as error:
            raise InputError(f"cannot listen on {address} ({error}); check --listen") from None
        return f"{address} is free"

    def _network(self, identity: Identity) -> None:
        route = self._given.route
        if route is None or not self._cards:
            self._say("skip", "network", "give --coordinator, with an identity that the study pins")
            return
        found = {
            "name look-up": f"{(route.proxy or route.coordinator).host} resolves",
            "port": f"{route.coordinator} answers",
            "proxy": f"{route.proxy} gives a tunnel" if route.proxy else "none is used",
            "TLS": "the coordinator shows the pinned certificate",
        }
        set_here = [key for key in os.environ if key.lower() in ("http_proxy", "https_proxy")]
        if set_here and not route.proxy:
            del found["proxy"]
            self._say("warn", "proxy", f"{set_here[0]} is set, and is ignored; --proxy uses one")
        try:
            route.check(self._cards[COORDINATOR], _NETWORK_SECONDS)
        except RouteError as fault:
            if fault.stage != "name look-up":
                self._say("ok", "name look-up", found["name look-up"])
            self._say("FAIL", fault.stage, str(fault))
            return
        for name, text in found.items():
            self._say("ok", name, text)
        self._admission(identity, route)

    def _admission(self, identity: Identity, route: Route) -> None:
        digest, deadlines = self._plan.digest.hex(), roster.deadlines(self._plan.deployment)
        try:
            welcome = Dialer(identity, self._cards[COORDINATOR], route, digest, deadlines).probe()
        except RefusedError as refusal:
            causes = {"wire version": "versions", "digest": "study digest", "certificate": "pins"}
            name = next((v for k, v in causes.items() if k in str(refusal)), "admission")
            self._say("FAIL", name, str(refusal))
            return
        self._say("ok", "study digest", "the coordinator accepts this card, and has the same study")
        own = release()
        text = f"wire version {WIRE_VERSION}; secure-fed {own} here, {welcome.release} there"
        self._say("ok" if own == welcome.release else "warn", "versions", text)

    def _disk(self) -> str:
        plan, out = self._plan, self._given.out.absolute()
        folder = next(path for path in (out, *out.parents) if path.exists())
        segments = sum(len(step.segments) for step in plan.steps)
        log = plan.rounds * (200 * segments + len(plan.steps) * 10_000)
        needed = 2 * plan.largest_request + log
        if self._identity and self._identity.card.name == COORDINATOR:
            sites, model = len(plan.sites), plan.largest_request
            needed += sites * log + model + max(model, min(self._given.spool_bytes, sites * model))
        free = shutil.disk_usage(folder).free
        text = (
            f"{folder} has {free / 1e6:,.0f} MB free, and the run needs about {needed / 1e6:,.0f}"
        )
        if not os.access(folder, os.W_OK):
            raise InputError(f"{folder} cannot be written; choose another --out")
        if free < needed:
            raise InputError(f"{text}; free some, or choose another --out")
        return text
