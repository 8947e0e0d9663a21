"""The studies, and the flags with which each takes the user's table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Study:
    """Its code is the module of this name in `studies`, and in `figures`.

    Attributes:
        needs: The flags that must come with `--data`.
        allows: The flags that may. A study with neither takes no table.
    """

    name: str
    question: str
    needs: tuple[str, ...] = ()
    allows: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def flags(self) -> tuple[str, ...]:
        return (*self.needs, *self.allows)


STUDIES = {
    study.name: study
    for study in (
        Study(
            "audit-vs-theory",
            "How close do attacks on DP-SGD come to its curve?",
            needs=("label",),
            allows=("column",),
        ),
        Study(
            "library-comparison",
            "Which library's mean is most accurate, and is it private?",
            needs=("column",),
            allows=("bounds",),
        ),
        Study("averaging", "What do repeated queries reveal, with and without a ledger?"),
        Study(
            "reconstruction",
            "What do published counts add to what an attacker knows?",
            needs=("secret",),
            allows=("column",),
        ),
        Study("defences", "Which defences of a query service work, and at what cost?"),
        Study(
            "tail-groups",
            "What does privacy cost small groups, and in training time?",
            needs=("label", "group"),
            allows=("column",),
        ),
        Study(
            "synthetic",
            "How do the utility and the risk of synthetic data follow epsilon?",
            allows=("column",),
        ),
    )
}
