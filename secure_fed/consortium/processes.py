"""Run each check and each study in a process of its own, within limits of time and memory.

The processes are forked from a server that has made the slow imports once, so each begins at once.
The supervising process never imports torch. A process ends when its supervisor does, however that
dies. It can be killed at any moment, since every party's files are made to survive that.
"""

import logging
import multiprocessing
import os
import secrets
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

import msgspec
import psutil
from msgspec import Struct

from secure_fed.consortium.proposals import ProposalError, RefusalCode
from secure_fed.errors import InputError, LinkError, SecureFedError
from secure_fed.extras import needing_extras
from secure_fed.ledger.chain import BrokenChainError
from secure_fed.storage import write_bytes
from secure_fed.text import duration, printable

CHECK_SECONDS = 900  # for compiling a proposal and trying it on made-up rows
MAX_CRASHES = 10  # of one job, while its supervisor lives

_LONGEST_LOG = 2**24
_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_WHILE_SUSPENDED = 20

log = logging.getLogger("secure_fed")


class JobResult(Struct, frozen=True):
    """How a job ended. A job that `crashed` or was `cut off` can simply be started again."""

    ending: Literal["done", "error", "crashed", "cut off", "over limit"]
    text: str = ""
    code: RefusalCode | None = None
    value: msgspec.Raw = msgspec.Raw(b"null")  # what the job returned, as JSON


@dataclass(frozen=True)
class JobLimits:
    """The time on the clock, and the resident memory with that of any children, for one job."""

    seconds: float
    memory_gb: float


class Job:
    """One running process.

    A thread of its own enforces its limits. The supervisor could not, if it were waiting for a lock
    that this very process holds, such as the budget's.
    """

    def __init__(self, process: BaseProcess, result_file: Path, limits: JobLimits) -> None:
        self._process, self._result_file, self._limits = process, result_file, limits
        self._started, self._stopped = time.monotonic(), threading.Event()
        self._verdict: JobResult | None = None  # why its watcher killed it
        self._handle: psutil.Process | None = None  # it can tell if the id has been used again
        with suppress(psutil.Error):
            self._handle = psutil.Process(process.pid)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def pid(self) -> int | None:
        """The process's id."""
        return self._process.pid

    @property
    def seconds(self) -> float:
        """The time since it began."""
        return time.monotonic() - self._started

    def poll(self) -> JobResult | None:
        """Return the result once the process has ended."""
        if (status := self._process.exitcode) is None:
            return None
        how = f"signal {-status}" if status < 0 else f"status {status}"
        result = self._verdict or JobResult("crashed", f"its process ended with {how}")
        if self._result_file.exists():
            result = msgspec.json.decode(self._result_file.read_bytes(), type=JobResult)
        self.stop()
        return result

    def stop(self) -> None:
        """Kill the process, and any that it started."""
        self._stopped.set()
        self._kill()
        self._process.join(5)
        with suppress(ValueError):  # a process that waits for a dead disk cannot be killed yet
            self._process.close()
        self._result_file.unlink(missing_ok=True)

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._handle and self._handle.is_running():
                return [self._handle, *self._handle.children(recursive=True)]
        return []

    def _kill(self) -> None:
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()

    def _watch(self) -> None:
        limits, suspended = self._limits, 0
        while self._verdict is None and not self._stopped.wait(_SECONDS_BETWEEN_LOOKS):
            used, is_suspended = 0.0, False
            for process in self._family():
                with suppress(psutil.Error):
                    used += process.memory_info().rss / 1e9
                    is_suspended |= process.status() == psutil.STATUS_STOPPED
            suspended = suspended + 1 if is_suspended else 0
            if self.seconds > limits.seconds:
                text = f"it reached its limit of time after {duration(self.seconds)}"
                self._verdict = JobResult("over limit", text)
            elif used > limits.memory_gb:
                text = f"it took {used:.2g} GB, over limits.memory_gb = {limits.memory_gb:g}"
                self._verdict = JobResult("over limit", text)
            elif suspended > _LOOKS_WHILE_SUSPENDED:
                self._verdict = JobResult("crashed", "its process was suspended, and so was killed")
        if self._verdict:
            self._kill()


class ForkServer:
    """Starts jobs. `module` has a function for each kind of job, and importing it warms up."""

    def __init__(self, module: str) -> None:
        self._module, self._context = module, multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([module])
        self._scratch = tempfile.TemporaryDirectory(prefix="secure-fed-")
        self.folder = Path(self._scratch.name)  # only this user can enter it

    def warm_up(self) -> None:
        """Start the server, and wait until it has made its imports."""
        process = self._context.Process(target=os.getpid)
        process.start()
        process.join()

    def start(self, function: str, argument: object, log_file: Path, limits: JobLimits) -> Job:
        """Call a function of the module in a new process, whose output goes to `log_file`."""
        result_file = self.folder / secrets.token_hex(8)
        log_file.parent.mkdir(0o700, parents=True, exist_ok=True)
        if log_file.exists() and log_file.stat().st_size > _LONGEST_LOG:
            log_file.replace(log_file.with_suffix(".old"))
        arguments = f"{self._module}:{function}", argument, log_file, result_file
        process = self._context.Process(target=_work, args=arguments)
        try:
            process.start()
        except (EOFError, ConnectionError):  # the server was killed just now; this starts another
            time.sleep(0.5)
            process = self._context.Process(target=_work, args=arguments)
            process.start()
        return Job(process, result_file, limits)

    def close(self) -> None:
        """Kill every process that this one has started, the server among them."""
        family = psutil.Process().children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(psutil.Process().children(), 5)
        self._scratch.cleanup()


def _work(function: str, argument: object, log_file: Path, result_file: Path) -> None:
    os.setsid()  # Ctrl-C is for the supervisor
    os.umask(0o077)
    output = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    result = _result_of(lambda: resolve_name(function)(argument))
    if result.text:
        log.error("%s", result.text, extra={"event": "error"})
    write_bytes(result_file, msgspec.json.encode(result))
    os._exit(0)  # no thread that a job left behind can keep its process alive


def _end_with_the_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os.killpg(0, signal.SIGKILL)


def _result_of(job: Callable[[], object]) -> JobResult:
    try:
        with needing_extras("this study"):
            return JobResult("done", value=msgspec.Raw(msgspec.json.encode(job())))
    except LinkError as error:
        return JobResult("cut off", one_line(error))
    except (SecureFedError, BrokenChainError, OSError) as error:
        code = error.code if isinstance(error, ProposalError) else None
        return JobResult("error", one_line(error), code)
    except Exception as error:
        traceback.print_exc()
        return JobResult("crashed", f"its process failed with {type(error).__name__}")


def one_line(error: Exception) -> str:
    """Return an error's message as one short, printable line."""
    problems = error.problems if isinstance(error, InputError) else [str(error)]
    return printable(". ".join(problems))[:2000]
