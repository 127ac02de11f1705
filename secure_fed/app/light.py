"""`secure-fed-light` is the command of the light distribution, which has only `audit`."""

from secure_fed.app import cli
from secure_fed.app.examples import add_examples
from secure_fed.app.review.commands import audit

_PROGRAM = "secure-fed-light"

app = cli.make_app(
    _PROGRAM, "Audit a run. The other commands are those of secure-fed, the full distribution."
)
app.command()(audit)
add_examples(app, _PROGRAM)


def main() -> None:
    """Run the light distribution's command line."""
    cli.main(app, _PROGRAM)
