"""The manual's code runs, its links lead somewhere, and every public name has a docstring."""

import ast
import importlib
import inspect
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from forked_script import ForkedScript

import fulmen
from fulmen import errors
from fulmen.plugins.precision import PRECISIONS
from fulmen.strategies import StrategyRegistry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(*command):
    script = ForkedScript([sys.executable, *command], dict(os.environ))
    try:
        output, _ = script.communicate(timeout=170)
    finally:
        script.kill()  # its ranks end with it
    assert script.returncode == 0, output
    return output


def blocks_of(page, language=r"\w+"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def files_of(page):
    """Blocks whose first line is a file's name."""
    return {named[1]: block for block in blocks_of(page) if (named := re.match(r"# (\w+\.(?:py|yaml))\n", block))}


def code_of(page):
    return "\n\n".join(block for block in blocks_of(page, "python") if block not in files_of(page).values())


@pytest.mark.long(
    but_for=[
        "README",
        "cuda-graphs",
        "data",
        "errors",
        "estimate",
        "extending",
        "fabric",
        "faster",
        "fine-tuning",
        "first-model",
        "memory",
        "moving",
        "precision",
        "slurm",
        "trainer",
    ]
)
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_as_one_script(page):
    Path("page.py").write_text(code := code_of(page))
    for name in re.findall(r'"(HuggingFaceTB/[^"]+)"', code):  # a folder of that name comes before the hub
        importlib.import_module("weights_kit").pretrained_with_tokenizer(name)
    if "__main__" in code:  # it starts processes that import it
        run("page.py")
        return
    registered = [(registry, set(registry)) for registry in (StrategyRegistry, PRECISIONS)]
    try:
        assert runpy.run_path("page.py").keys() & {"L", "fulmen"}
    finally:
        for registry, before in registered:
            for name in set(registry) - before:
                del registry[name]


def test_post_training_keeps_packed_chats_apart_and_learns_preferences():
    Path("page.py").write_text(code_of(ROOT / "docs/post-training.md"))
    importlib.import_module("weights_kit").pretrained_with_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    with importlib.import_module("language_kit").in_small() as notes:
        page = runpy.run_path("page.py")
    assert "computed whole" not in notes.text and "all positions" not in notes.text
    assert page["preferring"].trainer.callback_metrics["margin"] > 0
    module = page["Tuned"]()
    packed, padded = (module.training_step(page[form](page["chats"]), 0) for form in ("packed", "padded"))
    torch.testing.assert_close(packed, padded, rtol=1e-6, atol=0)
    attending = page["packed"](page["chats"]) | {"position_ids": None}
    assert not torch.isclose(module.training_step(attending, 0), padded, rtol=1e-6, atol=0)


def run_sweep(script):
    page = ROOT / "docs/sweeps.md"
    for name, text in files_of(page).items():
        Path(name).write_text(text)
    (command,) = [block.split()[1:] for block in blocks_of(page, "sh") if script in block]
    return run(*command)


def rates_saved_below(folder):
    return [torch.load(file)["hyper_parameters"]["lr"] for file in sorted(Path(folder).rglob("*.ckpt"))]


def test_hydras_sweep_leaves_a_checkpoint_in_each_trials_folder():
    run_sweep("train.py")
    assert [rates_saved_below(trial) for trial in sorted(Path().glob("multirun/*/*/[0-9]"))] == [[0.01], [0.1]]


def test_optunas_best_trial_has_a_checkpoint():
    best = ast.literal_eval(re.search(r"(?m)^\{.*\}$", run_sweep("search.py"))[0])
    assert len(list(Path("trials").iterdir())) == 8 and best["lr"] in rates_saved_below("trials")


def test_the_errors_page_quotes_real_messages_and_classes():
    page = (ROOT / "docs/errors.md").read_text()
    kinds, messages = (re.findall(r"(?m)^\| `(.*?)`", part) for part in page.split("## Common messages"))
    nodes = (node for file in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert messages and not [message for message in messages if message not in texts]
    assert kinds and all(issubclass(getattr(errors, kind), BaseException) for kind in kinds)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in PAGES} - set(re.findall(r"\]\(([\w.-]+)", index.read_text())) == {index.name}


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
