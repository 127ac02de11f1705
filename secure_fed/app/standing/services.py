"""Run the standing node and the standing coordinator, each with its console."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from secure_fed.app.console.coordinator_pages import coordinator_console
from secure_fed.app.console.node_pages import node_console
from secure_fed.app.console.web import serving
from secure_fed.app.deployment.addresses import route_of
from secure_fed.app.standing.deciding import person
from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.keys import check_paths, read_node_keys
from secure_fed.clients.node.link import NodeLink
from secure_fed.clients.node.rules import Rules
from secure_fed.clients.node.supervisor import NodeSupervisor
from secure_fed.consortium.processes import ForkServer
from secure_fed.coordinator.standing.keys import read_serve_keys
from secure_fed.coordinator.standing.register import Register
from secure_fed.coordinator.standing.supervisor import ServeSupervisor
from secure_fed.coordinator.standing.switchboard import StandingSwitchboard
from secure_fed.errors import InputError
from secure_fed.storage import locked
from secure_fed.transport.rpc.hub import Hub
from secure_fed.transport.rpc.route import Address
from secure_fed.transport.rpc.server import ListenError

_SECONDS_BETWEEN_TICKS = 0.15

log = logging.getLogger("secure_fed")


def run_node(file: Path, *, enrol_anew: bool, as_json: bool) -> None:
    """Run a node until it is interrupted."""
    check_paths(keys := read_node_keys(file), file)
    route = route_of(keys.coordinator, keys.proxy)
    inbox = Inbox(keys, enrol_anew=person(None) if enrol_anew else "")
    for _ in inbox.journal.verified(inbox.consortium):
        pass
    for balance in inbox.balances():
        if balance.cap is None and any(balance.dataset in rule.datasets for rule in keys.rules):
            text = "no rule can approve a study on %s until `secure-fed budget` caps it"
            log.warning(text, balance.dataset)
    rules, link = Rules(inbox), NodeLink(inbox, route)
    with ExitStack() as stack:
        stack.enter_context(locked(keys.state))
        stack.enter_context(serving(node_console(inbox, link), keys.console, file))
        server = stack.enter_context(closing(ForkServer("secure_fed.app.standing.site_jobs")))
        stack.enter_context(closing(link)).thread.start()
        _keep(NodeSupervisor(inbox, rules, link, server, as_json=as_json).tick, server)


def run_coordinator(file: Path, *, as_json: bool) -> None:
    """Run the standing coordinator until it is interrupted."""
    register = Register(keys := read_serve_keys(file))
    with ExitStack() as stack:
        stack.enter_context(locked(keys.state))
        stack.enter_context(serving(coordinator_console(register), keys.console, file))
        jobs = "secure_fed.app.standing.coordinator_jobs"
        server = stack.enter_context(closing(ForkServer(jobs)))
        supervisor = ServeSupervisor(register, server, as_json=as_json)
        board = StandingSwitchboard(register, supervisor)
        hub = stack.enter_context(closing(Hub(register.identity, register.consortium.cards, board)))
        register.store.on_change = lambda: hub.refresh(register.consortium.cards)
        try:
            address = Address(Address.parse(keys.listen).host, hub.listen(keys.listen))
        except ListenError:
            raise InputError(
                f"cannot listen on {keys.listen}: it is in use, or is not this machine's; change "
                f"listen in {file}"
            ) from None
        log.info("listening on %s", address, extra={"event": "listening", "port": address.port})
        _keep(supervisor.tick, server)


def _keep(tick: Callable[[], None], server: ForkServer) -> None:
    server.warm_up()
    log.info("ready to run studies", extra={"event": "ready"})
    while True:
        tick()
        time.sleep(_SECONDS_BETWEEN_TICKS)
