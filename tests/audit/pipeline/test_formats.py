import numpy as np
import pytest

from dpaudit import InputError
from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.formats.reading import read_records
from tests.audit.pipeline.format_cases import FILES, RECORDS, on_file, write_file


@pytest.mark.parametrize("name", FILES.split())
def test_other_records_are_written_in_the_files_own_form(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_file(name, 1)
    records = read_records(tmp_path / name, None, tmp_path / "store")
    content = records.content(next(Changes(records, 1).unlike()))
    (other := tmp_path / "other").mkdir()
    for file, source in ({"": content} if isinstance(content, bytes) else content).items():
        if source is not None:
            (other / name / file).parent.mkdir(parents=True, exist_ok=True)
            (other / name / file).write_bytes(getattr(source, "read_bytes", lambda s=source: s)())
    again = read_records(other / name, None, tmp_path / "second store")
    assert list(again.frame) == list(records.frame) and len(again.frame) == RECORDS
    assert not again.frame.equals(records.frame) or content != records.content(None)


@pytest.mark.parametrize(
    "pipeline",
    [
        on_file("notes.txt", "vocabulary", "domain"),
        on_file("arrays.npz", "a_little_low", "noise"),
        on_file("by_class"),
        on_file("sites", "", "sampling", unit="file"),
    ],
    ids=lambda one: one.name,
)
def test_each_kind_of_file_gets_its_verdict(pipeline):
    pipeline.check()


def test_a_pickled_object_is_refused_and_never_run(tmp_path):
    np.save(file := tmp_path / "objects.npy", np.array([{"age": 1}] * 10))
    with pytest.raises(InputError, match="plain arrays"):
        read_records(file, None, tmp_path / "store")
