"""Reading config files: refusing those that are ambiguous or huge, and finding Lightning's class paths."""

import functools
import re
import unicodedata
from typing import Any, NamedTuple

import yaml

from ..compat.modules import PATHS, Alias
from ..errors import MisconfigurationException
from ..utils.moved_classes import migrate_text

MOST_BYTES = 1_000_000
MOST_LEVELS = 50
MOST_VALUES = 100_000
_MOST_DIGITS = 300  # more than any float has before its point

_LIMITS = (
    f"aliases filled in, a config may have {MOST_BYTES:,} characters, {MOST_VALUES:,} values and {MOST_LEVELS} levels. "
    "Each part of a dotted key is a level."
)

_LIGHTNING_PATH = r"(?:lightning|pytorch_lightning|lightning_fabric)(?:\.\w+)*\.[A-Z]\w*"
_INTEGER = re.compile(r"[-+]?(?:0x[0-9a-fA-F_]+|[0-9][0-9bo_:]*)")
# What pasted text has in the place of a space, and YAML takes for a letter: in an indent, or after a key's colon.
_FALSE_SPACE = re.compile(r"^[ -]*(?:[\w.]+:)?([\u00a0\u2000-\u200b\u202f\u205f\u3000])", re.MULTILINE)
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class ConfigError(yaml.YAMLError):
    """As an error of YAML's, it lets jsonargparse take a value that is no config for a plain string."""


class Outline(NamedTuple):
    """What reading a config has found.

    Attributes:
        values: How many it has.
        empty_keys: The last parts of the keys that have no value. YAML reads these as null.
    """

    values: int
    empty_keys: frozenset[str]


@functools.lru_cache(maxsize=1)  # a file's text is checked by the parser, and again by its loader
def check_text(text: str) -> Outline:
    """Raise `ConfigError` unless the text is YAML of a sensible size, with each key once."""
    if len(text) > MOST_BYTES:
        raise too_large()
    try:
        return _outline(text)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, text)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"It is not YAML: {error}") from None


def too_large() -> ConfigError:
    """The error for a config with too many bytes."""
    return ConfigError(f"It is larger than the {MOST_BYTES:,} bytes that a config may have.")


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    number = mark.line + 1 if mark else 1
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and so reaches its own limit first
        return f"Line {number}: {_LIMITS}"
    lines = text.split("\n")[:number]
    for back, line in enumerate(reversed(lines[-2:])):  # the error may show only in the line that follows
        if found := _FALSE_SPACE.match(line):
            return f"Line {len(lines) - back}: {_name_space(found[1])}"
    is_tab = "\t" in re.match(r"\s*", lines[-1])[0]  # type: ignore[index]
    return f"Line {number}: {'a tab is used to indent; use spaces' if is_tab else error.problem}."


def _name_space(character: str) -> str:
    name = unicodedata.name(character).lower().replace("no-break", "non-breaking")
    return f"it has a {name} (U+{ord(character):04X}). Replace that with a plain space."


class _Size(NamedTuple):
    """Of a node, with its aliases filled in."""

    values: int
    characters: int
    levels: int


class _Level:
    """A list or mapping whose end has not been read yet."""

    def __init__(self, anchor: str | None, is_mapping: bool, before: _Size) -> None:
        self.anchor = anchor
        self.is_mapping = is_mapping
        self.before = before
        self.items = 0
        self.height = 0
        self.keys: set[str] = set()
        self.key = ""

    @property
    def dots(self) -> int:
        """The further levels that the running key stands for."""
        return self.key.count(".")


def _outline(text: str) -> Outline:
    """Works on the parser's events, so that nothing is built or expanded."""
    levels = [_Level(None, False, _Size(0, 0, 0))]
    anchored: dict[str | None, _Size] = {}
    empty_keys = set()
    values = characters = 0
    for event in yaml.parse(text, _FAST_LOADER):
        line = f"Line {event.start_mark.line + 1 if event.start_mark else 1}"
        level = levels[-1]
        if isinstance(event, yaml.CollectionEndEvent):
            levels.pop()
            size = _Size(values - level.before.values, characters - level.before.characters, level.height + 1)
            anchored[level.anchor] = size
            levels[-1].height = max(levels[-1].height, levels[-1].dots + size.levels)
        if not isinstance(event, yaml.NodeEvent):
            continue

        is_key = level.is_mapping and level.items % 2 == 0
        level.items += 1
        size = _Size(1, 0, 0)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ConfigError(f"{line}: *{event.anchor} needs a whole &{event.anchor} above it.")
            size = anchored[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            _check_scalar(event, line, is_key)
            size = anchored[event.anchor] = _Size(1, len(event.value), 0)
            if is_key:
                _add_key(level, event.value, line)
            elif level.is_mapping and not event.value and not event.style:
                empty_keys.add(level.key.rpartition(".")[2])
        depth = level.before.levels + level.dots
        level.height = max(level.height, level.dots + size.levels)
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            levels.append(
                _Level(event.anchor, isinstance(event, yaml.MappingStartEvent), _Size(values, characters, depth))
            )

        values += size.values
        characters += size.characters
        if values > MOST_VALUES or characters > MOST_BYTES or depth + size.levels > MOST_LEVELS:
            raise ConfigError(f"{line}: {_LIMITS}")
    return Outline(values, frozenset(empty_keys))


def _check_scalar(event: yaml.ScalarEvent, line: str, is_key: bool) -> None:
    if event.style:  # it is in quotes
        return
    if len(event.value) > _MOST_DIGITS and _INTEGER.fullmatch(event.value):
        raise ConfigError(f"{line}: a number may have {_MOST_DIGITS} digits. If this is text, put it in quotes.")
    found = _FALSE_SPACE.match(event.value)
    # A key and its value then read as one text. A title in French, which has such spaces, looks otherwise.
    if found and (is_key or re.fullmatch(r"[a-z_][a-z0-9_.]*:.\S*", event.value)):
        raise ConfigError(f"{line}: {_name_space(found[1])}")


def _add_key(level: _Level, key: str, line: str) -> None:
    if key in level.keys and key != "<<":
        raise ConfigError(f"{line}: the key {key!r} is given twice. Keep one.")
    level.keys.add(key)
    level.key = key


def with_own_class_paths(text: str) -> str:
    """A config or an argument in which Lightning's classes, and those that have moved, have their paths in Fulmen."""

    def replace(match: re.Match[str]) -> str:
        module, _, name = match[2].rpartition(".")
        if module in PATHS:
            found = getattr(Alias("fulmen.alias", *PATHS[module]), name, None)
        else:
            found = None
        if found is None:
            raise MisconfigurationException(f"Fulmen has no {match[2]}.")
        if found.__module__.endswith("compat.extras"):
            found()  # it says what to use instead
        return f"{match[1]}{found.__module__}.{found.__name__}"

    text = migrate_text(text)
    return re.sub(rf"""(^|^--[\w.+]+=|class_path["']?:\s*["']?)({_LIGHTNING_PATH})\b(?!\.)""", replace, text)


def with_own_classes(config: Any) -> Any:
    """As `with_own_class_paths`, for a config that is made of dicts and lists."""
    if type(config) is list:
        return [with_own_classes(value) for value in config]
    if type(config) is not dict:
        return config
    own = {name: with_own_classes(value) for name, value in config.items()}
    if isinstance(path := own.get("class_path"), str):
        return own | {"class_path": with_own_class_paths(path)}
    return own
