"""Says how a line gets the records round the noise, and what to do about that."""

from dpaudit.audit.core.location import Location
from dpaudit.audit.training.pipeline.locating import LeakKind, LeakSource
from dpaudit.audit.training.watch.hooks import Line

PUBLIC_OR_NOISY = (
    "Take that value from public knowledge, or add noise to it and count that noise in the claim."
)
_WORDS = {
    LeakKind.KEYS: (
        "takes a vocabulary, categories or classes from the records",
        "Fix those ahead from public knowledge, or choose them with noise and a threshold.",
    ),
    LeakKind.STATISTIC: (
        "computes an exact statistic of the records before training",
        PUBLIC_OR_NOISY,
    ),
    LeakKind.BUFFERS: (
        "updates running statistics in the model from a private batch",
        "Keep no statistics of private batches. Replace BatchNorm with GroupNorm or LayerNorm.",
    ),
    LeakKind.CHOICE: (
        "measures the model on the private records without noise, and a choice follows from that",
        "Choose ahead, on public data, or by a noisy measure that the claim counts.",
    ),
    LeakKind.MEASURE: (
        "computes an exact figure from the private records, such as a loss",
        "Leave that figure out, compute it on public data, or add noise and count it in the claim.",
    ),
    LeakKind.SUM: (
        "combines private records into values that get no noise",
        "Clip each record's share of them, add noise, and count that noise in the claim.",
    ),
    LeakKind.SPREAD: (
        "adds one draw of noise to several values, so that their differences have none",
        "Draw the noise with the shape of the value that it is added to.",
    ),
    LeakKind.DIVISOR: (
        "changes the noisy sum by an exact value of its batch, such as its size",
        "Divide by a fixed number, such as the expected batch size, and use nothing else of the "
        "batch once the noise is added.",
    ),
    LeakKind.STATE: (
        "keeps a value of the batch for later steps, without noise",
        "Keep momentum, averages and errors only of noisy values, and give every tensor noise.",
    ),
}


def explained(source: LeakSource, message: str, remedy: str) -> tuple[str, str, Line | None]:
    """The message, the remedy and the line. The given remedy is for a fault of no known kind."""
    if source.kind is None:
        return message, remedy, source.line
    does, remedy = _WORDS[source.kind]
    if source.kind is LeakKind.CHOICE and source.chosen_at not in (None, source.line):
        does += f" at {where(source.chosen_at)}"
    return f"{message} This line {does}.", remedy, source.line


def where(line: Line | None) -> str:
    return str(Location.of(*line)) if line else "a library's line"
