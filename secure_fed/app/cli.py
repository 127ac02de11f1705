"""The `secure-fed` command. Each command imports what it needs, so `--help` is quick."""

import atexit
import gc
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Annotated

import typer

from secure_fed.app import logs
from secure_fed.app.deployment import commands as deployment
from secure_fed.app.examples import add_examples
from secure_fed.app.options import (
    AnalysisName,
    DataFile,
    Encoding,
    Force,
    Overrides,
    Plugins,
    RunFolder,
    StudyFile,
    Threshold,
    epsilons_in,
    of_analysis,
    study_from,
)
from secure_fed.app.review import commands as review
from secure_fed.app.standing import commands as standing
from secure_fed.errors import SecureFedError
from secure_fed.extras import distribution, needing_extras, release
from secure_fed.ledger.chain import BrokenChainError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"{distribution()} {release()}")
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train one model across sites, with a coordinator that sees only sums."""


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. [default: demo, demo-2, ...]")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the demo in DIR.")] = False,
) -> None:
    """Watch four sites train a digit classifier for an unlabelled target."""
    from secure_fed.app.demo.demo import run_demo

    run_demo(out, resume=resume)


@app.command()
def init(
    site: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="A site's table, .npz file or image folder. Give 3 or more."
        ),
    ] = None,
    target: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The target's data. It needs no labels.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The label, or the event. Repeat it for multilabel."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="classification, multilabel, regression, survival or segmentation."
        ),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="For survival, the time followed.")
    ] = None,
    event: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE", help="The label's value that is the event, or positive."),
    ] = None,
    censored: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE", help="For survival, a value that means censoring."),
    ] = None,
    leave_out: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column not to use. Repeatable.")
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Learn from this column of free text.")
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For text, an encoder on the Hugging Face hub, or its folder."
        ),
    ] = None,
    patient: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column or folder level that names patients."),
    ] = None,
    epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="Turn on DP, with the method and network that suit it."),
    ] = None,
    private_target: Annotated[
        bool, typer.Option("--private-target", help="Let nothing of the target reach the sites.")
    ] = False,
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as statistics, glm, cox or fedavg.")
    ] = None,
    ranges: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Take the ranges from a run of statistics.")
    ] = None,
    min_cell: Annotated[
        int, typer.Option(metavar="N", help="The fewest patients in a category or a class.")
    ] = 10,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="BLACK WHITE",
            help="For images of over 8 bits, the values that are black and white.",
        ),
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What .npz files hold: images, signals or embeddings."),
    ] = None,
    channels: Annotated[
        int | None, typer.Option(metavar="N", help="For signals, the number of channels.")
    ] = None,
    scaling: Annotated[
        str | None,
        typer.Option(metavar="BY", help="For signals: channel, or window if units differ."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The study.")] = Path("study.toml"),
    encoding: Encoding = "utf-8",
    separator: Annotated[
        str | None, typer.Option(metavar="CHARACTER", help="The separator of a text file's cells.")
    ] = None,
    header_line: Annotated[
        int | None, typer.Option(metavar="N", help="The line that has the columns' names.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="A text file's decimal mark: . or ,")
    ] = None,
    force: Force = False,
) -> None:
    """Draft a commented study from the sites' data files."""
    from secure_fed.app.drafting.draft import draft_study

    remarks = draft_study(
        site or [],
        target,
        label,
        out,
        force=force,
        encoding=encoding,
        patient=patient,
        text=text,
        encoder=encoder,
        task=task,
        time=time,
        method=method,
        ranges=ranges,
        min_cell=min_cell,
        window=window,
        kind=kind,
        channels=channels,
        scaling=scaling,
        event=event or (),
        censored=censored or (),
        leave_out=leave_out or (),
        separator=separator,
        header_line=header_line,
        decimal=decimal,
        epsilon=epsilon,
        private_target=private_target,
    )
    for remark in remarks:
        print(f"Note: {remark}.")
    print(f"Wrote {out}. Look it over, then run: secure-fed simulate {out} --out run")


@app.command()
def simulate(
    study: StudyFile,
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the results.")],
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue a stopped run.")] = False,
) -> None:
    """Run all parties of a study on this machine."""
    loaded = study_from(study, overrides, with_data=True)
    from secure_fed.app import runs
    from secure_fed.coordinator.metrics import METRICS_FILE, RunMetrics
    from secure_fed.plan.results import files_in
    from secure_fed.reports.run import summary

    try:
        runs.simulate(loaded, out, resume=resume)
    except KeyboardInterrupt:
        print("Stopped. To continue, repeat the command with --resume.", file=sys.stderr)
        raise
    metrics = RunMetrics.read(out / METRICS_FILE)
    for line in summary(metrics):
        print(line)
    for file in files_in(metrics.results):
        print(f"Result: {out / file}")
    if metrics.has_model and not loaded.compiled.members:
        print(f"Model:  {out / 'model.safetensors'}")
    print(f"Card:   {out / 'model-card.html'}\nReport: {out / 'report.html'}")


@app.command()
def sweep(
    study: StudyFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or a sweep to resume.")],
    epsilon: Annotated[
        str, typer.Option(metavar="LIST", help="Values of ε; inf means no DP.")
    ] = "1,3,8,inf",
    seeds: Annotated[int, typer.Option(help="Runs for each method and ε.")] = 3,
    methods: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="The methods to compare. Networks get FedAvg added."),
    ] = None,
    noise: Annotated[
        str | None, typer.Option(metavar="LIST", help="Such as own,shared. [default: the study's]")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask cluster.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Local processes. [default: cores]")] = None,
    overrides: Overrides = None,
) -> None:
    """Measure accuracy, or the widths of intervals, against the privacy budget."""
    budgets = epsilons_in(epsilon)
    loaded = study_from(study, overrides, with_data=scheduler is None)
    from secure_fed.app.sweeps.sweep import sweep as run_sweep

    rows = run_sweep(
        loaded,
        out,
        epsilon=budgets,
        seeds=seeds,
        methods=[word.strip() for word in methods.split(",")] if methods else None,
        noise=[word.strip() for word in noise.split(",")] if noise else None,
        scheduler=scheduler,
        workers=workers,
    )
    print(f"Results: {out / 'results.csv'}\nReport:  {out / 'report.html'}")
    print("Choosing settings on real data spends privacy that no single run's ε covers.")
    if failed := [row for row in rows if row["status"] != "ok"]:
        runs = len(failed) + len({row["folder"] for row in rows} - {None})
        raise SecureFedError(
            f"{len(failed)} of {runs} runs failed, the first because {failed[0]['error']}. "
            "Repeat the command to try them again"
        )


@app.command()
def predict(
    run: RunFolder,
    data: DataFile,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE.csv", help="Where the predictions go. For masks, a folder."),
    ],
    analysis: AnalysisName = None,
    threshold: Threshold = None,
    encoding: Encoding = "utf-8",
    plugins: Plugins = None,
    force: Force = False,
) -> None:
    """Write each row's prediction: a class, probabilities, a value, a risk or a mask."""
    from secure_fed.app.predict import write_predictions

    run = of_analysis(run, analysis)
    count = write_predictions(
        run, data, out, force=force, encoding=encoding, plugins=plugins or (), threshold=threshold
    )
    print(f"Wrote {count:,} predictions to {out}.")


@app.command()
def evaluate(
    run: RunFolder,
    data: DataFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the results.")],
    analysis: AnalysisName = None,
    threshold: Threshold = None,
    encoding: Encoding = "utf-8",
    plugins: Plugins = None,
) -> None:
    """Score a model on labelled rows, with 95% intervals and a calibration plot."""
    from secure_fed.app import evaluation
    from secure_fed.coordinator.metrics import scores_in
    from secure_fed.reports.scores import summary

    run = of_analysis(run, analysis)
    metrics = evaluation.evaluate(
        run, data, out, threshold=threshold, encoding=encoding, plugins=plugins or ()
    )
    for line in summary(metrics["task"], scores_in(metrics), str(data)):
        print(line)
    print(f"Scores: {out / 'metrics.json'}\nReport: {out / 'report.html'}")


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A name that ends in .onnx or .pt2.")],
    analysis: AnalysisName = None,
    plugins: Plugins = None,
    force: Force = False,
) -> None:
    """Save a model as ONNX, or so that it runs with torch alone."""
    from secure_fed.app.export import export as save
    from secure_fed.app.export import is_onnx

    save(of_analysis(run, analysis), out, force=force, plugins=plugins or ())
    if is_onnx(out):
        print(f"Wrote {out}. On made-up rows, ONNX Runtime gave the same values as predict.")
    else:
        print(f"Wrote {out}. Load it with torch.export.load.")


for command in (*review.COMMANDS, *deployment.COMMANDS, *standing.COMMANDS):
    app.command()(command)
add_examples(app)


def main() -> None:
    """Run the command line. An error that is meant for the user exits with 2, and no traceback."""
    logs.configure()
    atexit.register(gc.freeze)  # a last search for cycles would take a sixth of a short command
    on_sigterm = signal.signal(signal.SIGTERM, _as_ctrl_c)
    try:
        with needing_extras("this command"):
            app(prog_name="secure-fed")
    except (SecureFedError, BrokenChainError) as error:
        _fail(*error.args)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"{where}{error.strerror or error}; check the path, its permissions and free space")
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """Do what Ctrl-C does at this moment, since a service manager stops a party by SIGTERM."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


def _fail(*problems: str) -> None:
    for problem in problems:
        logs.log.error("%s", problem, extra={"event": "error"})
    sys.exit(2)
