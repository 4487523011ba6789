"""Fails if a private name of another library is used outside of `src/integrations/`."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"

# The estimator and the analysis of CUDA graphs look inside of torch throughout.
ALLOWED_FOLDERS = ("integrations", "estimator", "trainer/graphs")

OF_PYTHON = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}

# Fulmen's classes have attributes of these names too, so only `self` shows whose they are.
ALSO_OF_TORCH = {"_parameters", "_buffers", "_modules"}


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__") and name != "_"


def is_on_self(node: ast.Attribute) -> bool:
    return ast.unparse(node.value) in ("self", "cls")


def defined_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            yield node.attr


def foreign_names(tree: ast.AST, own: set[str]) -> Iterator[tuple[int, str]]:
    """The private names that are not Fulmen's, with their lines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in own or (node.attr in ALSO_OF_TORCH and not is_on_self(node)):
                yield node.lineno, node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            for name in ".".join(paths).split("."):
                if is_private(name):
                    yield node.lineno, name


def main() -> None:
    trees = {}
    for file in sorted(SOURCE.rglob("*.py")):
        trees[file.relative_to(SOURCE).as_posix()] = ast.parse(file.read_text(encoding="utf-8"))
    own = set(OF_PYTHON)
    for tree in trees.values():
        own.update(defined_names(tree))

    findings = []
    for path, tree in trees.items():
        if not path.startswith(ALLOWED_FOLDERS):
            for line, name in foreign_names(tree, own):
                findings.append(f"src/{path}:{line}: {name} is private to another library. Use it in integrations/.")
    if findings:
        sys.exit("\n".join(findings))


if __name__ == "__main__":
    main()
