"""What a release offered must stay. `python tests/test_interface.py` prints what is offered now."""

import inspect
import json
from enum import Enum
from pathlib import Path

import pytest
import typer

import dpaudit
from dpaudit.audit.cli.main import app

RELEASED = Path(__file__).parent / "fixtures" / "interface.json"


def arguments_of(value):
    """Those that may be given by position carry their place."""
    if inspect.isclass(value) and issubclass(value, Enum):
        return [member.value for member in value]
    if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [
        p.name if p.kind is p.KEYWORD_ONLY else f"{place}:{p.name}"
        for place, p in enumerate(parameters)
    ]


def flags_of(command, name):
    yield name, [flag for p in command.params for flag in p.opts if flag.startswith("--")]
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from flags_of(subcommand, f"{name} {word}")


def offered():
    modules = [dpaudit, dpaudit.reconstruction, dpaudit.teaching, dpaudit.theory]
    names = {f"{m.__name__}.{n}": arguments_of(getattr(m, n)) for m in modules for n in m.__all__}
    return names | dict(flags_of(typer.main.get_command(app), "dpaudit"))


@pytest.fixture
def released():
    return {name: words.split() for name, words in json.loads(RELEASED.read_text()).items()}


def test_every_released_name_argument_and_flag_is_still_there(released):
    now = offered()
    lost = {name: set(words) - set(now.get(name, ())) for name, words in released.items()}
    assert set(released) <= set(now)
    assert not {name: words for name, words in lost.items() if words}


if __name__ == "__main__":
    print(json.dumps({name: " ".join(words) for name, words in offered().items()}, indent=2))
