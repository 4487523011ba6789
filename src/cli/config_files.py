"""Reading config files: refusing those that are ambiguous or huge, and finding Lightning's class paths."""

import os
import re
from typing import Any

import yaml

from ..compat.modules import PATHS, Alias
from ..errors import MisconfigurationException

MOST_BYTES, MOST_LEVELS, MOST_VALUES = 1_000_000, 50, 100_000

_LIGHTNING_PATH = r"(?:lightning|pytorch_lightning|lightning_fabric)(?:\.\w+)*\.[A-Z]\w*"


def check_file(path: str) -> int:
    """Raise unless the file is YAML of a sensible size, with each key once. Returns its number of values."""
    if os.path.getsize(path) > MOST_BYTES:
        raise MisconfigurationException(f"It is larger than the {MOST_BYTES:,} bytes that a config may have.")
    try:
        with open(path, encoding="utf-8-sig") as file:
            return _count_values(file.read())
    except UnicodeDecodeError:
        raise MisconfigurationException("It is not UTF-8 text. Save it as that.") from None
    except yaml.MarkedYAMLError as error:
        problem = "a tab is used to indent; use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise MisconfigurationException(
            f"Line {error.problem_mark.line + 1 if error.problem_mark else 1}: {problem}."
        ) from None
    except yaml.YAMLError as error:
        raise MisconfigurationException(f"It is not YAML: {error}") from None


class _Level:
    """A list or mapping whose end has not been read yet."""

    def __init__(self, anchor: str | None, is_mapping: bool, values_before: int) -> None:
        self.anchor, self.is_mapping, self.values_before = anchor, is_mapping, values_before
        self.items = self.height = 0
        self.keys: set[str] = set()


def _count_values(text: str) -> int:
    """Works on the parser's events, so that nothing is built or expanded."""
    levels = [_Level(None, False, 0)]
    anchored: dict[str | None, tuple[int, int]] = {}  # the number of values, and of levels
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        line, level = f"Line {event.start_mark.line + 1 if event.start_mark else 1}", levels[-1]
        if isinstance(event, yaml.CollectionEndEvent):
            levels.pop()
            anchored[level.anchor] = values - level.values_before, level.height + 1
            levels[-1].height = max(levels[-1].height, level.height + 1)
        if not isinstance(event, yaml.NodeEvent):
            continue
        if isinstance(event, yaml.ScalarEvent) and level.is_mapping and level.items % 2 == 0:
            if event.value in level.keys and event.value != "<<":
                raise MisconfigurationException(f"{line}: the key {event.value!r} is given twice. Keep one.")
            level.keys.add(event.value)
        level.items += 1
        size, height = 1, 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise MisconfigurationException(f"{line}: *{event.anchor} needs a whole &{event.anchor} above it.")
            size, height = anchored[event.anchor]
            level.height = max(level.height, height)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = size, height
        else:
            levels.append(_Level(event.anchor, isinstance(event, yaml.MappingStartEvent), values))
        values += size
        if values > MOST_VALUES or len(levels) + height > MOST_LEVELS + 1:
            raise MisconfigurationException(
                f"{line}: aliases filled in, a config may have {MOST_VALUES:,} values and {MOST_LEVELS} levels."
            )
    return values


def keys_without_value(text: str) -> set[str]:
    """The last parts of the keys that nothing follows on their line. YAML reads these as null, or as sections."""
    return set(re.findall(r"""(\w+)["']? *:[ \t]*(?:#.*)?(?:\r?$|[,}])""", text, re.MULTILINE))


def with_own_class_paths(text: str) -> str:
    """A config or an argument in which Lightning's classes have their paths in Fulmen."""

    def replace(match: re.Match[str]) -> str:
        module, _, name = match[2].rpartition(".")
        found = getattr(Alias("fulmen.alias", *PATHS[module]), name, None) if module in PATHS else None
        if found is None:
            raise MisconfigurationException(f"Fulmen has no {match[2]}.")
        if found.__module__.endswith("compat.extras"):
            found()  # it says what to use instead
        return f"{match[1]}{found.__module__}.{found.__name__}"

    return re.sub(rf"""(^|^--[\w.+]+=|class_path["']?:\s*["']?)({_LIGHTNING_PATH})\b(?!\.)""", replace, text)


def with_own_classes(config: Any) -> Any:
    """As `with_own_class_paths`, for a config that is made of dicts and lists."""
    if type(config) is list:
        return [with_own_classes(value) for value in config]
    if type(config) is not dict:
        return config
    own = {name: with_own_classes(value) for name, value in config.items()}
    return own | {"class_path": with_own_class_paths(path)} if isinstance(path := own.get("class_path"), str) else own
