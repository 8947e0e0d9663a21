import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"src/dpaudit": "dpaudit"} | {n: f"dpaudit/{n}" for n in ("theory", "attacks", "audit")}


def test_a_wheel_built_from_the_sdist_holds_every_source_file(tmp_path):
    expected = set()
    for folder, home in FOLDERS.items():
        copy = tmp_path / folder
        shutil.copytree(ROOT / folder, copy, ignore=shutil.ignore_patterns("__pycache__"))
        expected |= {f"{home}/{f.relative_to(copy).as_posix()}" for f in copy.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("out/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
