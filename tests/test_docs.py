"""The manual's code runs, its links lead somewhere, and every public name has a docstring."""

import importlib
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fulmen
from fulmen.plugins.precision import PRECISIONS
from fulmen.strategies import StrategyRegistry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_as_one_script(page):
    Path("page.py").write_text(code := code_of(page))
    if "__main__" in code:  # it starts processes that import it
        result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return
    registered = [(registry, set(registry)) for registry in (StrategyRegistry, PRECISIONS)]
    try:
        assert runpy.run_path("page.py").keys() & {"L", "fulmen"}
    finally:
        for registry, before in registered:
            for name in set(registry) - before:
                del registry[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["fulmen", *(f"fulmen.{name}" for name in fulmen._MODULES)])
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    public = {each: getattr(module, each) for each in getattr(module, "__all__", None) or dir(module) if each[0] != "_"}
    ours = {each: value for each, value in public.items() if str(getattr(value, "__module__", "")).startswith("fulmen")}
    lacking = [each for each, value in ours.items() if callable(value) and not value.__doc__]
    for each, kind in ours.items():
        for base in (base for base in getattr(kind, "__mro__", ()) if base.__module__.startswith("fulmen")):
            members = [
                member
                for member, value in vars(base).items()
                if inspect.isroutine(value) or isinstance(value, property)
            ]
            documented = {member for parent in base.__mro__ for member, value in vars(parent).items() if value.__doc__}
            lacking += [f"{each}.{member}" for member in members if member[0] != "_" and member not in documented]
    assert ours and not lacking
