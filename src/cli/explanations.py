"""Turning jsonargparse's errors into one line with the file, the key and the nearest valid name."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Iterable

from ..utils.messages import import_extra, nearest

_UNKNOWN = r"(?:does not accept option|Option) '([^']+)'|unrecognized arguments: --([^=\s]+)"


def explain(message: str, keys: Iterable[str], files: dict[str, str], failed_file: str | None) -> str:
    """`keys` are the parser's, `files` the texts that it has read, and `failed_file` the one that it was reading."""
    section = re.search(r'Parser key "([^"]+)"', message)
    class_paths = re.findall(r"class_path '([\w.]+)'", message)
    if unknown := re.search(_UNKNOWN, message):
        key = unknown[1] or unknown[2]
        names = arguments_of(class_paths[-1]) if class_paths else keys
        if class_paths and section:
            owner = f" of {class_paths[-1].rpartition('.')[2]} in {section[1]}"
        else:
            owner = ""
        message = f"{key!r} is no setting{owner}.{nearest(key, names)}"
        if not unknown[2] and not class_paths:  # such keys are only noticed once everything is read
            failed_file = next((file for file in reversed(files) if _has_key(files[file], key)), None)
    elif section and (missing := re.search(r"module '([\w.]+)' has no attribute '(\w+)'", message)):
        names = dir(sys.modules.get(missing[1]))
        message = f"{section[1]}: {missing[1]} has no {missing[2]}.{nearest(missing[2], names)}"
    elif section:
        message = f"{section[1]}: {_shortened(message[section.end() + 1 :])}"
    elif message.startswith("Unexpected config"):
        message = "A config is a mapping with sections such as trainer, model and data."
    if failed_file:
        return f"{os.path.relpath(failed_file)}: {message}"
    return message


def arguments_of(class_path: str) -> list[str]:
    """The arguments that a config may give a class or function, also through `**kwargs`."""
    parser = import_extra("jsonargparse", "cli").ArgumentParser()
    target = pkgutil.resolve_name(class_path)
    if inspect.isclass(target):
        add = parser.add_class_arguments
    else:
        add = parser.add_function_arguments
    return list(dict.fromkeys(key.split(".")[1] for key in add(target, "of", fail_untyped=False)))


def _has_key(text: str, key: str) -> bool:
    return all(re.search(rf"""\b{re.escape(part)}(["']?\s*:|\.)""", text) for part in key.split("."))


def _shortened(details: str) -> str:
    """Of the errors of each type of a union, the one that got furthest, or else just the types."""
    if inner := re.search(
        r"Problem with given class_path '[\w.]+':\n(.*?)(?=\n {4}- |\n {2}Given|$)", details, re.DOTALL
    ):
        details = inner[1]
    types = re.search(r"Subtypes: \[(.*)\]", details)
    value = re.search(r"Given value: (.*)", details)
    if types and value:
        key = re.search(r'Parser key "([^"]+)"', details)
        details = f"{key[1] + ': ' if key else ''}{value[1][:80]} is none of: {types[1]}."
    details = re.sub(r"<class '([\w.]+)'>", r"\1", " ".join(details.split())).replace("NoneType", "null")
    return re.sub(r"\b(?:fulmen|collections|typing)(?:\.\w+)*\.(?=[A-Z])", "", details)
