"""`dpaudit model`."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.job import AttackJob, Audit, Inputs
from dpaudit.audit.core.errors import InputError

_FUNCTION, _FINISHED, _SHADOWS = "A training function", "A finished model", "Shadow models"
# The flags that would be ignored by each way in.
_OF_FUNCTION = ("data", "runs", "design", "bounds", "keep_seeds")
_OF_SAVED = ("architecture", "allow_pickle", "train")


def _option(name: str, panel: str | None, help: str, metavar: str | None = None) -> Any:
    return Option(name, metavar=metavar, help=help, rich_help_panel=panel)


@dataclass(frozen=True, kw_only=True)
class ModelJob(AttackJob):
    """Measure what a model leaks and about whom, and test the ε of its training."""

    target: Annotated[
        str | None,
        Argument(
            help="FILE.py:NAME of train(x, y) or train(texts); a saved model; or a Hugging Face "
            "name or folder. Without it, --members and --non-members are predictions."
        ),
    ] = None
    label: Annotated[str | None, _option("--label", None, "The column to predict.", "C")] = None
    column: Annotated[
        list[str] | None,
        _option("--column", None, "Features, predictions or text to use. May repeat.", "C"),
    ] = None
    group: Annotated[
        str | None, _option("--group", None, "Report leakage and accuracy by this column.", "C")
    ] = None
    risk_table: Annotated[
        Path | None, _option("--risk-table", None, "Write each row's risk here.", "FILE.csv")
    ] = None
    arg: flags.Arguments = None

    data: Annotated[
        Path | None, _option("--data", _FUNCTION, "The table or texts to train on.", "FILE")
    ] = None
    neighbours: Annotated[
        str, _option("--neighbours", _FUNCTION, "What the claim covers.", "add-remove|replace")
    ] = "add-remove"
    runs: Annotated[
        int | None,
        _option("--runs", _FUNCTION, "Models to train for the verdict (about 120).", "N"),
    ] = None
    design: Annotated[
        str | None,
        _option("--design", _FUNCTION, "By default the search chooses.", "one-run|independent"),
    ] = None
    bounds: Annotated[
        tuple[float, float] | None,
        _option("--bounds", _FUNCTION, "Keep the canaries' features in this range.", "LO HI"),
    ] = None
    keep_seeds: Annotated[
        bool, _option("--keep-seeds", _FUNCTION, "Never vary the seeds that the function sets.")
    ] = False

    members: Annotated[
        Path | None, _option("--members", _FINISHED, "Records that it was trained on.", "FILE")
    ] = None
    non_members: Annotated[
        Path | None, _option("--non-members", _FINISHED, "Records that it never saw.", "FILE")
    ] = None
    architecture: Annotated[
        str | None,
        _option(
            "--architecture", _FINISHED, "Builds the module for saved weights.", "FILE.py:NAME"
        ),
    ] = None
    allow_pickle: Annotated[
        bool, _option("--allow-pickle", _FINISHED, "Load a pickle, which can run any code.")
    ] = False
    train: Annotated[
        str | None,
        _option("--train", _FINISHED, "Trains shadows, for stronger attacks.", "FILE.py:NAME"),
    ] = None
    reference: Annotated[
        str | None,
        _option("--reference", _FINISHED, "A language model that never saw the members.", "NAME"),
    ] = None
    outputs: Annotated[
        str | None,
        _option("--outputs", _FINISHED, "probabilities, logits, values or losses.", "KIND"),
    ] = None

    shadows: Annotated[int, _option("--shadows", _SHADOWS, "How many to train.", "N")] = 32
    cache: Annotated[
        Path | None,
        _option("--cache", _SHADOWS, "Keep their outputs, which reveal records, here.", "FOLDER"),
    ] = None
    no_cache: Annotated[bool, _option("--no-cache", _SHADOWS, "Disregard --cache.")] = False

    def audit(self, inputs: Inputs) -> Audit:
        if self.target is None:
            audit = self._predictions(inputs)
        elif self.members is None and self.non_members is None:
            audit = self._function(self.target, inputs)
        elif _is_language_model(self.target):
            audit = self._language(self.target)
        else:
            audit = self._saved(self.target, inputs)
        return partial(audit, claim=self.claim(self.neighbours), risk_table=self.risk_table)

    def _function(self, target: str, inputs: Inputs) -> Audit:
        from dpaudit.audit.model.audit import audit_model
        from dpaudit.audit.model.finished.loading import read_data
        from dpaudit.audit.model.language.records import read_texts, takes_texts

        if self.data is None or ":" not in target:
            raise InputError(
                "A training function, given as FILE.py:NAME, needs --data FILE, and for a table "
                "--label COLUMN. A finished model needs --members and --non-members."
            )
        self._refuse("a training function", *_OF_SAVED, "reference", "outputs")
        train = self._callable(target)
        settings: dict[str, Any] = {
            "runs": self.runs,
            "design": self.design,
            "keep_seeds": self.keep_seeds,
        }
        if takes_texts(train, self.data, self.label):
            self._refuse("train(texts)", "label", "group", "bounds", "cache", "risk_table")
            return partial(audit_model, train, read_texts(self.data, self._text)[0], **settings)
        data, (label, group) = read_data(
            self.data, self.column, (self.label, self.group), inputs.warnings
        )
        return partial(
            audit_model,
            train,
            data,
            label=label,
            group=group,
            bounds=self.bounds,
            **settings,
            **self._shadow_settings(),
        )

    def _saved(self, target: str, inputs: Inputs) -> Audit:
        from dpaudit.audit.model.finished.audit import audit_finished_model
        from dpaudit.audit.model.finished.loading import load_model

        self._refuse("a saved model", *_OF_FUNCTION, "reference", "outputs")
        sides, names = self._sides(inputs)
        build = self._callable(self.architecture) if self.architecture else None
        model = load_model(Path(target).expanduser(), build, allow_pickle=self.allow_pickle)
        if self.train is not None:
            names |= {"train": self._callable(self.train), **self._shadow_settings()}
        return partial(audit_finished_model, model, *sides, **names)

    def _language(self, target: str) -> Audit:
        from dpaudit.audit.model.finished.audit import audit_finished_model
        from dpaudit.audit.model.language.records import read_texts

        self._refuse("a language model", *_OF_FUNCTION, *_OF_SAVED, "label", "outputs", "arg")
        texts, groups = zip(
            *(read_texts(f, self._text, self.group) for f in self._files()), strict=True
        )
        group = groups if self.group else None
        return partial(audit_finished_model, target, *texts, group=group, reference=self.reference)

    def _predictions(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.model.finished.predictions import audit_predictions

        sides, names = self._sides(inputs)
        self._refuse("predictions", *_OF_FUNCTION, *_OF_SAVED, "reference", "arg")
        return partial(audit_predictions, *sides, outputs=self.outputs, **names)

    @property
    def _text(self) -> str | None:
        if self.column and len(self.column) > 1:
            raise InputError("A record is one text. Give --column once.")
        return self.column[0] if self.column else None

    def _files(self) -> tuple[Path, Path]:
        if self.members is None or self.non_members is None:
            raise InputError(
                "Give a training function with --data and --label, or both --members and "
                "--non-members: records for a saved model, or else its predictions."
            )
        return self.members, self.non_members

    def _sides(self, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        from dpaudit.audit.model.finished.loading import read_data

        (members, (label, ours)), (others, (_, theirs)) = (
            read_data(file, self.column, (self.label, self.group), inputs.warnings)
            for file in self._files()
        )
        group = ours if ours is None or isinstance(ours, str) else (ours, theirs)
        return [members, others], {"label": label, "group": group}

    def _callable(self, reference: str) -> Any:
        from dpaudit.audit.runtime.targets import bind, load_target, parse_arguments

        # With both an architecture and a training function, --arg is the latter's.
        takes_arguments = self.train is None or reference == self.train
        return bind(load_target(reference), parse_arguments(self.arg) if takes_arguments else None)

    def _shadow_settings(self) -> dict[str, Any]:
        return {"shadows": self.shadows, "cache": None if self.no_cache else self.cache}

    def _refuse(self, way: str, *names: str) -> None:
        for field in fields(self):
            if field.name in names and getattr(self, field.name) != field.default:
                flag = field.name.replace("_", "-")
                raise InputError(f"--{flag} does not apply to {way}. Leave it out.")


def _is_language_model(target: str) -> bool:
    """A folder, or a name such as distilbert/distilgpt2 that cannot be a mistyped file."""
    from dpaudit.audit.model.finished.loading import SUFFIXES

    path = Path(target).expanduser()
    if path.exists():
        return path.is_dir()
    return ":" not in target and target.count("/") <= 1 and path.suffix.lower() not in SUFFIXES
