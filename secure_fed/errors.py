"""Errors that are meant for users: each line gives a cause and its mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class SecureFedError(Exception):
    """The work cannot go on, for a reason that the message explains."""


class InputError(SecureFedError, ValueError):
    """A study, a file or an argument is wrong. The message has one line for each problem."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Problems:
    """Gathers input errors, so that the user can mend them all before trying again."""

    def __init__(self) -> None:
        self._found: list[str] = []

    def add(self, problem: str) -> None:
        self._found.append(problem)

    @contextmanager
    def gather(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._found += [prefix + problem for problem in error.problems]

    def raise_any(self) -> None:
        if self._found:
            raise InputError(*dict.fromkeys(self._found))
