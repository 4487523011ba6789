"""Runs each job on Lightning and under `fulmen run`, and compares the figures on its last line.

Usage: compare.py [LIBRARY ...]
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

OFFLINE = {"MPLBACKEND": "Agg", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def figures(*command):
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, env=os.environ | OFFLINE, capture_output=True, text=True
        )
    if done.returncode:
        return {"failure": done.stderr[-3000:]}
    return json.loads(done.stdout.splitlines()[-1])


def agree(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=2e-6)
    return ours == theirs


def main(libraries):
    folder, failures = Path(__file__).resolve().parent, 0
    for job in [folder / f"{library}_job.py" for library in libraries] or sorted(folder.glob("*_job.py")):
        theirs, ours = figures(job), figures("-m", "fulmen", "run", job)
        print(job.stem)
        for name in theirs | ours:
            is_same = name != "failure" and agree(ours.get(name), theirs.get(name))
            failures += not is_same
            print(f"  {name}: {ours.get(name)}" + ("" if is_same else f"  DIFFERS, Lightning: {theirs.get(name)}"))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
