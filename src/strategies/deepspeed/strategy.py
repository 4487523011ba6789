"""`DeepSpeedStrategy`: ZeRO's stages as DDP, DDP with a sharded optimizer, and FSDP."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import MisconfigurationException
from ...parallel.dtypes import Dtypes
from ...parallel.model import ParallelModel
from ...parallel.plan import FSDPPlan, ParallelPlan
from ...plugins.accelerators import Accelerator
from ...plugins.environments import ClusterEnvironment
from ...plugins.precision import Precision
from ...plugins.registry import Registry
from ...utils.keywords import takes_keywords
from ...utils.messages import SaidOnce, nearest
from .. import fsdp_arguments
from ..mesh import MeshStrategy
from ..parallel import DEFAULT_TIMEOUT, ParallelStrategy
from ..plugin_rules import adapt_precision, check_checkpoint_io, precision_named
from ..strategy import Strategy
from ..zero import DDPShardedStrategy
from . import arguments
from .config import Settings, load_config, number, read_config, refusal
from .optimizers import build_optimizer, build_scheduler

_KEYWORDS = arguments.DEFAULTS | arguments.IDLE_DEFAULTS


class DeepSpeedStrategy(DDPShardedStrategy, MeshStrategy):
    """Takes Lightning's arguments for DeepSpeed, and does not need that package.

    Stages 1 and 2 keep the weights whole, and shard the optimizer's state. Stage 3 shards the weights too, as `fsdp`.

    Args:
        zero_optimization: Without it, every rank holds everything.
        stage: 1, 2 or 3.
        remote_device: Where stage 3 builds the module: `None` or `"cpu"`, which are both the host.
        offload_optimizer: Whether the optimizer and its state are on the host. In stage 3, the weights then are too.
        offload_parameters: The same, for stage 3 alone.
        config: DeepSpeed's config, as a dict or a JSON file, in place of the other settings. The default is the file
            that `PL_DEEPSPEED_CONFIG_PATH` names. The attribute of this name can be changed until the run begins.
        load_full_weights: Checkpoints of either form always load, so it changes nothing.
        exclude_frozen_parameters: Whether checkpoints leave those out, as with a module's `save_trained_only`.
        kwargs: `pin_memory`, the offloading devices and the loss scale are honoured. The sizes of DeepSpeed's buffers
            and the like have no effect, which a run says once.
    """

    strategy_name = "deepspeed"
    DEEPSPEED_ENV_VAR = "PL_DEEPSPEED_CONFIG_PATH"

    @takes_keywords(dict.fromkeys(_KEYWORDS, Any))
    def __init__(
        self,
        accelerator: Accelerator | None = None,
        zero_optimization: bool = True,
        stage: int = 2,
        remote_device: str | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        *,
        config: dict[str, Any] | str | Path | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        load_full_weights: bool = False,
        exclude_frozen_parameters: bool = False,
        precision_plugin: Precision | None = None,
        precision: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        **kwargs: Any,
    ) -> None:
        for name in kwargs.keys() - _KEYWORDS.keys():
            raise MisconfigurationException(f"DeepSpeedStrategy has no argument {name!r}.{nearest(name, _KEYWORDS)}")
        if remote_device not in (None, "cpu"):
            raise refusal(f"remote_device={remote_device!r}", "Offload to 'cpu', or use more devices.")
        changed = {name: value for name, value in kwargs.items() if value != _KEYWORDS[name]}
        if config is None:
            config = os.environ.get(self.DEEPSPEED_ENV_VAR)
        self._has_own_config = config is not None
        if config is None:
            self._idle_arguments = [name for name in changed if name in arguments.IDLE_DEFAULTS]
            chosen = stage if zero_optimization else None
            self.config = arguments.config_from(chosen, offload_optimizer, offload_parameters, changed)
        else:
            named = {"stage": stage != 2, "offload_optimizer": offload_optimizer}
            named |= {"zero_optimization": not zero_optimization, "offload_parameters": offload_parameters}
            self._idle_arguments = [*(name for name, is_changed in named.items() if is_changed), *changed]
            self.config = load_config(config)
        self.load_full_weights = load_full_weights
        self.exclude_frozen_parameters = exclude_frozen_parameters
        self._say = SaidOnce()
        self._settled: tuple[Any, ...] | None = None
        self._flags_precision: str | None = None
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            precision_plugin=precision_plugin,
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
            find_unused_parameters=True,  # which DeepSpeed allows
        )

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        strategy_registry.register("deepspeed", cls, "As deepspeed_stage_2")
        for stage, like in ((1, "ddp_sharded"), (2, "ddp_sharded"), (3, "fsdp")):
            name = f"deepspeed_stage_{stage}"
            strategy_registry.register(name, cls, f"For DeepSpeed's scripts; as {like}", stage=stage)
            if stage > 1:
                offloading = {"offload_optimizer": True, "offload_parameters": stage == 3}
                description = f"As {name}; the optimizer runs on the host"
                strategy_registry.register(f"{name}_offload", cls, description, stage=stage, **offloading)

    # What the config says now

    @property
    def _settings(self) -> Settings:
        # Before the devices are known, the batch sizes cannot be checked against the ranks.
        config = self.config if self.cluster_environment else {**self.config, "train_batch_size": None}
        return read_config(config, self.world_size)

    @property
    def zero_stage_3(self) -> bool:
        """Whether the weights are sharded."""
        return self._settings.stage == 3

    @property
    def has_optimizer(self) -> bool:
        """Whether the config has one, so that the module needs none."""
        return self._settings.optimizer is not None

    @property
    def cpu_offload(self) -> bool:
        """Whether sharded weights are on the host, as under `FSDPStrategy`."""
        return self.zero_stage_3 and self._settings.offloads

    @property
    def saves_shards(self) -> bool:  # type: ignore[override]
        return self.zero_stage_3

    @property
    def _like(self) -> Any:
        """The class whose methods serve the stage."""
        return MeshStrategy if self.zero_stage_3 else ParallelStrategy

    @property
    def plan(self) -> ParallelPlan:
        settings = self._settings
        plan = super().plan
        assert plan.ddp is not None
        if settings.stage < 3:
            ddp = replace(plan.ddp, shards_optimizer=settings.stage > 0, offloads_optimizer=settings.offloads)
            return replace(plan, ddp=ddp)
        fsdp = FSDPPlan(offloads=settings.offloads, pins_memory=settings.pins_memory)
        return replace(plan, ddp=None, fsdp=fsdp, dtypes=Dtypes.under(self.precision_plugin, None), saves_shards=True)

    def _settle(self) -> None:
        """Bring the precision in line with the config, which the script may have changed."""
        settings = self._settings
        idle = [name for name in settings.idle if self._has_own_config or not arguments.is_default(self.config, name)]
        if idle or self._idle_arguments:
            names = ", ".join([*self._idle_arguments, *idle])
            self._say(f"Fulmen shards by itself, so these settings for DeepSpeed have no effect: {names}.")
        check_checkpoint_io(self)
        wanted = (settings.stage, settings.precision, settings.refused_precisions, settings.fp16)
        if self._settled == wanted:
            return
        self._flags_precision = self._flags_precision or self.precision_plugin.precision
        name = self._precision_for(settings, self._flags_precision)
        if not self.has_own_precision:
            converts_at_module = self.precision_plugin.converts_at_module
            self.precision_plugin = precision_named(name, self)
            self.precision_plugin.converts_at_module = converts_at_module
            _set_loss_scale(getattr(self.precision_plugin, "scaler", None), settings)
        adapt_precision(self)
        self._settled = wanted

    def _precision_for(self, settings: Settings, given: str) -> str:
        kind = given.partition("-")[0]
        if settings.precision is not None and kind == "32" and not self.has_own_precision:
            return f"{settings.precision}-mixed"
        if settings.precision not in (None, kind) or kind in settings.refused_precisions:
            raise MisconfigurationException(
                f"precision={given!r} contradicts fp16.enabled or bf16.enabled in the DeepSpeed config. Set it in one "
                "place."
            )
        return given

    # Setting up

    def connect(self, model: nn.Module) -> None:
        self._settle()
        if self.exclude_frozen_parameters:
            vars(model)["save_trained_only"] = True
        super().connect(model)

    def setup_environment(self) -> None:
        self._settle()
        super().setup_environment()
        if self.device_mesh is None:  # in any stage, as a hook may yet change that
            self.device_mesh = fsdp_arguments.build_mesh((self.world_size,), None, self.root_device.type, self.timeout)

    def place(self, module: nn.Module, training: bool = True, moves: bool = True) -> ParallelModel:
        self._settle()
        settings = self._settings
        in_the_loop = {
            "optimizer": settings.optimizer,
            "scheduler": settings.scheduler,
            "gradient_clipping": settings.clipping,
            "gradient_accumulation_steps": (settings.accumulation or 1) > 1,
            "exclude_frozen_parameters": self.exclude_frozen_parameters,
        }
        for name, value in in_the_loop.items():
            if value and self.lightning_module is None:
                raise refusal(f"{name} under Fabric", "Remove it, and do that in your loop.")
        return super().place(module, training, moves)

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._like.tensor_init_context(self, empty_init)

    def model_sharded_context(self) -> AbstractContextManager[Any]:
        return self._like.model_sharded_context(self)  # type: ignore[no-any-return]

    def model_to_device(self) -> None:
        if not self.zero_stage_3:  # else sharding has moved it
            super().model_to_device()

    def setup_module(self, module: nn.Module) -> nn.Module:
        if self.zero_stage_3:
            return Strategy.setup_module(self, module)
        return super().setup_module(module)

    def capture_obstacle(self) -> str:
        return "DeepSpeedStrategy hands parameters and gradients around on the host in each step"

    # Optimizers

    def setup_optimizers(self, trainer: Any) -> None:
        settings = self._settings
        for flag, unset, name, value in (
            ("gradient_clip_val", None, "gradient_clipping", settings.clipping),
            ("accumulate_grad_batches", 1, "gradient_accumulation_steps", settings.accumulation),
        ):
            given = getattr(trainer, flag)
            if value is None or (value or None) == (given or None):
                continue
            if given != unset or (flag == "gradient_clip_val" and trainer.gradient_clip_algorithm == "value"):
                raise MisconfigurationException(
                    f"The Trainer has {flag}={given!r}, but the DeepSpeed config asks for {name}={value!r}. Set it in "
                    "one place."
                )
            if not self.lightning_module.automatic_optimization:
                raise refusal(f"{name} under manual optimization", "Remove it, and do that in training_step.")
            setattr(trainer, flag, value)
        super().setup_optimizers(trainer)

    def optimizers_from(self, configure_optimizers: Callable[[], Any]) -> Any:
        """What the Trainer takes in place of that method's result."""
        settings = self._settings
        if settings.optimizer is not None:
            self._say("The optimizer is that of the DeepSpeed config, so configure_optimizers is not called.")
            optimizer = build_optimizer(settings.optimizer, self.lightning_module)
        else:
            optimizer = configure_optimizers()
        if settings.scheduler is None:
            return optimizer
        if isinstance(optimizer, list | tuple) and len(optimizer) == 1:
            (optimizer,) = optimizer
        if not isinstance(optimizer, Optimizer):
            raise refusal("scheduler beside what configure_optimizers returns", "Return one optimizer, and no more.")
        scheduler = build_scheduler(settings.scheduler, optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if self.zero_stage_3:
            MeshStrategy.setup_optimizer(self, optimizer)
        elif self._settings.stage > 0:
            super().setup_optimizer(optimizer)

    # State

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._settings.stage in (1, 2):
            return super().get_optimizer_state(optimizer)
        return self._like.get_optimizer_state(self, optimizer)  # type: ignore[no-any-return]

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if self._settings.stage in (1, 2):
            super().load_optimizer_state(optimizer, state)
        else:
            self._like.load_optimizer_state(self, optimizer, state)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self._like.load_checkpoint(self, checkpoint_path, weights_only)  # type: ignore[no-any-return]


def _set_loss_scale(scaler: Any, settings: Settings) -> None:
    if scaler is None:
        return
    fixed = number(settings.fp16, "loss_scale")
    power = number(settings.fp16, "initial_scale_power")
    state = scaler.state_dict()
    state["scale"] = float(fixed or 2 ** (16 if power is None else power))
    state["growth_interval"] = int(number(settings.fp16, "loss_scale_window") or 1000)
    if fixed:
        state["growth_factor"] = state["backoff_factor"] = 1.0
    scaler.load_state_dict(state)
