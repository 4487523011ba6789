"""Where a rank is, as its stack tells."""

import linecache
import sys
import sysconfig
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_C10D = "torch.distributed.distributed_c10d"
_WRITING = ("fulmen.plugins.io", "torch.distributed.checkpoint")
_LONGEST_LINE = 120


@dataclass
class Whereabouts:
    """One rank's answer.

    Attributes:
        number: That of the latest survey which it answers.
        idle: For how many seconds it has made no progress.
        calls: How often it has called a model.
        started: The collectives that it has started, by group.
        place: The line of the user's code that it is in.
        inside: What that line has called, if it is in a library now.
        collective: The one that its host waits in.
        possible_wait: One that it could be waiting in, inside torch's compiled code.
        has_gpu: Whether any line can be waiting for a collective that it has started there.
        is_saving: Whether it is writing a checkpoint.
        error: What its run has ended with.
        is_consequence: Whether that only says that other ranks did not come.
        has_left: Whether its process is ending.
    """

    number: int = 0
    idle: float = 0.0
    calls: int = 0
    started: dict[str, int] = field(default_factory=dict)
    place: str = ""
    inside: str = ""
    collective: str | None = None
    possible_wait: str | None = None
    has_gpu: bool = False
    is_saving: bool = False
    error: str | None = None
    is_consequence: bool = False
    has_left: bool = False


def locate(thread: int, has_gpu: bool) -> Whereabouts:
    """From another thread of the same process."""
    innermost = sys._current_frames().get(thread)
    if innermost is None:
        return Whereabouts(has_left=True)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    foreign = [each for each in frames if _module(each).partition(".")[0] not in ("fulmen", "torch")]
    own = [each for each in foreign if not each.f_code.co_filename.startswith((*_LIBRARIES, "<frozen"))]
    user = next(iter(own + foreign), innermost)
    collective = _collective_in(frames[: frames.index(user) + 1])
    possible_wait = None
    if innermost.f_code.co_name == "_engine_run_backward":
        possible_wait = "the gradient sync of the backward pass"
    elif _module(innermost).startswith(("torch.nn.parallel", "torch.distributed", "torch._ops")):
        possible_wait = f"a collective of torch's {Path(innermost.f_code.co_filename).name}"
    return Whereabouts(
        place=f"{_name_of(user)}: {_line_of(user)[:_LONGEST_LINE]}",
        inside="" if user is innermost else _name_of(innermost),
        collective=collective,
        possible_wait=possible_wait,
        has_gpu=has_gpu,
        is_saving=collective is None and any(_module(each).startswith(_WRITING) for each in frames),
    )


def _collective_in(frames: list[FrameType]) -> str | None:
    """The frames are innermost first."""
    innermost = frames[0]
    of_c10d = [each for each in frames if _module(each) == _C10D]
    if of_c10d:
        return of_c10d[-1].f_code.co_name
    if any(_module(each) == "fulmen.distributed.rendezvous" for each in frames):
        return "a call that all ranks have to make"
    line = _line_of(innermost)
    is_of_ranks = _module(innermost).startswith(("fulmen.", "torch.distributed"))
    if is_of_ranks and (".wait(" in line or "wait_tensor" in line):
        return f"the collective of {innermost.f_code.co_name}"
    return None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _name_of(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"


def _line_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()
