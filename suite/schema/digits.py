"""Numbers as they are stored: digits that say nothing would fill files and their diffs."""


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
