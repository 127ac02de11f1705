"""The errors of the protocols, and the fixed codes by which a site reports them."""

from collections.abc import Sequence
from enum import StrEnum

from secure_fed.protocols.faults import Fault


class Code(StrEnum):
    """A reason for a refusal. A site never tells the coordinator more about a failure."""

    MALFORMED = "malformed"
    WRONG_VERSION = "wrong-version"
    WRONG_RUN = "wrong-run"
    FORGED = "forged"
    REPLAYED = "replayed"
    OUT_OF_ORDER = "out-of-order"
    MISSING_BROADCAST = "missing-broadcast"
    MISSING_KEYS = "missing-keys"
    MISSING_SECRET = "missing-secret"  # noqa: S105
    INEXACT = "inexact"  # its replay differs from the broadcast, which it must see to compare
    BAD_TOTAL = "bad-total"
    BAD_BROADCAST = "bad-broadcast"
    BAD_HISTORY = "bad-history"
    BAD_MODEL = "bad-model"
    BAD_KEYS = "bad-keys"
    SAME_KEYS = "same-keys"
    BAD_SHARES = "bad-shares"
    TOO_FEW = "too-few"
    NOT_A_SURVIVOR = "not-a-survivor"
    DIFFERENT_BROADCAST = "different-broadcast"
    DIFFERENT_KEYS = "different-keys"
    DIFFERENT_SURVIVORS = "different-survivors"
    SPLIT_POD = "split-pod"
    BOTH_SHARES = "both-shares"
    BAD_SUM = "bad-sum"  # all that a CKKS opener says, whatever is wrong
    POLICY = "policy"
    WITHDRAWN = "withdrawn"  # for good, by its operator
    # One code for every local cause: to say "out of bounds" would describe the data.
    SITTING_OUT = "sitting-out"


class ViolationError(Exception):
    """A peer broke the protocol. `code` may be sent; the text is for our own operator."""

    def __init__(self, code: Code, detail: str) -> None:
        super().__init__(f"{detail} ({code})")
        self.code = code


class OutOfBoundsError(Exception):
    """A local value does not fit its segment, so this site must sit the sum out."""

    def __init__(self, segment: str, bound: float, *, finite: bool) -> None:
        # Not the value itself: this text goes into logs.
        what = f"a value outside ±{bound:g}" if finite else "NaN or infinity"
        super().__init__(f"{segment} holds {what}")
        self.segment = segment


class AttemptFailedError(Exception):
    """This attempt at the sum cannot be opened, and nobody will answer it again."""


class BadDealingError(AttemptFailedError):
    """A site's secret cannot be rebuilt. `lacking` lists the sites with too few shares."""

    def __init__(self, faults: Sequence[Fault], lacking: Sequence[str]) -> None:
        super().__init__("a site's masks cannot be removed")
        self.faults, self.lacking = faults, lacking


class BadTotalError(AttemptFailedError):
    """The openers refused the total: some survivor's upload does not match its tags."""


class RunEndedError(AttemptFailedError):
    """Openers refused a total at a threshold of n. They begin no further sum."""
