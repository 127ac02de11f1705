"""Run many studies in a row on a standing consortium, while its processes are killed at random.

    python -m benchmarks.consortium OUT [--studies 50] [--seconds 6] [--separate]

Three studies come first, with no kills, to time the start of a run. Every study must finish and
pass its joint audit, and each site's budget must equal the sum of its runs.
"""

import argparse
import contextlib
import io
import os
import random
import threading
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.standing import SITES, LocalConsortium, until
from secure_fed.audit.verify import audit
from secure_fed.clients.budget import total
from secure_fed.errors import InputError, LinkError
from secure_fed.ledger.chain import read_tail
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study.study import Study

CALM_STUDIES = 3
KINDS = (
    {"privacy.epsilon": 1},
    {"privacy.epsilon": 2, "method": "glm"},
    {"privacy.epsilon": 0.5},
    {"privacy.epsilon": 1.5, "method": "fedsgd", "rounds": 3},
)
SPARED = SITES[0]  # its node is never killed, so that its memory can be followed through all runs


def kill_at_random(group, mean_seconds, draw, over, kills):
    while not over.wait(draw.expovariate(1 / mean_seconds)):
        victim = draw.choice([COORDINATOR, *SITES])
        if victim == SPARED:
            for event in group.events(victim, "running")[-1:]:
                with contextlib.suppress(psutil.Error, ProcessLookupError):
                    process = psutil.Process(event["pid"])
                    is_job = process.pid == os.getsid(process.pid)  # the id may be in use again
                    if is_job and psutil.Process() in process.parents():
                        process.kill()
                        kills["a run's process"] += 1
            continue
        ready = len(group.events(victim, "ready"))
        group.kill(victim)
        kills["the coordinator" if victim == COORDINATOR else "a node"] += 1
        over.wait(draw.uniform(0, 1))
        group.start(victim)
        until(lambda: len(group.events(victim, "ready")) > ready)  # noqa: B023


def submitted(group, number):
    """Submit a study, although the coordinator may die before it replies."""
    purpose = f"Study {number} of the soak"

    def attempt():
        with contextlib.suppress(LinkError), contextlib.redirect_stdout(io.StringIO()):
            try:
                return group.submit(KINDS[number % len(KINDS)] | {"purpose": purpose})
            except InputError as error:
                if "the same study as" not in str(error):
                    raise
                return group.analyst().look("")[0].id
        time.sleep(0.5)

    return until(attempt)


def seconds_to_begin(group, proposal):
    """From the last approval, until the last site's first message of the run."""
    approved = max(group.inbox(site).store.get(proposal).decided_at for site in SITES)
    firsts = (read_tail(group.run_of(site, proposal) / "ledger.sqlite")[0] for site in SITES)
    return max(datetime.fromisoformat(entry.time).timestamp() for entry in firsts) - approved


def footprint(group, party):
    """Return a service's resident megabytes and open files, unless it has just been killed."""
    with contextlib.suppress(KeyError, psutil.Error):
        process = group.processes[party]
        return round(process.memory_info().rss / 1e6, 1), process.num_fds()


def soak(folder, studies, mean_seconds, *, share_imports=True, seed=0):
    over, kills, proposals, memory = threading.Event(), Counter(), [], []
    with LocalConsortium(folder, share_imports=share_imports, cap=1000).start() as group:
        given = group, mean_seconds, random.Random(seed), over, kills
        killer = threading.Thread(target=kill_at_random, args=given)
        try:
            for number in range(-CALM_STUDIES, studies):
                if number == 0:
                    killer.start()
                proposals.append(proposal := submitted(group, number))
                if number == -CALM_STUDIES:
                    group.approve(proposal)
                group.finish(proposal)
                memory.append({party: footprint(group, party) for party in (SPARED, COORDINATOR)})
                print(number + 1, proposal[:12], dict(kills), memory[-1], flush=True)
        finally:
            over.set()
            if killer.is_alive():
                killer.join()
        analyst = group.analyst()
        until(lambda: all(status.state == "finished" for status in analyst.look("")))
    spent = {site: [] for site in SITES}
    for proposal in proposals:
        study = Study.load(group.run_of(SPARED, proposal).with_name("study.toml"))
        found = audit(group.joint_folder(proposal), study=study)
        assert found.ok, found.problem
        assert (found.verdict[0], found.finished, found.ended_early) == ("Verified", True, False)
        for site in SITES:
            assert 0 < found.sites[site].epsilon <= study["privacy.epsilon"]
            spent[site].append(study["privacy.epsilon"])
    for site in SITES:
        charges = group.inbox(site).budget.charges()
        assert [charge.epsilon for charge in charges] == spent[site]
    return {
        "studies that finished and verified": len(proposals),
        "kills": dict(kills),
        "ε charged at each site, which is the sum of its runs": total(spent[SPARED]),
        "seconds from the last approval to a run's start": [
            round(seconds_to_begin(group, each), 1) for each in proposals[:CALM_STUDIES]
        ],
        "MB and open files, after the calm studies": memory[CALM_STUDIES - 1],
        "the same, at the end": memory[-1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--studies", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=6, help="the mean time between kills")
    parser.add_argument("--separate", action="store_true", help="give each party its own imports")
    options = parser.parse_args()
    figures = soak(
        options.out, options.studies, options.seconds, share_imports=not options.separate
    )
    for name, figure in figures.items():
        print(f"{name}: {figure}")
