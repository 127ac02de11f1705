"""Make text safe to put in a CSV file that someone will open in a spreadsheet."""

from secure_fed.data import cells


def csv_safe(cell: str) -> str:
    """Escape a cell that a spreadsheet would otherwise run as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if risky and cells.number(cell) is None else cell
