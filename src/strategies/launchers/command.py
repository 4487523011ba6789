"""The command that runs this script again."""

import os
import sys
import traceback

_START_FOLDER = os.getcwd()  # the script's arguments are relative to it, wherever the script has gone since


def command_and_folder() -> tuple[list[str], str]:
    """What to run for a further rank, and where."""
    words = [sys.executable, *sys.orig_argv[1:]]
    if not any(frame.f_globals.get("__name__") == "hydra.main" for frame, _ in traceback.walk_stack(None)):
        return words, _START_FOLDER
    # Hydra names its folder after the time, so each rank would get another.
    hydra = sys.modules["hydra.core.hydra_config"].HydraConfig.get()
    if hydra.mode.name == "MULTIRUN":
        key = "sweep"
        folder = hydra.sweep.dir
    else:
        key = "run"
        folder = hydra.runtime.output_dir
    quoted = str(folder).replace("'", r"\'")
    # Its parser takes all overrides in one row, without options between them.
    arguments = range(len(words) - len(sys.argv) + 1, len(words))
    overrides = [at for at in arguments if words[at][:1] == "~" or ("=" in words[at] and words[at][0] != "-")]
    end = overrides[-1] + 1 if overrides else len(words)
    words[end:end] = f"hydra.{key}.dir='{quoted}'", "hydra.output_subdir=null"
    return words, hydra.runtime.cwd
