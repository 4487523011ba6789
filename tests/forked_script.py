"""Running a script in a process that has torch imported already, which takes a tenth of a new interpreter's time."""

import atexit
import multiprocessing.util
import os
import runpy
import select
import subprocess
import sys
import threading

from fulmen.strategies.launchers import command as launching


class ForkedScript:
    """As much of `subprocess.Popen` as the tests use, for `python SCRIPT ...` in a session of its own.

    Ranks that the script starts are new interpreters, as ever.
    """

    def __init__(self, command, env):
        context = multiprocessing.get_context("forkserver")
        self._output, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(list(map(str, command)), env, theirs))
        self._process.start()
        theirs.close()
        self.args, self.pid, self.kill = command, self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def read_so_far(self):
        """What it has printed since the last call. `communicate` gives only the rest."""
        if not select.select([self._output], [], [], 0)[0]:
            return ""
        return os.read(self._output.fileno(), 2**16).decode()

    def communicate(self, timeout):
        """Standard output and error as one text, once every process that inherited them has ended."""
        texts = []

        def read():
            with open(self._output.fileno(), closefd=False) as stream:
                texts.append(stream.read())

        (reader := threading.Thread(target=read, daemon=True)).start()
        reader.join(timeout)
        if not texts:
            raise subprocess.TimeoutExpired(self.args, timeout)
        self._process.join()
        return texts[0], None


def _run(command, variables, output):
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    os.environ.clear()
    os.environ.update(variables)
    sys.orig_argv, sys.argv = command, command[1:]
    sys.path.insert(0, os.path.dirname(os.path.abspath(command[1])))
    launching._START_FOLDER = os.getcwd()  # which a new interpreter notes when it imports Fulmen
    atexit._clear()  # those of the process that was forked
    multiprocessing.util.Finalize(None, atexit._run_exitfuncs, exitpriority=0)
    try:
        runpy.run_path(command[1], run_name="__main__")
    except Exception as error:
        sys.last_value = error  # as the interpreter leaves it for exit handlers
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
