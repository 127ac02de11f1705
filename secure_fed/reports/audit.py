"""Present the result of an audit, as text for a terminal or as a page."""

from pathlib import Path

from secure_fed.audit.result import AuditResult, PassedAudit, StepUploads
from secure_fed.reports.page import write_page
from secure_fed.reports.risks import Page, risks_for
from secure_fed.text import printable


def write_audit_page(result: AuditResult, path: Path) -> None:
    """Write the page of an audit, whether it passed or failed."""
    write_page("audit.html", path, audit=result, limits=risks_for(Page.AUDIT))


def as_text(result: PassedAudit) -> str:
    """Return the audit as text. No text from a log can start a line or erase one."""
    lines = [
        ": ".join(result.verdict),
        f"Run {result.run}, {result.method}, study {result.study_digest}",
    ]
    if not result.protected:
        lines.append(f"NO PROTECTION: with {result.backend} sums, the coordinator saw each upload.")
    first_with: dict[tuple[str, ...], str] = {}  # the first site that has each list of uploads
    for site, left in result.sites.items():
        sent = f"{site} sent {left.messages:,} messages, {left.bytes:,} bytes."
        uploads = tuple(map(_upload_line, left.uploads))
        if uploads and (first := first_with.setdefault(uploads, site)) != site:
            lines += ["", f"{sent} Its uploads are of the same kinds as those of {first}."]
        else:
            lines += ["", f"{sent} Its uploads:", *uploads]
        if left.checks:
            lines.append(f"  {left.checks.in_words()}")
        if left.epsilon is not None:
            lines.append(
                f"  Its ledger gives ε = {left.epsilon:.3g}, δ = {result.delta:g}, "
                f"for each {result.unit}"
            )
            if result.noise == "shared":
                alone = left.epsilon_if_all_collude
                lines.append(f"  If all other sites collude, its own noise gives ε = {alone:.3g}")
    lines += ["", "What no site could check:", *(f"  {line}" for line in result.not_checked)]
    if result.about_the_target:
        lines += [
            "",
            f"Of the target, the coordinator sent: {', '.join(result.about_the_target)}",
        ]
    if model := result.model:
        lines += [
            "",
            f"Final model: SHA-256 {model.sha256}",
            f"  Sites that signed it: {', '.join(model.signed_by) or 'none'}",
            f"  Files that match it: {', '.join(model.files) or 'none is here'}",
        ]
    whose = "throwaway keys, of no enrolled party" if result.simulated else "cards"
    prints = result.fingerprints | result.throwaway_keys
    lines += ["", f"Signatures were verified against these {whose}:"]
    lines += [f"  {print_}  {name}" for name, print_ in prints.items()]
    if result.signed_nothing:
        lines.append(f"  No signature was verified from: {', '.join(result.signed_nothing)}")
    lines += ["", *(f"Note: {note}" for note in result.notes + result.warnings)]
    return "\n".join(map(printable, lines))


def _upload_line(upload: StepUploads) -> str:
    summed = (
        f", in sums of {upload.smallest_cohort} or more sites" if upload.smallest_cohort else ""
    )
    summed += ", split into two groups" if upload.in_groups else ""
    return f"  {upload.times} × {upload.meaning}: {'/'.join(upload.protection)}{summed}"
