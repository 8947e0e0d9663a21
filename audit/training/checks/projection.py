"""What a run that --max-steps has stopped would spend in all. An estimate decides no verdict."""

from collections.abc import Callable
from typing import Any

from dpaudit.audit.core.section import Section


def whole_run(
    taken: int,
    by_loops: int | None,
    by_target: int | None,
    epsilon_with: Callable[[int], float | None],
    claimed: float | None,
) -> Section:
    """`epsilon_with` gives ε after so many more steps like the last. `claimed` is for all steps."""
    by_loops = by_loops if by_loops and by_loops > taken else None
    if (length := by_loops or by_target or 0) <= taken:
        return Section()
    if (epsilon := epsilon_with(length - taken)) is None:
        return Section()
    epsilon = float(f"{epsilon:.3g}")
    source = "If its loops run to their ends," if by_loops else "Going by its calibration,"
    note = (
        f"{source} the whole run has {length:,} steps. At the noise measured, they would spend "
        f"about ε = {epsilon:g}"
    )
    if claimed is not None:
        note += f", against the claimed {claimed:.3g}"
    details: dict[str, Any] = {"steps": length, "epsilon": epsilon}
    return Section(
        {"whole_run": details}, notes=(f"{note}. That is an estimate, and decides nothing.",)
    )
