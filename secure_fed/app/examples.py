"""Each command's `--help` ends with one of these examples."""

import typer

_SITE = (
    "study.toml --identity identity --data patients.csv \\\n    --coordinator fed.example.org:8443"
)

_CALLER = "--identity identity --coordinator fed.example.org:8443"

EXAMPLES = {
    "demo": ["--out demo"],
    "init": ["--site a.csv --site b.csv --site c.csv --label disease"],
    "simulate": ["study.toml --out run --set privacy.epsilon=3"],
    "sweep": ["study.toml --epsilon 1,3,inf --seeds 3 --out sweep"],
    "predict": ["run new.csv --out predictions.csv"],
    "evaluate": ["run labelled.csv --out evaluation"],
    "export": ["run --out model.onnx", "run --out model.pt2"],
    "plan": ["study.toml", "study.toml --html plan.html"],
    "audit": ["run --study study.toml --html audit.html"],
    "attack": ["study.toml --out attacks"],
    "identity": ["north --out identity"],
    "enroll": ["study.toml coordinator.card north.card south.card east.card"],
    "doctor": ["study.toml --data patients.csv", _SITE],
    "coordinator": ["study.toml --identity identity --out run \\\n    --listen 0.0.0.0:8443"],
    "site": [f"{_SITE} --out run"],
    "status": ["run", "run --json"],
    "withdraw": [
        'run --identity identity --reason "ethics approval ended"',
        "3fa94c01d2e7 --node node.toml",
    ],
    "budget": ["heart --identity identity --epsilon 8"],
    "consortium": [
        "consortium.toml coordinator.card north.card south.card east.card \\\n"
        "    --analyst analyst.card",
        "consortium.toml",
    ],
    "amend": [f"west.card {_CALLER}", f"--remove west {_CALLER}"],
    "serve": ["serve.toml"],
    "node": ["node.toml"],
    "account": ["officer --config node.toml"],
    "submit": [f"study.toml --dataset cardiology --wait --out results \\\n    {_CALLER}"],
    "studies": [_CALLER, f"3fa94c01d2e7 --wait --out results \\\n    {_CALLER}"],
    "inbox": ["--node node.toml", "3fa94c01d2e7 --node node.toml"],
    "approve": ["3fa94c01d2e7 --node node.toml"],
    "decline": ['3fa94c01d2e7 --node node.toml --reason "no ethics approval"'],
}


def add_examples(app: typer.Typer) -> None:
    """Give each of the app's commands its example. `\\b` stops the lines from being wrapped."""
    for command in app.registered_commands:
        assert command.callback is not None
        name = command.callback.__name__
        lines = [f"  secure-fed {name} {arguments}" for arguments in EXAMPLES[name]]
        command.epilog = "\n".join(["\b", f"Example{'s' * (len(lines) > 1)}:", *lines])
