"""The errors that are meant for users. Each line of a message gives a cause and its fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class SecureFedError(Exception):
    """The base class of the errors that secure-fed raises when it cannot go on.

    Its one argument is a message for the user, which gives the cause and how to fix it.
    """


class InputError(SecureFedError, ValueError):
    """A study, a file or an argument is wrong. This is also a `ValueError`.

    Args:
        *problems: One sentence for each problem. The message has one on each line.

    Attributes:
        problems: Those sentences, as a tuple.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class LinkError(SecureFedError):
    """The link to the coordinator failed. Nothing is lost, and trying again may succeed."""


class CellError(InputError):
    """An error that quotes a data file. `discreet` omits the quotation, for a service's log."""

    def __init__(self, template: str, quoted: str) -> None:
        """Build the message from `template`, which has a NUL where the quotation goes."""
        super().__init__(template.replace("\0", quoted))
        self.discreet = template.replace("\0", "(withheld; `secure-fed doctor` shows it)")


class Problems:
    """Gathers input errors, so that the user can fix them all before trying again."""

    def __init__(self, *, discreet: bool = False) -> None:
        self._found: list[str] = []
        self._discreet = discreet

    def add(self, problem: str) -> None:
        self._found.append(problem)

    @contextmanager
    def gather(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            lines = error.problems
            if self._discreet and isinstance(error, CellError):
                lines = (error.discreet,)
            self._found += [prefix + line for line in lines]

    def raise_any(self) -> None:
        if self._found:
            raise InputError(*dict.fromkeys(self._found))
