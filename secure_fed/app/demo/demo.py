"""Run the demo, through the same `init` and `simulate` that a user's study takes."""

import itertools
from pathlib import Path

import numpy as np

from secure_fed.app.demo.domains import TARGET_ROWS, Domain, make_domains
from secure_fed.app.demo.upload import UploadTap, draw_upload
from secure_fed.app.drafting.draft import draft_study
from secure_fed.app.runs import run_simulation
from secure_fed.coordinator.metrics import METRICS_FILE, RunMetrics
from secure_fed.errors import InputError
from secure_fed.meter import say
from secure_fed.plan.registry import BASELINE, BUILT_IN, WITH_TARGET, find_method, title_of
from secure_fed.reports import plots
from secure_fed.reports.page import REPORT_FILE, write_page
from secure_fed.reports.plots import plotting
from secure_fed.storage import replacing
from secure_fed.study.study import Study

ROUNDS = 8
EPSILON = 1.0
_STUDIES = {"study.toml": None, "study-dp.toml": EPSILON}
_WATCHED = "mnist"


def run_demo(out: Path | None, *, resume: bool = False) -> None:
    out = _choose_folder(out, resume=resume)
    domains = make_domains()
    print("Four sites hold labelled digits. The coordinator's target is trained on without labels.")
    for domain in domains:
        print(f"  {domain.name:<8} {domain.origin}", flush=True)
    _write_studies(domains, out)
    study, private = (Study.load(out / name, {"rounds": ROUNDS}) for name in _STUDIES)
    runs = []
    try:
        adapting = [name for name in BUILT_IN if find_method(name).needs_target]
        for method in (BASELINE, *adapting):
            runs.append(_run(study.replace({"method": method}), out))
        runs.append(_run(private, out))
    except KeyboardInterrupt:
        say(f"Stopped. To continue: secure-fed demo --out {out} --resume")
        raise
    _report(domains, runs, out)


def _choose_folder(out: Path | None, *, resume: bool) -> Path:
    if resume:
        out = out or Path("demo")
        if not (out / "data" / "target.npz").exists():
            raise InputError(f"{out} holds no demo to resume; give its folder as --out")
    elif out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(Path(name) for name in names if not Path(name).exists())
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already exists; choose another --out, or add --resume")
    return out


def _write_studies(domains: list[Domain], out: Path) -> None:
    """Write the demo's data and studies, except those that a stopped demo has already written."""
    paths = [out / "data" / f"{domain.name}.npz" for domain in domains]
    for domain, path in zip(domains, paths, strict=True):
        if path.exists():
            continue
        with replacing(path) as scratch, scratch.open("wb") as file:
            if domain is domains[-1]:  # The rows to adapt on are saved without their labels.
                train, test = np.split(domain.x, [TARGET_ROWS])
                np.savez(file, x_train=train, x_test=test, y_test=domain.y[TARGET_ROWS:])
            else:
                np.savez(file, x=domain.x, y=domain.y)
    for name, epsilon in _STUDIES.items():
        if not (out / name).exists():
            draft_study(paths[:-1], paths[-1], None, out / name, epsilon=epsilon)


def _run(study: Study, out: Path) -> RunMetrics:
    plan = study.compiled.plan
    tap = UploadTap(_WATCHED, plan.main_step) if plan.method == WITH_TARGET else None
    try:
        run = run_simulation(study, out / plan.method, resume=True, progress=True, tap=tap)
        return RunMetrics.read(run.path / METRICS_FILE)
    finally:
        if tap and tap.update is not None and tap.upload is not None:
            with replacing(out / "upload.npz") as scratch, scratch.open("wb") as file:
                np.savez(file, update=tap.update, upload=tap.upload, round=tap.round)


def _report(domains: list[Domain], runs: list[RunMetrics], out: Path) -> None:
    with np.load(out / "upload.npz") as caught:
        update, upload, round_ = caught["update"], caught["upload"], int(caught["round"])
    correlation = float(np.corrcoef(update, upload)[0, 1])
    named = {_name(run): run for run in runs}
    with plotting():
        curves = plots.by_round({k: v.rounds for k, v in named.items()}, "accuracy", width=8)
        figure = draw_upload(update, upload)
    write_page(
        "demo.html",
        out / REPORT_FILE,
        runs=[{"name": name, "metrics": metrics} for name, metrics in named.items()],
        curves=curves,
        domains=[{"name": d.name, "origin": d.origin, "strip": _strip(d)} for d in domains],
        upload={
            "figure": figure,
            "site": _WATCHED,
            "round": round_,
            "size": len(upload),
            "correlation": correlation,
            "chance": 2 / len(upload) ** 0.5,
        },
    )
    print(f"\nThe first values of site {_WATCHED}'s update, and what the coordinator received:")
    print("  update", *(f"{value:>12.6f}" for value in update[:5]))
    print("  upload", *(f"{value:>12d}" for value in upload[:5]))
    print(f"  Correlation over all {len(upload):,} values: {correlation:.4f}")
    print("\nAccuracy on the target:")
    for name, metrics in named.items():
        print(f"  {name:<16} {metrics.scores.accuracy:.1%}")
    print(f"\nReport: {out / REPORT_FILE}")


def _name(run: RunMetrics) -> str:
    title = title_of(run.method)
    return f"{title}, ε = {EPSILON:g}" if run.privacy else title


def _strip(domain: Domain) -> str:
    """Return an image of one example of each digit, side by side, as a data URL."""
    examples = [domain.x[domain.y == digit][0] for digit in range(10)]
    return plots.embed_pixels(np.concatenate(examples, axis=1), 64)
