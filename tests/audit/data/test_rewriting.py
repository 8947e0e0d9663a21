"""A neighbour is written in the file's own format, and differs only where its table does."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from dpaudit.audit.data.rewriting import PrivateFile
from dpaudit.audit.data.tables import read_table

PEOPLE = pd.DataFrame(
    {"age": [34, 71, 28, 66], "town": ["Köln", "Ulm, Donau", "Köln", "Bonn"], "pay": [1.5, 2, 3, 4]}
)
NUMBERS = PEOPLE[["age", "pay"]]


def as_json(**options):
    return (
        lambda frame, path: frame.to_json(path, **options),
        lambda path: pd.read_json(path, **options),
    )


def as_csv(**options):
    return (
        lambda frame, path: frame.to_csv(path, index=False, **options),
        lambda path: pd.read_csv(path, **options),
    )


FORMATS = {
    "plain.csv": as_csv(),
    "german.csv": as_csv(sep=";", decimal=",", encoding="cp1252"),
    "wide.tsv": as_csv(sep="\t", encoding="utf-16"),
    "marked.csv": as_csv(encoding="utf-8-sig", quoting=1),
    "packed.csv.gz": as_csv(),
    "packed.csv.bz2": as_csv(),
    "indexed.csv": (pd.DataFrame.to_csv, lambda path: pd.read_csv(path, index_col=0)),
    "table.parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "book.xlsx": (lambda frame, path: frame.to_excel(path, index=False), pd.read_excel),
    "lines.jsonl": as_json(orient="records", lines=True),
    **{f"{o}.json": as_json(orient=o) for o in ("records", "columns", "index", "split", "table")},
    "lists.json": (
        lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
        lambda path: pd.DataFrame(json.loads(path.read_text())),
    ),
    "named.npz": (
        lambda frame, path: np.savez(path, **NUMBERS),
        lambda path: pd.DataFrame(dict(np.load(path))),
    ),
    "matrix.npy": (
        lambda frame, path: np.save(path, NUMBERS.to_numpy()),
        lambda path: pd.DataFrame(np.load(path), columns=["0", "1"]),
    ),
    "spaced.txt": (
        lambda frame, path: np.savetxt(path, NUMBERS.to_numpy()),
        lambda path: pd.DataFrame(np.loadtxt(path), columns=["0", "1"]),
    ),
}


def private(path, content, columns=None):
    path.write_bytes(content)
    return PrivateFile(read_table(path, columns))


def with_row(frame, **values):
    return pd.concat([frame, frame[:1].assign(**values)], ignore_index=True)


@pytest.mark.parametrize("name", FORMATS)
def test_the_formats_own_reader_finds_the_neighbour(tmp_path, name):
    write, read = FORMATS[name]
    write(PEOPLE, path := tmp_path / name)
    file = PrivateFile(read_table(path))
    new = {"age": -5, "town": 'a "new", one', "pay": 1e6 + 0.25, "0": 7.0, "1": -0.5}
    table = with_row(file.frame[1:], **{name: new[name] for name in file.frame})
    path.write_bytes(file.content(table))
    found = read(path)
    assert found.index.is_unique
    pd.testing.assert_frame_equal(found.reset_index(drop=True), table, check_dtype=False)


def test_all_else_in_a_text_file_stays_byte_for_byte(tmp_path):
    head = b'Survey 2024\r\n\r\nid;"name";zip;pay;note\r\n'
    rows = [
        b'p1;"Zo\xeb";01234;"1.200,50 \x80";"two\r\nlines"\r\n',
        b'p2;"Al";10115;"800,00 \x80";\r\n',
        b'p3;"Bo";00042;"NA"; x \r\n',
    ]
    file = private(tmp_path / "a.csv", head + b"".join(rows), ["zip", "pay"])
    assert file.content(file.frame) == head + b"".join(rows)
    assert file.content(file.frame.drop(1)) == head + rows[0] + rows[2]
    added = file.content(with_row(file.frame, zip=7, pay=12345.5)).removeprefix(
        head + b"".join(rows)
    )
    assert added.split(b";")[2:4] == [b"00007", b'"12.345,5 \x80"']
    assert added.split(b";")[0] not in (b"p1", b"p2", b"p3")


def test_equal_rows_keep_their_own_unread_cells(tmp_path):
    file = private(tmp_path / "a.csv", b"age,name\n30,al\n30,bo\n40,cy", ["age"])
    assert file.content(file.frame[:2]) == b"age,name\n30,al\n30,bo"


def test_whole_numbers_with_a_gap_stay_whole_and_keep_their_mark(tmp_path):
    file = private(tmp_path / "a.csv.gz", gzip.compress(b"age,n\n30,1\nNA,2\n40,3\n"))
    table = with_row(with_row(file.frame[:1], age=99), age=pd.NA, n=9)
    assert file.frame["age"].dtype == "Int64"
    assert gzip.decompress(file.content(table)) == b"age,n\n30,1\n99,1\nNA,9\n"


def test_nested_json_keeps_its_nesting(tmp_path):
    records = [{"who": {"age": age}, "visits": [age, 2]} for age in (30, 40)]
    file = private(tmp_path / "a.json", json.dumps(records).encode())
    table = with_row(file.frame, **{"who.age": 5, "visits_1": 9})
    assert json.loads(file.content(table)) == [*records, {"who": {"age": 5}, "visits": [30, 9]}]


def test_parquet_keeps_its_types_and_declared_categories(tmp_path):
    kinds = pd.Categorical(["a", "b", "a"], ["b", "a", "unused"])
    frame = pd.DataFrame(
        {"kind": kinds, "n": np.int8([1, 2, 3]), "day": pd.Timestamp("2020-01-01")}
    )
    frame.to_parquet(path := tmp_path / "a.parquet")
    file = PrivateFile(read_table(path))
    path.write_bytes(file.content(with_row(file.frame[:1], n=np.int8(100))))
    assert pd.read_parquet(path).dtypes.equals(frame.dtypes)
    assert pd.read_parquet(path)["n"].tolist() == [1, 100]


def test_a_workbook_keeps_its_other_sheets_and_its_title(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"note": ["public"]}).to_excel(book, sheet_name="notes", index=False)
        PEOPLE.to_excel(book, sheet_name="people", index=False, startrow=2)
    file = PrivateFile(read_table(path))
    path.write_bytes(file.content(file.frame[2:]))
    assert pd.read_excel(path, "notes")["note"].tolist() == ["public"]
    assert pd.read_excel(path, "people", header=2)["age"].tolist() == [28, 66]
