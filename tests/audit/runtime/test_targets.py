import statistics

import pytest

from dpaudit import InputError, TargetError
from dpaudit.audit.core.provenance import target_hash
from dpaudit.audit.core.sources import imported_files
from dpaudit.audit.runtime.targets import bind, load_target, parse_arguments


@pytest.fixture
def write(tmp_path):
    def save(name, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
        return tmp_path / name

    return save


def test_each_target_gets_the_modules_beside_it(write):
    for folder in ("one", "two"):
        write(f"{folder}/early.py", f"NAME = {folder!r}")
        write(f"{folder}/late.py", f"NAME = {folder!r}")
        source = "import early as e\ndef f():\n import late as l\n return e.NAME, l.NAME"
        assert load_target(f"{write(f'{folder}/release.py', source)}:f")() == (folder, folder)


def test_a_file_may_bear_a_librarys_name_or_stand_in_a_package(write):
    assert load_target(f"{write('statistics.py', 'def mean(): return 7')}:mean")() == 7
    assert load_target("statistics:mean") is statistics.mean
    write("their_package/__init__.py", "")
    write("their_package/noise.py", "SCALE = 3")
    file = write(
        "their_package/release.py", "from .noise import SCALE\nclass A:\n f = lambda: SCALE"
    )
    assert load_target(f"{file}:A.f")() == 3


@pytest.mark.parametrize(
    ("source", "name", "kind", "message"),
    [
        ("def release(): ...", "relase", InputError, "Did you mean 'release'"),
        ("release = 3", "release", InputError, "not a function"),
        ("def release(:", "release", TargetError, "SyntaxError"),
        ("\n1 / 0", "release", TargetError, r"(?s)ZeroDivisionError.*line 2"),
        ("import sys; sys.exit(1)", "release", TargetError, "__main__"),
    ],
)
def test_what_cannot_be_loaded_is_explained(write, source, name, kind, message):
    with pytest.raises(kind, match=message):
        load_target(f"{write('target.py', source)}:{name}")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.py:f", "no file"),
        ("absent.module:f", "no module"),
        ("file.py", "names no function"),
    ],
)
def test_what_is_not_there_is_named(reference, message):
    with pytest.raises(InputError, match=message):
        load_target(reference)


def test_arguments_are_literals_or_text():
    pairs = ["a=0.5", "b=(0, 1)", "c=true", "d=north", "e=x=y", "f=__import__('os')"]
    assert list(parse_arguments(pairs).values()) == [
        0.5,
        (0, 1),
        True,
        "north",
        "x=y",
        "__import__('os')",
    ]
    with pytest.raises(InputError, match=r"'epsilom'.*data, epsilon"):
        bind(lambda data, epsilon: None, {"epsilom": 1})


def test_the_hash_follows_imported_files_and_arguments(write):
    write("scale_beside.py", "SCALE = 1")
    file = write("t.py", "def f(a):\n import scale_beside")
    target = load_target(f"{file}:f")
    hashes = [target_hash(target), target_hash(bind(target, {"a": 1}))]
    assert target_hash(target) == hashes[0]
    write("scale_beside.py", "SCALE = 2")
    assert len({*hashes, target_hash(target)}) == 3


def test_a_library_on_the_path_is_not_taken_for_the_users_code(write, monkeypatch):
    library = write("extra/big_library/__init__.py", "")
    write("extra/big_library-1.dist-info/RECORD", "big_library/__init__.py,,\n")
    own = write("extra/own_module.py", "")
    monkeypatch.syspath_prepend(library.parents[1])
    assert list(imported_files(write("t.py", "import big_library, own_module"))) == [own]
