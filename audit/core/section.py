"""A part of a report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dpaudit.audit.render.figures import Grid, Plot


@dataclass(frozen=True)
class Section:
    """Figures as data, the same for people, and what must be said of them."""

    details: Mapping[str, Any] = field(default_factory=dict)
    grids: tuple[Grid, ...] = ()
    plots: tuple[Plot, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __add__(self, other: "Section") -> "Section":
        return Section(
            {**self.details, **other.details},
            self.grids + other.grids,
            self.plots + other.plots,
            self.notes + other.notes,
            self.warnings + other.warnings,
        )
