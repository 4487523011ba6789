"""The wheel works outside the checkout, with only the required dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

PROGRAM = """
import torch
import fulmen as L

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.layer.weight)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

if __name__ == "__main__":
    for strategy in ("ddp_spawn", "fsdp"):
        trainer = L.Trainer(accelerator="cpu", strategy=strategy, devices=2, max_epochs=1)
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(4.0)[:, None]))
        trainer.print("result:", strategy, model.layer.weight.item(), type(trainer.logger).__name__)
    trainer.print("from:", L.__file__)
"""


def required(requirements, found):
    for requirement in map(Requirement, requirements or ()):
        if requirement.name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found[requirement.name] = metadata.distribution(requirement.name)
            required(found[requirement.name].requires, found)
    return found.values()


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_the_wheel_trains_in_a_clean_environment(tmp_path):
    shutil.copytree(ROOT / "src", "project/src")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "project")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    code, output = run(*pip, "wheel", "--no-deps", "--no-build-isolation", "./project")
    assert code == 0, output
    (wheel,) = tmp_path.glob("fulmen-*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {
        "fulmen/py.typed",
        *(f"fulmen/{path.relative_to(ROOT / 'src')}" for path in (ROOT / "src").rglob("*.py")),
    } <= shipped

    # Links to the required packages stand in for installing torch a second time.
    venv.create("clean", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path / "clean")}))
    for distribution in required(metadata.requires("fulmen"), {}):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    # With dependencies, pip could install another torch, through the link and over the one that the tests run on.
    code, output = run(*pip, "--python", "clean/bin/python", "install", "--no-index", "--no-deps", wheel)
    assert code == 0, output

    Path("train.py").write_text(PROGRAM)
    code, output = run("clean/bin/python", "train.py")
    assert code == 0, output
    for expected in ("result: ddp_spawn -3.0 CSVLogger", "result: fsdp -3.0 CSVLogger", f"from: {packages}"):
        assert expected in output
    code, output = run("clean/bin/fulmen", "fit")
    assert code == 2 and 'pip install ".[cli]"' in output and "Traceback" not in output
