"""Runs the commands and code of every page, and follows its links.

A command that should not exit 0 ends in `# exits N`. A block that cannot run here follows the line
`<!-- not run: REASON -->`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dpaudit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def as_python(language, text):
    if language == "python":
        return text + "".join(f"{name}()\n" for name in re.findall(r"(?m)^def (test_\w+)", text))
    script = re.sub(r"(?m)\s+# exits (\d)$", r" && exit 99 || test $? = \1", text)
    return f"__import__('subprocess').run(['bash', '-exo', 'pipefail', '-c', {script!r}], check=1)"


def program_of(page):
    return "\n".join(
        as_python(language, text)
        for skipped, language, text in BLOCK.findall(page.read_text())
        if not skipped and language in ("python", "sh", "bash")
    )


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    for folder in ("examples", "experiments"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "page.py").write_text(program_of(page))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "DPAUDIT_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text()))
    modules = [dpaudit, dpaudit.adapters, dpaudit.reconstruction, dpaudit.teaching, dpaudit.theory]
    assert {name for module in modules for name in module.__all__} <= listed
