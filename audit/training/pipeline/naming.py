"""Names files and saved values in a report. A script may have made those names from its records."""

import re
from collections.abc import Iterable
from os.path import splitext

from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.saved import Keys
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.watch.files import WORD, words_of_script

_MOST_NAMED = 200
_UNNAMED = "a file's name"


def saved_names(request: ScriptRun, run: NoisyRun, saved: Iterable[Keys]) -> list[str]:
    """Only keys that are there on other records too. Of those, `*` hides a word of the records."""
    own, records = words_of_script(request), run.base.records
    runs = [run.base.recording, *([run.unlike.own] if run.unlike else [])]
    starts = [
        {keys[:length] for keys in one.ending.outputs for length in range(1, len(keys) + 1)}
        for one in runs
    ]
    steady = set.intersection(*starts)

    def shown(word: re.Match[str]) -> str:
        # A number may be a person's, which stays as it is in every table that is tried.
        is_made_up = not word[0].isalpha() or run.unlike is None
        return "*" if word[0] not in own and is_made_up else word[0]

    def masked(key: str) -> str:
        """All of it if a record gave any, since the rest may be the script's words by chance."""
        stem, suffix = splitext(key)  # noqa: PTH122
        words = [word for word in WORD.findall(key) if word.isalpha() and word not in own]
        if records and (any(map(records.has_cell, {key, stem})) or any(map(records.holds, words))):
            return "*" + suffix * (suffix[1:] in own and not records.has_cell(key))
        return WORD.sub(shown, key)

    names = []
    for keys in sorted(saved)[:_MOST_NAMED]:
        known = [key for at, key in enumerate(keys) if keys[: at + 1] in steady]
        file, *inside = [masked(key) for key in known] or [_UNNAMED]
        names.append(f"{'.'.join(inside)} in {file}" if inside else file)
    return list(dict.fromkeys(names))
