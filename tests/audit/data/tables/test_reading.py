import bz2
import gzip
import io
import lzma
import pickle
import re
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit import InputError
from dpaudit.audit.data.tables import cells, delimited, formats, limits, read_table, write_csv

CLEAN = 'name,age,income,member\nZoë,34,52000.25,1\n"Li, Wei",51,-310.5,0\nAna,28,1200.5,1\n'
EXPECTED = pd.read_csv(io.StringIO(CLEAN))
GERMAN = "name;age;income;member\nZoë;34;52.000,25;1\nLi, Wei;51;-310,5;0\nAna;28;1.200,5;1\n"
R_TABLE = (
    '"name" "age" "income" "member"\n"1" "Zoë" 34 52000.25 1\n"2" "Li, Wei" 51 -310.5 0\n'
    '"3" "Ana" 28 1200.5 1\n'
)
HEADER, BODY = CLEAN.split("\n", 1)

SAVED_AS = {
    "semicolons and decimal commas": GERMAN.encode(),
    "Windows-1252": GERMAN.encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "tabs": EXPECTED.to_csv(sep="\t", index=False).encode(),
    "separator line": f"sep=;\n{GERMAN}".encode(),
    "title": f"Staff, 2024\n\n{CLEAN}".encode(),
    "padded title": f"Staff,,,\nExported:,today,,\n,,,\n{CLEAN}".encode(),
    "comment": f"# made by a script, with, many, commas\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\nAna", "\n\n,,,\n  \nAna").encode() + b"\n\n",
    "spaces": CLEAN.replace("name,age", " name , age ").replace(",34,", ", 34 ,").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
    "index column": EXPECTED.to_csv().encode(),
    "shuffled index": EXPECTED.set_axis([7, 0, 4]).to_csv().encode(),
    "index saved twice": pd.read_csv(io.StringIO(EXPECTED.to_csv())).to_csv().encode(),
    "two-level index": EXPECTED.set_index([[0, 0, 1], [5, 6, 5]]).to_csv().encode(),
    "R's row names": EXPECTED.set_axis(["a", "b", "c"]).to_csv(quoting=2).encode(),
    "R's write.table with row names": re.sub(r'"(\d)"', r'"row \1"', R_TABLE).encode(),
    **{
        f"JSON by {orient}": EXPECTED.to_json(orient=orient).encode()
        for orient in ("columns", "index", "split", "table")
    },
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "R's write.table": R_TABLE.encode(),
    "R's write.table with tabs": re.sub("(?<!,) ", "\t", R_TABLE).encode(),
    "header again": CLEAN.replace("\nAna", f"\n{HEADER}\nAna").encode(),
    "units": f"{HEADER}\n,(years),[EUR],-\n{BODY}".encode(),
    "totals": f"{CLEAN}Total,113,52890.25,\n".encode(),
    "footnotes": f"{CLEAN}Total,113,52890.25,\n\nSource: payroll,,,\n* Before tax,,,\n".encode(),
    "psql": (GERMAN.replace("\nZ", "\n--+--+--+--\nZ").replace(";", " | ") + "(3 rows)").encode(),
    "accounting": CLEAN.replace("52000.25", '"$52,000.25"').replace("-310.5", "(310.5)").encode(),
    "full width": CLEAN.replace("34", "３４").replace("-310.5", "310.5-").encode(),
    "Markdown": f"```csv\n{CLEAN}```\n".encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON Lines": EXPECTED.to_json(orient="records", lines=True).encode(),
    "JSON": EXPECTED.to_json(orient="records", indent=2).encode(),
    "Parquet": EXPECTED.to_parquet(),
}


@pytest.fixture
def file(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(params=["small", "large"])
def either_reader(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(delimited, "_LARGE", 0)


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_table(file, way):
    pd.testing.assert_frame_equal(read_table(file(SAVED_AS[way])).frame, EXPECTED)


@pytest.mark.parametrize("other", ["ZOË", "Zoe\u0308", "Zoë.", "Ｚｏë"])
def test_two_spellings_of_one_category_earn_a_warning(file, other, capsys):
    assert not read_table(file(CLEAN)).warnings
    (warning,) = read_table(file(CLEAN.replace("Ana", other))).warnings
    assert warning.startswith("table.csv, column 'name': a value has two spellings")
    assert f"row 4, column 'name': {other!r} is 'Zoë' of row 2" in capsys.readouterr().err


def test_warnings_hold_no_cell_no_count_and_no_folder(file, capsys):
    records = [f"{n},{'' if n < 37 else 1},Lupus" for n in range(61)]
    records[5], records[7], records[9] = "HIV+,,Lupus", "7,,LUPUS", "9"
    lines = ["Ward of Dr Quill", "", "age,dose,illness", *records, "Total,24,", "", "Ask Dr Quill"]
    path = file("\n".join(lines))
    warnings = " ".join(read_table(path).warnings)
    assert "table.csv, row 9, column 'age'" in warnings
    assert not re.search("(?i)HIV|lupus|Quill", warnings) and str(path.parent) not in warnings
    assert set(re.findall(r"\d+", warnings)) == {"9", "13"}
    assert "'HIV+' is not a number" in capsys.readouterr().err


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize("labels", [[0], [0, 1], [1, 2, 3], [-1, 1]], ids=str)
@pytest.mark.parametrize("index", [False, range(4), [9, 2, 5, 2]], ids=str)
def test_numbered_columns_are_a_header(file, labels, index):
    frame = pd.DataFrame(np.random.default_rng(0).random((4, len(labels))), columns=labels)
    saved = frame.set_axis(index or range(4)).to_csv(index=bool(index))
    table = read_table(file(saved))
    pd.testing.assert_frame_equal(table.frame, frame.rename(columns=str))
    assert not table.warnings
    if len(labels) == 1:
        assert read_table(file(saved), ["score"]).numbers("score").tolist() == frame[0].tolist()


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        (BODY, ["0", "1", "2", "3"], 3),
        ("m,flu\nf,flu\nm,gout\n", ["0", "1"], 3),
        ("0\n1\n0\n", ["0"], 3),
        (",3\n1,4\n,5\n", ["0", "1"], 3),
        ("land,2020,2019\nPeru,5,6\nChad,7,8\n", ["land", "2020", "2019"], 2),
        ("ward,0,1\nA,5,6\nB,7,8\n", ["ward", "0", "1"], 2),
        (",x\n0.5,1\n0.7,2\n", ["column 1", "x"], 2),
        (",x\nm,1\nm,2\nf,3\nm,4\n", ["column 1", "x"], 4),
    ],
)
def test_a_record_is_no_header_and_data_is_no_index(file, content, names, rows):
    frame = read_table(file(content)).frame
    assert (list(frame), len(frame)) == (names, rows)


def test_a_workbook_is_read_past_its_notes_and_titles(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    page = book.create_sheet("Data")
    for row in [["Staff"], [], list(EXPECTED), *EXPECTED.to_numpy().tolist()]:
        page.append(row)
    book.save(tmp_path / "book.xlsx")
    pd.testing.assert_frame_equal(read_table(tmp_path / "book.xlsx").frame, EXPECTED)


def test_numpy_files(tmp_path):
    np.save(tmp_path / "vector.npy", [1.5, 2.5])
    np.savez(tmp_path / "named.npz", Score=[0.5, 0.25], member=[True, False], note="unrelated")
    np.savetxt(tmp_path / "text.txt", [[0.5, 1], [0.25, 0]], header="score member")
    assert read_table(tmp_path / "vector.npy", ["age"]).numbers("age").tolist() == [1.5, 2.5]
    for name in ("named.npz", "text.txt"):
        table = read_table(tmp_path / name, ["score", "member"])
        assert table.numbers("score").tolist() == [0.5, 0.25]
        assert table.flags("member").tolist() == [True, False]


def test_columns_are_found_in_any_case_and_named_as_asked(file):
    frame = read_table(file("AGE , Net Income\n1,2\n"), ["net_income", "age"]).frame
    assert frame.to_dict("list") == {"net_income": [2], "age": [1]}


@pytest.mark.parametrize("words", ["TRUE FALSE", "yes no", "1 0", "1.0 0.0", "Y n", "True 0"])
def test_flags_in_any_spelling(file, words):
    yes, no = words.split()
    table = read_table(file(f"id,member\n1,{yes}\n2,{no}\n3,{yes}\n"))
    assert table.flags("member").tolist() == [True, False, True]


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("x\n1,5\n2,25\n3\n", [1.5, 2.25, 3]),
        ("x,y\n1,2\n3,4\n5,6\n\nSource: a survey\n", [1, 3, 5]),
        ("1.5\n2.25\n3\n", [1.5, 2.25, 3]),
        ("Ages\n\nx\n1\n   \n2\n", [1, 2]),
        ("x;y\n1.234;0,5\n2.000;1,5\n", [1234, 2000]),
        ("x;y\n1.234;0.5\n2.000;1.5\n", [1.234, 2]),
        ("x;y\n1,234;a\n2,000;b\n", [1.234, 2]),
        ('x,y\n"1,234",0.5\n"2,000",1.5\n', [1234, 2000]),
        ("x,y\n1 234 567,a\n-inf,b\n", [1234567, -np.inf]),
    ],
)
def test_numbers_in_any_convention(file, content, values):
    assert read_table(file(content), ["x"]).numbers("x").tolist() == values


@pytest.mark.parametrize("separator", "\t;|,")
@pytest.mark.parametrize("cell", ["a\nb, c", "[1, 2, 3, 4]"])
def test_commas_within_cells_are_no_separator(file, separator, cell):
    frame = pd.DataFrame({"x": [1, 2, 3], "y": cell, "z": cell})
    saved = frame.to_csv(sep=separator, index=False)
    pd.testing.assert_frame_equal(read_table(file(saved)).frame, frame)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("names", [["Zoë", "Müller €4"], ["ÉÈÊ", "ÀÂÄ", "ñ"], ["±§¶"]], ids=str)
def test_unusual_letters_survive_any_encoding(file, encoding, names):
    content = "n;a\n" + "".join(f"{name};3\n" for name in names)
    assert read_table(file(content.encode(encoding))).frame["n"].tolist() == names


@pytest.mark.parametrize("padding", ["", " "])
def test_text_with_a_nul_is_not_taken_for_utf_16(file, padding):
    with pytest.raises(InputError, match="neither text"):
        read_table(file(f"x,y\n1,a\0b\n2,c{padding}\n3,d\n"))


def test_a_last_record_with_only_a_name_is_no_footnote(file):
    assert len(read_table(file(f"{CLEAN}Jo Doe,,,\n")).frame) == 4


def test_text_stays_text(file):
    frame = read_table(file("id,country\n007,NA\n7,None\n12345678901234567890,=1+1\n")).frame
    assert frame["id"].tolist() == ["007", "7", "12345678901234567890"]
    assert frame["country"].tolist() == ["NA", "None", "=1+1"]


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize("content", ["x,y\n1,a\n\nn/a,b\n3,c\n", 'Title\nx\n1\n""\n3\n'])
def test_missing_values_are_kept_and_named(file, content):
    table = read_table(file(content), ["x"])
    assert len(table.frame) == 3
    assert "missing values in 'x'" in table.warnings[-1]
    with pytest.raises(InputError, match=r"table\.csv, row 4, column 'x': the value is missing"):
        table.numbers("x")


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1.234;a\n2.000;b\n", r"row 2, column 'x': '1.234' may have a decimal mark"),
        ('x,y\n"1,234",a\n', r"row 2, column 'x': '1,234' may have a decimal mark"),
        ("x,y\n1,a\n2,b\nabout 3,c\n", r"row 4, column 'x': 'about 3' is not a number"),
        ("x,y\n1,a\n2,b\n3,c\n4,d,e\n", r"row 5 has 3 cells"),
        ('x,y\n1,a\n2,"b\n3,c\n', r"quote that opens in row 3"),
        ("x,x\n1,2\n", r"columns 1 and 2 could both be 'x'"),
        ("xx,y\n1,2\n", r"no column 'x'\. Did you mean 'xx'"),
        ("1,2\n3,4\n", r"does not name its columns"),
        ("x,y\n", r"no rows"),
        ("", r"empty"),
        ('{"x": 1}\n{"x": 2,}\n', r"row 2, column \d+ is not valid JSON"),
        ('{"x": 1, "x": 2}\n', r"same key twice"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" * 3, r"neither text"),
        (pickle.dumps(EXPECTED), r"pickle"),
        (EXPECTED.to_parquet()[:-20], r"damaged"),
    ],
    ids=range(15),
)
def test_what_is_wrong_or_ambiguous_is_named(file, content, message):
    with pytest.raises(InputError, match=message):
        read_table(file(content), ["x"])


def test_arrays_of_objects_are_never_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="can run code"):
        read_table(tmp_path / "objects.npy")


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 100_000])
def test_deep_nesting_is_refused(file, depth):
    with pytest.raises(InputError, match="levels of nesting"):
        read_table(file('{"x":' * depth + "1" + "}" * depth + "\n", "deep.jsonl"))


def test_size_is_judged_before_unpacking(file, monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 10**5)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packing:
        packing.writestr("x.npy", bytes(10**6))
    for content in (archive.getvalue(), gzip.compress(b"1\n" * 10**6), b"1\n" * 10**5):
        with pytest.raises(InputError, match="more than 100,000 bytes"):
            read_table(file(content))


def zipped(method=zipfile.ZIP_DEFLATED, name="x.npy"):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", method) as packing:
        packing.writestr(name, bytes(2**25))
    return archive.getvalue()


def understated(archive):
    return archive.replace((2**25).to_bytes(4, "little"), (9).to_bytes(4, "little"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: gzip.compress(bytes(2**20)) * 32, "more than"),
        (lambda: bz2.compress(bytes(2**20)) * 32, "more than"),
        (lambda: lzma.compress(bytes(2**20), preset=0) * 32, "more than"),
        (lambda: understated(zipped()), "damaged"),
        (lambda: understated(zipped(name="xl/workbook.xml")), "damaged"),
        (lambda: understated(zipped(zipfile.ZIP_BZIP2)), "unusual compression"),
        (lambda: pd.DataFrame({"x": np.zeros(2**22)}).to_parquet(), "more than"),
        (lambda: pd.DataFrame({"x": ["a" * 2**15] * 2**10}).to_parquet(), "more than"),
    ],
    ids=["gzip", "bzip2", "xz", "npz", "xlsx", "zip of bzip2", "Parquet", "Parquet text"],
)
def test_a_refusal_takes_no_memory(file, monkeypatch, content, message):
    monkeypatch.setattr(limits, "BYTES", 2**24)
    path = file(content())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("error", [MemoryError(), OSError("Out of memory: malloc failed")])
def test_a_lack_of_memory_is_not_called_damage(file, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(formats, "read_parquet", fail)
    monkeypatch.setattr(cells, "typed", lambda *_: bytearray(2**62))
    for content in (SAVED_AS["Parquet"], CLEAN):
        with pytest.raises(InputError, match="does not fit in the memory"):
            read_table(file(content))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), (";", "."), ("|", ".")]),
)
def test_floats_survive_any_dialect_exactly(tmp_path_factory, values, dialect):
    path = tmp_path_factory.mktemp("floats") / "table.csv"
    frame = pd.DataFrame({"x": values, "y": 0.5})
    frame.to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    assert read_table(path).numbers("x").tolist() == values


def test_written_text_is_no_formula(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", " @cmd", "-2+3", "Zoë\r=1"], "n": [-1, -2.5, 3, 4]})
    write_csv(frame, tmp_path / "out.csv")
    saved = pd.read_csv(tmp_path / "out.csv")
    assert saved["'=name"].tolist() == ["'=1+1", "' @cmd", "'-2+3", "Zoë\r=1"]
    assert saved["n"].tolist() == [-1, -2.5, 3, 4]
