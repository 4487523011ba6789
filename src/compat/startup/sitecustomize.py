"""Python runs this first in each process started after `fulmen.compat.install()`, such as a spawned rank or worker."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]

if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):  # the one that this file has displaced
    sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
    assert hidden.loader is not None
    hidden.loader.exec_module(module)

if importlib.util.find_spec("fulmen"):  # the process may be another environment's Python
    importlib.import_module("fulmen.compat").install()
