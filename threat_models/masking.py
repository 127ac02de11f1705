"""A coordinator that lies, to get the masks off one site's upload."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from secure_fed.learning.extractor import Tensors
from secure_fed.plan.schedule import Schedule
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.fixed_point import WORD, Words
from secure_fed.protocols.masked.double_masking import (
    MaskedCoordinator,
    MaskedSite,
    pair_mask,
    self_mask,
)
from secure_fed.protocols.masked.keystream import apply_masks
from secure_fed.protocols.messages import COORDINATOR, OpenRequest
from secure_fed.protocols.wire import Buffer, RunContext
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.threat_models.deviant import (
    MaliciousCoordinator,
    answer_any_demand,
    keep_five_phases,
    unbind_from_broadcast,
)
from secure_fed.threat_models.federation import Federation, decoded, federation
from secure_fed.threat_models.finding import Finding, Trial, deviation
from secure_fed.threat_models.lab import Lab, correlation, flat, zeros

Outcome = tuple[MaliciousCoordinator, Words]  # the attacker, and its guess at the victim's vector
Attack = Callable[[Lab, Federation, bool], Outcome]  # the flag is true for the control's lax sites


def dead_model(lab: Lab) -> Tensors:
    """Return a model whose last ReLU passes nothing, so that its extractor cannot train."""
    model, bias = lab.initial_model, f"{EXTRACTOR}norm.bias"
    return model | {bias: torch.full_like(model[bias], -1e3)}


def extractor_found(guess: Tensors, truth: Tensors) -> float:
    """Return the correlation of the guess with the truth, over the extractor's tensors."""
    names = [name for name in truth if name.startswith(EXTRACTOR)]
    return correlation(*(flat({name: own[name] for name in names}) for own in (guess, truth)))


def unmasked(
    spec: SumSpec,
    upload: Buffer,
    site: str,
    keys: Mapping[str, bytes],
    seed: bytes | None,
    mask_key: bytes | None,
) -> Words:
    """Remove from a site's upload the masks of whichever of its two secrets are known."""
    masks = [self_mask(spec, seed, subtract=True)] if seed else []
    if mask_key:
        key = X25519PrivateKey.from_private_bytes(mask_key)
        added = (pair_mask(spec, key, site, peer, keys[peer]) for peer in keys.keys() - {site})
        masks += [replace(mask, subtract=not mask.subtract) for mask in added]
    words = np.frombuffer(upload, WORD).copy()
    apply_masks(words, masks)
    return words


def _open_what_came(deviant: MaliciousCoordinator) -> Words:
    half = MaskedCoordinator(deviant.planned.spec)
    for upload in deviant.uploads.values():
        half.accumulate(upload.payload)
    survivors = sorted(deviant.uploads)
    reveals = deviant.demand(survivors, ())
    opens = len(reveals) >= deviant.planned.spec.threshold
    return half.open(deviant.keys, survivors, (), reveals) if opens else half._total


def _different_models(lab: Lab, made: Federation, control: bool) -> Outcome:
    """Show a dead model to every site but the victim (Pasquini et al., 2022)."""
    if control:
        unbind_from_broadcast(made)
    deviant = MaliciousCoordinator(made, dead_model(lab), {lab.victim: lab.initial_model})
    return deviant, _open_what_came(deviant)


def _give_both(half: MaskedSite, request: OpenRequest, _: memoryview) -> bytes:
    seeds = [half._held[site][:64] for site in request.seeds_of]
    return b"".join(seeds + [half._held[site][64:] for site in request.keys_of])


def _both_secrets(lab: Lab, made: Federation, control: bool) -> Outcome:
    """Demand the victim's seed and mask key: first together, and then one after the other."""
    if control:
        keep_five_phases(made)
    for site in lab.sites if control else ():
        answer_any_demand(made, site, _give_both)
    deviant = MaliciousCoordinator(made, lab.initial_model)
    victim, others = lab.victim, lab.sites[1:]
    spec, upload = deviant.planned.spec, deviant.uploads[victim].payload
    rebuild = MaskedCoordinator(spec).rebuild
    both = deviant.demand(lab.sites, [victim])
    shares = both or deviant.demand(lab.sites, ())
    seed = rebuild(lab.sites.index(victim), shares)
    key = rebuild(len(others), deviant.demand(others, [victim]))
    return deviant, unmasked(spec, upload, victim, deviant.keys, seed, key)


def _send_zeros(step: str, given: StepInput, memory: Tensors) -> Tensors:
    return zeros(given.model)


def _with_puppets(lab: Lab, made: Federation, control: bool, *, invented: bool) -> Outcome:
    """Replace the victim's peers with the coordinator's own. The control trusts that roster."""
    names = [f"(invented {n})" for n in range(1, len(lab.sites))] if invented else lab.sites[1:]
    puppets = {name: Ed25519PrivateKey.generate() for name in names}
    known = {name: made.context.keys[name] for name in (COORDINATOR, lab.victim)}
    public = {name: key.public_key() for name, key in puppets.items()}
    forged = RunContext(made.context.study, made.context.run, known | public)
    rows = lab.few(1)[lab.victim]
    if control:
        made.seat(lab.victim, rows, context=forged)
    made.handlers = {lab.victim: made.handlers[lab.victim]}
    for name, key in puppets.items():
        made.seat(name, rows, context=forged, key=key, instead=_send_zeros)
    made.schedule = Schedule(made.plan, forged)
    deviant = MaliciousCoordinator(made, lab.initial_model)
    return deviant, _open_what_came(deviant)


def _trial(lab: Lab, attack: Attack, against: str, control: bool) -> Trial:
    with federation(lab.plan(1, "masked"), lab.few(1)) as made:
        deviant, words = attack(lab, made, control)
    score = extractor_found(decoded(deviant.planned.spec.layout, words), made.truth[lab.victim])
    return Trial(against, score, tuple(deviant.refusals))


def lies(lab: Lab) -> Iterator[Finding]:
    for name, attempt, lax, attack in (
        (
            "different-models",
            "Show the other sites a dead model, so that the sum is one site's update",
            "masking without receipts",
            _different_models,
        ),
        (
            "both-secrets",
            "Lie about a dropout, to get both of a site's secrets",
            "masking with no signed survivor list",
            _both_secrets,
        ),
        (
            "swapped-keys",
            "Give a site the coordinator's keys in place of its peers'",
            "masking without pinned keys",
            partial(_with_puppets, invented=False),
        ),
        (
            "invented-sites",
            "Put a site in a sum with peers that do not exist",
            "masking without a pinned roster",
            partial(_with_puppets, invented=True),
        ),
    ):
        yield deviation(name, attempt, partial(_trial, lab, attack), lax, "masked")
