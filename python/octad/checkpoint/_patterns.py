"""The ways in which configs name modules."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from octad._extras import require_models_extra
from octad.checkpoint._settings import Settings

MAX_PATTERNS = 4096
MAX_PATTERN_LENGTH = 2048
MAX_REPEATS = 1000
MAX_MATCH_SECONDS = 1.0

# What each match adds to the time allowed: some ten times what an ordinary one takes.
_SECONDS_PER_MATCH = 1e-4

_WRAPPERS = re.compile(r"(?:(?:language_)?model\.)*")
_LEAST_REPEATS = re.compile(r"\{(\d+)")


def bare(path: str) -> str:
    """Without the leading `model.` and `language_model.`, whose order and number differ between libraries."""
    return _WRAPPERS.sub("", path, count=1)


def spellings(path: str) -> list[str]:
    """The names that one module of a language model may have in a config, its own first."""
    name = bare(path)
    others = [name, f"model.{name}"]
    if "language_model." in path:
        others += [f"language_model.{name}", f"language_model.model.{name}", f"model.language_model.{name}"]
    return list(dict.fromkeys([path, *others]))


def runs(path: str) -> Iterator[str]:
    """Each run of whole dotted parts."""
    parts = path.split(".")
    return (".".join(parts[first:end]) for first in range(len(parts)) for end in range(first + 1, len(parts) + 1))


def glob_pattern(glob: str) -> str:
    """The regex for a name in which `*` stands for any text."""
    return ".*".join(map(re.escape, re.split(r"\*+", glob)))


class Patterns:
    """Regexes from a config, in order. Python's own engine cannot be stopped, so they run on one that can."""

    def __init__(self, patterns: Iterable[str], settings: Settings, key: str, *, is_whole: bool = False) -> None:
        """Each matches from the start of a path, and with `is_whole` up to its end."""
        self._patterns = list(patterns)
        self._settings, self._key, self._is_whole = settings, key, is_whole
        self._seconds_left = MAX_MATCH_SECONDS
        if len(self._patterns) > MAX_PATTERNS:
            settings.refuse(key, f"at most {MAX_PATTERNS} patterns", len(self._patterns))
        self._compiled = [self._compile(pattern) for pattern in self._patterns]

    def first_match(self, names: Iterable[str]) -> int | None:
        """The place of the first pattern that matches one of `names`."""
        if not self._compiled:
            return None
        names = list(names)
        # Time that is saved up stays under the limit, so that no later match can take longer than that.
        earned = _SECONDS_PER_MATCH * len(names) * len(self._compiled)
        deadline = time.thread_time() + min(self._seconds_left + earned, MAX_MATCH_SECONDS)
        try:
            for place, compiled in enumerate(self._compiled):
                match = compiled.fullmatch if self._is_whole else compiled.match
                if any(match(name, timeout=max(deadline - time.thread_time(), 0)) for name in names):
                    return place
        except (TimeoutError, MemoryError):
            problem = f"matching {self._patterns[place]!r} takes longer than the limit of {MAX_MATCH_SECONDS:g} s"
            raise self._settings.error(self._key, problem) from None
        finally:
            self._seconds_left = deadline - time.thread_time()
        return None

    def _compile(self, pattern: str) -> Any:
        require_models_extra("a config with patterns", "regex")
        import regex

        if len(pattern) > MAX_PATTERN_LENGTH:
            self._settings.refuse(self._key, f"patterns of at most {MAX_PATTERN_LENGTH} characters", len(pattern))
        # The engine unrolls counted repeats as it compiles, and verbose mode could hide them among spaces.
        if math.prod(max(int(count), 1) for count in _LEAST_REPEATS.findall(pattern)) > MAX_REPEATS:
            self._settings.refuse(self._key, f"counted repeats that multiply to at most {MAX_REPEATS}", pattern)
        if re.search(r"\(\?\w*x", pattern):
            self._settings.refuse(self._key, "a pattern without the verbose flag", pattern)
        try:
            return regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            raise self._settings.error(self._key, f"{pattern!r} is not a regular expression: {error}") from error


class SkipList:
    """Entries that match a run of whole dotted parts, so that `mlp.gate` does not catch `mlp.gate_proj`."""

    KEYS = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, settings: Settings) -> None:
        entries = {entry.strip(".") for entry in settings.names(*self.KEYS)}
        self.names = {entry for entry in entries if entry and "*" not in entry and not entry.startswith("re:")}
        patterns = [
            entry[3:] if entry.startswith("re:") else rf"(?:.*\.)?{glob_pattern(entry)}(?:\.|$)"
            for entry in sorted(entries - self.names - {""})
        ]
        self._patterns = Patterns(patterns, settings, self.KEYS[0])

    def __contains__(self, path: str) -> bool:
        names = spellings(path)
        is_named = bool(self.names) and any(not self.names.isdisjoint(runs(name)) for name in names)
        return is_named or self._patterns.first_match(names) is not None


class Targets:
    """compressed-tensors' entries: a path or its dotted suffix, `re:` and a regex, or a class."""

    def __init__(self, entries: Iterable[str], settings: Settings, key: str) -> None:
        self._entries = set(entries)
        # Sorted as the format's makers do, so that the order of the keys decides nothing.
        self._regexes = sorted(entry for entry in self._entries if entry[:3].lower() == "re:")
        self._patterns = Patterns((entry[3:] for entry in self._regexes), settings, key)
        self._classes = {entry.lower(): entry for entry in self._entries}

    def by_name(self, path: str) -> str | None:
        """The entry that names this very module. One for its parent does not."""
        names, parts = spellings(path), path.split(".")
        if exact := next((name for name in names if name in self._entries), None):
            return exact
        if (place := self._patterns.first_match(names)) is not None:
            return self._regexes[place]
        suffixes = (".".join(parts[first:]) for first in range(1, len(parts)))
        return next((suffix for suffix in suffixes if suffix in self._entries), None)

    def by_class(self, name: str) -> str | None:
        return self._classes.get(name.lower())
