"""`fulmen estimate` and `fulmen plan`: what the run of a `fulmen fit` config would need, and how it would fit."""

import functools
from collections.abc import Callable
from typing import Any

from ..cli.lightning_cli import LightningCLI
from ..compat import finder
from ..errors import MisconfigurationException
from ..estimator.estimate import estimate
from ..estimator.results import Estimates
from ..estimator.trial import FIXED_FLAGS
from ..planner.results import Plans
from ..planner.search import plan
from ..trainer.module import LightningModule
from ..utils.messages import rank_zero_warn

_SEARCHED = ("activation_checkpointing", "micro_batch_size", "fused_loss")


class _Config(LightningCLI):
    """Reads the arguments of `fulmen fit`, and builds only what it is asked for."""

    def __init__(self, words: list[str]) -> None:
        finder.install()  # the classes that a config names may import Lightning
        super().__init__(args=["fit", *words], parser_kwargs={"prog": "fulmen"}, load_from_checkpoint_support=False)

    def instantiate_classes(self) -> None:
        """The module may be too large to build here."""

    def _run_subcommand(self, subcommand: str) -> None:
        """Nothing is trained."""

    def section(self, name: str) -> Any:
        """What one section of the config builds."""
        return self._built(name).get(name)

    def module(self) -> LightningModule:
        """With the config's optimizer."""
        self.config_init = {"fit": self._built("model", "optimizer", "lr_scheduler")}
        self.model = self._get(self.config_init, "model")
        self._give_model_its_optimizer()
        return self.model  # type: ignore[no-any-return]

    def _built(self, *names: str) -> Any:
        config = self.config["fit"].clone()
        for name in {"model", "data", "trainer"}.difference(names):
            config.pop(name, None)
        return self._parser("fit").instantiate(config)


def estimate_config(words: list[str], **options: Any) -> Estimates:
    """Estimate what `fulmen fit` would run with these arguments. `options` are those of `estimate`, and win."""
    return _on_config(estimate, words, options)  # type: ignore[no-any-return]


def plan_config(words: list[str], **options: Any) -> Plans:
    """The same for `plan`, which passes over the config's strategy."""
    return _on_config(plan, words, options)  # type: ignore[no-any-return]


def _on_config(function: Callable[..., Any], words: list[str], options: dict[str, Any]) -> Any:
    config = _Config(words)
    flags = {name: value for name, value in vars(config.section("trainer")).items() if not name.startswith("__")}
    per_node = flags.pop("devices")
    nodes = flags.pop("num_nodes")
    if "devices" not in options:
        per_node = len(per_node) if isinstance(per_node, list) else per_node
        if not str(per_node).isdigit():
            raise MisconfigurationException("The config does not say how many devices there are. Pass --devices.")
        options = {"devices": int(per_node) * nodes, "devices_per_node": int(per_node), **options}
    options.setdefault("accelerator", "cpu" if flags["accelerator"] == "cpu" else "cuda")
    kept = {name: value for name, value in flags.items() if name not in FIXED_FLAGS}
    if function is plan:
        del kept["strategy"]
        kept = {name: value for name, value in kept.items() if value or name not in _SEARCHED}
    results = function(functools.partial(_module, words), config.section("data"), **kept | options)
    if changing := [name for name in ("compile", "cuda_graph", "sync_batchnorm") if flags[name]]:
        rank_zero_warn(f"The estimate leaves out {' and '.join(changing)}, with which memory can differ.")
    return results


def _module(words: list[str]) -> LightningModule:
    return _Config(words).module()
