"""Exception types, for every layer."""

import re
import signal

_PASSWORD = re.compile(r"""(://[^\s/:@'"]*):(?!\d*/)[^\s@'"]*(?:@[^\s/@'"]*)*@""")
_TOKEN_AS_USER = re.compile(r"(?<=://)(?:(?:hf_|gh[pousr]_|github_pat_|glpat-)[\w-]{20,}|[\da-f]{32,64})@")
_SECRET_PARAMETER = re.compile(
    r"""([?&;](?:[\w-]{0,40}(?:signature|token|password|secret|api[_-]?key)|sig|pwd)="""
    r"""|[?&](?:key|code)=(?=[\w%=-]{20,}(?:[\s&'"]|$)))[^\s&;'"]+""",
    re.IGNORECASE,
)


def without_passwords(text: str) -> str:
    """The text without the passwords and signatures of the URLs in it."""
    if "://" not in text:
        return text
    text = _PASSWORD.sub(r"\1@", text)
    text = _TOKEN_AS_USER.sub("", text)
    return _SECRET_PARAMETER.sub(r"\1", text)


def is_lost_connection(error: BaseException) -> bool:
    """Whether an error only says that another rank has gone."""
    text = str(error).lower()
    symptoms = "connection (closed|reset|refused|to another rank is lost)|broken pipe|remote process exited"
    return isinstance(error, RuntimeError) and bool(re.search(symptoms, text))


def is_timeout(error: BaseException) -> bool:
    """Whether it says that other ranks have not come to a collective in time."""
    symptoms = r"timed out waiting \d+ms|timeout caused pair closure|the timeout has passed while ranks waited"
    return isinstance(error, RuntimeError) and bool(re.search(symptoms, str(error).lower()))


class _WithoutPasswords(Exception):
    """Messages name paths, and a path may be a URL."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_passwords(each) if isinstance(each, str) else each for each in args))


class MisconfigurationException(_WithoutPasswords, ValueError):
    """A setting, or something that user code returned, cannot work. The message says what to change."""


class MissingMetricError(MisconfigurationException, RuntimeError):
    """A callback or scheduler monitors a metric that was never logged."""


class CudaGraphError(MisconfigurationException):
    """The training step cannot be replayed as a CUDA graph. The message names the cause and the line."""


class NotInFulmenError(MisconfigurationException, NotImplementedError):
    """A part of Lightning that Fulmen does not have was used."""


class PossibleUserWarning(UserWarning):
    """A warning that may be a false alarm. `POSSIBLE_USER_WARNINGS=off` in the environment hides these."""


class CheckpointError(_WithoutPasswords, RuntimeError):
    """A checkpoint cannot be used. The message names the file and the cause."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is empty, cut short, corrupted or not a checkpoint at all."""


class RankError(_WithoutPasswords, RuntimeError):
    """Another process of the run failed. The message has its rank and its traceback."""


class Preempted(SystemExit):
    """A signal ended the run in good order. The exit code is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (int(self.signal),)
