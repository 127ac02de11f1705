"""Establish whose keys signed a log.

A forger can write all of a log, including its study and the name of its run. So only two outcomes
are accepted: every key is on its party's card, or the run is a simulation and no key is attributed
to anyone.
"""

from dataclasses import dataclass
from pathlib import Path

from secure_fed.audit.logs import Log
from secure_fed.errors import InputError
from secure_fed.ledger.chain import BrokenChainError
from secure_fed.protocols.identity import fingerprint
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study import roster
from secure_fed.study.binding import RUN_FILE, SIMULATION, Binding
from secure_fed.study.study import Study
from secure_fed.upgrade.logs import earlier_differences

_SIMULATED = "simulated-"


@dataclass(frozen=True)
class Signers:
    """The fingerprint of each party's card or, in a simulation, of its throwaway key."""

    simulated: bool
    fingerprints: dict[str, str]


def identify(log: Log, own_copy: Study | None) -> Signers:
    """Identify the signers. `own_copy` is the reviewer's study, which no forger wrote."""
    if own_copy is not None:
        _check_same_study(log, own_copy)
    pins, keys = log.plan.pins, log.context.keys
    if all(pins.values()):
        try:
            cards = roster.pinned_cards(pins)
        except InputError as error:
            cause = error.problems[0].partition(";")[0]
            raise BrokenChainError(f"{log.path}: in the header, {cause}") from None
        if all(cards[name].signing_key == key for name, key in keys.items()):
            return Signers(False, {name: card.fingerprint for name, card in cards.items()})
    unpinned = ", ".join(name for name, pin in pins.items() if not pin)
    problem = f"{log.path}: the header's keys are not those in its study"
    problem += f", which has no card for {unpinned}" if unpinned else ""
    if not log.header.run.startswith(_SIMULATED):
        raise BrokenChainError(problem)
    # An enrolled study can be simulated too, but a log's own claim of that is not enough.
    if any(pins.values()) and own_copy is not None:
        raise BrokenChainError(
            f"{problem}; it calls itself a simulation, which no card vouches for"
        )
    if any(pins.values()) and not _is_in_a_simulation(log):
        raise BrokenChainError(f"{problem}; if it is a simulation's, audit it in that run's folder")
    return Signers(True, {name: fingerprint(keys[name].public_bytes_raw()) for name in pins})


def _check_same_study(log: Log, own_copy: Study) -> None:
    own, theirs = own_copy.compiled, log.plan.agreed
    shared = own.settings.shared_keys()
    keys = earlier_differences(theirs, own_copy.as_written, own.used_keys, shared)
    if keys is None:
        keys = _differences(own.used_keys, log.plan.settings) or _step_differences(log, own_copy)
    if keys:
        shown = ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")
        raise BrokenChainError(
            f"{log.path}: the header's study is not the one given with --study; they differ in "
            f"{shown}"
        )


def _step_differences(log: Log, own_copy: Study) -> list[str]:
    """Compare the steps of two plans with equal settings, without building a user's network."""
    own = own_copy.compiled
    plan = own.compiled(log.plan.network) if own.settings.model.extractor else own.plan
    return _differences(plan.agreed, log.plan.agreed)


def _differences(ours: object, theirs: object, key: str = "") -> list[str]:
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return [] if ours == theirs else [key[1:]]
    names = sorted(ours.keys() | theirs.keys())
    return [k for n in names for k in _differences(ours.get(n), theirs.get(n), f"{key}.{n}")]


def _is_in_a_simulation(log: Log) -> bool:
    folder = log.path.resolve().parent
    run: Path = folder.parent if log.header.owner == COORDINATOR else folder.parent.parent
    if not (path := run / COORDINATOR / RUN_FILE).is_file():
        return False
    binding = Binding.read(path)
    return (binding.party, binding.run) == (SIMULATION, log.header.run)
