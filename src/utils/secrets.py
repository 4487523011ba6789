"""Keeping passwords, tokens and keys out of files and messages."""

import argparse
import copy
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

from torch import Tensor, nn

from ..errors import without_passwords
from ..integrations.omegaconf import root_config

_SECRET_WORDS = {"password", "passwd", "passphrase", "secret", "apikey", "authorization", "credential"}
# A "token" or a "key" is a secret after one of these words. After others it is part of a vocabulary or of a dict.
_SERVICES = {
    *("access", "account", "api", "auth", "bearer", "bot", "oauth", "private", "refresh", "secret", "security"),
    *("anthropic", "aws", "azure", "comet", "databricks", "discord", "gh", "github", "gitlab", "hf", "hub"),
    *("huggingface", "kaggle", "mlflow", "neptune", "openai", "sas", "slack", "telegram", "wandb"),
    *("cohere", "deepseek", "gemini", "google", "groq", "mistral", "openrouter", "together"),
}
_ISSUED = re.compile(r"hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|xox[abp]-[\w-]{20,}")
# Whoever knows such a URL can post to it.
_WEBHOOK = re.compile(r"https?://(hooks\.|api\.telegram\.org/bot|\S{1,200}/(webhooks?|webhookb2|bot/v2/hook)/)\S{20,}")
_CONNECTION_STRING = re.compile(r"\w+( \w+)?=")
_SECRET_PAIR = re.compile(r"(^|[;\s])(password|pwd|accountkey|sharedaccess(key|signature))=[^;\s]", re.IGNORECASE)
_CODE = re.compile(r"(?=.*[\dA-Z])[\w.+/=:~-]{8,}", re.ASCII)  # unlike a word, as in token="character"
_LONG_CODE = re.compile(r"(?=.*\d)[\w.+/=:~-]{20,}", re.ASCII)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_DEEPEST = 32


def is_secret(name: object, value: object) -> bool:
    """Whether a setting is a credential or a list of them, going by its name or by the form of its value."""
    if hasattr(type(value), "get_secret_value"):  # pydantic's SecretStr, which pickles its text
        return True
    if isinstance(value, list | tuple) and isinstance(name, str):
        return bool(value) and all(isinstance(each, str) and _is_named_secret(name, each) for each in value)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        return False
    if _ISSUED.fullmatch(value) or _WEBHOOK.fullmatch(value) or _is_secret_connection_string(value):
        return True
    return isinstance(name, str) and _is_named_secret(name, value)


def _is_secret_connection_string(text: str) -> bool:
    """Such as `host=db user=me password=...`, or `AccountName=me;AccountKey=...`."""
    return bool(_CONNECTION_STRING.match(text) and _SECRET_PAIR.search(text))


def _is_named_secret(name: str, value: str) -> bool:
    if not value or value.startswith("${"):  # the last only says where to find one
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)]
    if not words:
        return False
    last = words[-1].removesuffix("s")
    if last in _SECRET_WORDS:
        return True
    if {"webhook", "webhooks"}.intersection(words) and "://" in value:
        return True
    if last not in ("token", "key") or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if _SERVICES.intersection(words[-2:-1]):
        return True
    if words == ["token"]:
        return bool(_CODE.fullmatch(value))
    return words[-1] == "token" and bool(_LONG_CODE.fullmatch(value))


def without_secrets(value: Any) -> Any:
    """A copy with `None` for each secret, at any depth, and with no passwords in URLs. If it has none, the value."""
    return _cleaned(value, {}, _DEEPEST)


def _cleaned(value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    if type(value) is str:
        cleaned = without_passwords(value)
        return value if cleaned == value else cleaned
    if value is None or not depth or isinstance(value, int | float | Enum | Tensor | nn.Module):
        return value
    if id(value) not in seen:
        seen[id(value)] = (value, value)  # for a value that holds itself
        seen[id(value)] = (value, _cleaned_container(value, seen, depth - 1))
    return seen[id(value)][1]


def _cleaned_container(value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        return _cleaned_config(value, omegaconf)
    if isinstance(value, Mapping):
        changes = _changes(value, seen, depth)
        if not changes:
            return value
        new = copy.copy(value) if isinstance(value, dict) else dict(value)
        new.update(changes)
        return new
    if isinstance(value, list | tuple):
        return _cleaned_sequence(value, seen, depth)
    if isinstance(value, functools.partial):  # as Hydra makes for `_partial_`
        changes = _changes(value.keywords, seen, depth)
        if changes:
            return functools.partial(value.func, *value.args, **value.keywords | changes)
        return value
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return value
    changes = _changes(_attributes(value), seen, depth)
    if not changes:
        return value
    try:
        new = copy.copy(value)
    except Exception:  # nor can it be pickled
        return None
    if new is value:  # the program's own object has to keep its secret
        return None
    for name, item in changes.items():
        if isinstance(new, argparse.Namespace):
            vars(new)[name] = item
        else:
            object.__setattr__(new, name, item)  # also of a frozen dataclass
    return new


def _cleaned_sequence(value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    is_named = hasattr(value, "_fields")
    items = dict(zip(value._fields, value, strict=True)) if is_named else dict(enumerate(value))
    changes = _changes(items, seen, depth)
    if not is_named:
        changes |= _changes_in_arguments(value)
    if not changes:
        return value
    cleaned = (items | changes).values()
    if is_named:
        return type(value)(*cleaned)
    return type(value)(cleaned)


def _changes_in_arguments(words: Any) -> dict[int, str]:
    """For a saved command line: `--hf_token=VALUE` and `--hf_token VALUE` lose their value."""
    changes = {}
    for index, word in enumerate(words):
        if not (isinstance(word, str) and word.startswith("--")):
            continue
        option, equals, given = word.partition("=")
        name = option.rpartition(".")[2]
        following = words[index + 1] if index + 1 < len(words) else None
        if is_secret(name, given):
            changes[index] = f"{option}="
        elif not equals and is_secret(name, following) and not str(following).startswith("--"):
            changes[index + 1] = ""
    return changes


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}
    return slots | dict(getattr(value, "__dict__", {}))


def _changes(items: Mapping[Any, Any], seen: dict[int, tuple[Any, Any]], depth: int) -> dict[Any, Any]:
    changes: dict[Any, Any] = {}
    for name, item in items.items():
        if is_secret(name, item):
            changes[name] = None
        elif (cleaned := _cleaned(item, seen, depth)) is not item:
            changes[name] = cleaned
    return changes


def _cleaned_config(config: Any, omegaconf: Any) -> Any:
    """A part of an OmegaConf config is pickled with all the rest, so a secret anywhere in that counts."""
    whole = omegaconf.OmegaConf.to_container(root_config(config))
    if without_secrets(whole) is whole:
        return config
    try:
        own = omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:
        own = omegaconf.OmegaConf.to_container(config)
    return omegaconf.OmegaConf.create(without_secrets(own), flags={"allow_objects": True})


def with_password_of(url: str | None, path: str) -> str:
    """A path that was saved without its password, with that of `url` if both are on the same server."""
    server = re.match(r".*?://.*?@[^/]*", url or "")
    if server is None:
        return path
    bare = without_passwords(server[0])
    if path == bare or path.startswith(f"{bare}/"):
        return server[0] + path.removeprefix(bare)
    return path


@contextmanager
def hiding_passwords() -> Iterator[None]:
    """Take the passwords of URLs out of any error that leaves the block, and out of its causes."""
    try:
        yield
    except Exception as error:
        waiting: list[BaseException | None] = [error]
        done: set[int] = set()
        while waiting:
            each = waiting.pop()
            if each is not None and id(each) not in done:
                done.add(id(each))
                _hide_in(each)
                waiting += [each.__cause__, each.__context__]
        raise


def _hide_in(error: BaseException) -> None:
    if any(isinstance(each, str) and "://" in each for each in error.args):
        error.args = tuple(without_passwords(each) if isinstance(each, str) else each for each in error.args)
    if isinstance(error, OSError):
        for name in ("strerror", "filename", "filename2"):
            if isinstance(text := getattr(error, name), str):
                setattr(error, name, without_passwords(text))
