"""Freezing parts of a model, and thawing them during training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import MisconfigurationException
from ...integrations.modules import AnyBatchNorm, parameter_dict, submodule_dict
from ...utils.messages import rank_zero_info, rank_zero_warn
from .callback import Callback
from .run_queries import is_resuming_inside_epoch, require_whole_weights

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

Modules = nn.Module | Iterable[Any]


class BaseFinetuning(Callback):
    """Subclass this with `freeze_before_training` and `finetune_function`.

    A checkpoint keeps what is frozen and which parameter groups were added, so a resumed run has them again.
    """

    _saved: tuple[dict[str, Any], list[dict[str, Any]]] | None = None
    _final_layout: dict[str, Any] | None = None

    def freeze_before_training(self, pl_module: LightningModule) -> None:
        """Freeze what is not trained at first. This comes before `configure_optimizers`."""
        raise NotImplementedError(f"{type(self).__name__} needs a freeze_before_training(pl_module) method.")

    def finetune_function(self, pl_module: LightningModule, epoch: int, optimizer: Optimizer) -> None:
        """Thaw what is due. This is called once for each optimizer at the start of each epoch."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a finetune_function(pl_module, epoch, optimizer) method."
        )

    @staticmethod
    def flatten_modules(modules: Modules) -> list[nn.Module]:
        """The layers in any nesting of modules: those without children, and those with parameters of their own."""
        if isinstance(modules, nn.Module):
            return [each for each in modules.modules() if parameter_dict(each) or not submodule_dict(each)]
        return [layer for each in modules for layer in BaseFinetuning.flatten_modules(each)]

    @staticmethod
    def filter_params(modules: Modules, train_bn: bool = True, requires_grad: bool = True) -> Iterator[Tensor]:
        """The parameters whose `requires_grad` is as given. Those of batch norms only with `train_bn`."""
        for layer in BaseFinetuning.flatten_modules(modules):
            if train_bn or not isinstance(layer, AnyBatchNorm):
                yield from (each for each in layer.parameters(recurse=False) if each.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Modules) -> None:
        """Thaw these modules."""
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, True)

    @staticmethod
    def freeze_module(module: nn.Module) -> None:
        """Freeze one layer's own parameters, and a batch norm's statistics."""
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Modules, train_bn: bool = True) -> None:
        """Freeze these modules. With `train_bn`, their batch norms go on training."""
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, train_bn and isinstance(layer, AnyBatchNorm))

    @staticmethod
    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
        """Those of the parameters that the optimizer does not have yet."""
        known = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        given = dict.fromkeys(params)
        if count := len(given.keys() & known):
            rank_zero_warn(
                f"{count} of the parameters to add are in the optimizer already, and keep their learning rate. To "
                "avoid that, give the optimizer only the parameters that are trained from the start."
            )
        return [parameter for parameter in given if parameter not in known]

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Modules,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        """Thaw modules and train them at `lr`, or else at the first group's rate over `initial_denom_lr`."""
        layers = BaseFinetuning.flatten_modules(modules)
        rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else float(lr)
        _check_rate_can_apply(layers, optimizer, rate, train_bn)
        BaseFinetuning.make_trainable(layers)
        if params := BaseFinetuning.filter_on_optimizer(optimizer, BaseFinetuning.filter_params(layers, train_bn)):
            optimizer.add_param_group({"params": params, "lr": rate})

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._final_layout = None
            self.freeze_before_training(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_resuming_inside_epoch(trainer):
            for optimizer in trainer.optimizers:
                self.finetune_function(pl_module, trainer.current_epoch, optimizer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["finetuning"] = self._final_layout or self._layout(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._final_layout = self._layout(trainer, pl_module)  # the parent of spawned ranks has frozen nothing

    @staticmethod
    def _layout(trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        names = {parameter: name for name, parameter in pl_module.named_parameters()}
        return {
            "trainable": {name: parameter.requires_grad for parameter, name in names.items()},
            "tracking": {
                name: each.track_running_stats
                for name, each in pl_module.named_modules()
                if isinstance(each, AnyBatchNorm)
            },
            "groups": [
                [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
                for optimizer in trainer.optimizers
            ],
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "finetuning" in checkpoint:
            # The optimizers' states only fit once the added groups are there again, so they are loaded here.
            self._saved = checkpoint["finetuning"], checkpoint["optimizer_states"]
            checkpoint["optimizer_states"] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_whole_weights(self, pl_module)
        if self._saved is None:
            return
        (saved, states) = self._saved
        self._saved = None
        parameters = dict(pl_module.named_parameters())
        for name, is_trainable in saved["trainable"].items():
            parameters[name].requires_grad = is_trainable
        for name, is_tracking in saved["tracking"].items():
            pl_module.get_submodule(name).track_running_stats = is_tracking
        for optimizer, groups, state in zip(trainer.optimizers, saved["groups"], states, strict=True):
            for names in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [parameters[name] for name in names]})
            trainer.strategy.load_optimizer_state(optimizer, state)


def _check_rate_can_apply(modules: Modules, optimizer: Optimizer, rate: float, train_bn: bool) -> None:
    """Raise if frozen layers would thaw at other layers' rate. A group of their own has its rate on purpose."""
    layers = BaseFinetuning.flatten_modules(modules)
    own = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    frozen = set(BaseFinetuning.filter_params(layers, train_bn, requires_grad=False))
    for group in optimizer.param_groups:
        if not frozen.isdisjoint(group["params"]) and not own.issuperset(group["params"]) and group["lr"] != rate:
            raise MisconfigurationException(
                f"Frozen layers are to thaw at a learning rate of {float(rate):g}, but the optimizer has them already, "
                f"at {float(group['lr']):g}. In configure_optimizers, give it only the parameters that are trained "
                "from the start: [p for p in self.parameters() if p.requires_grad]."
            )


def _set_trainable(layer: nn.Module, is_trainable: bool) -> None:
    if isinstance(layer, AnyBatchNorm) and layer.running_mean is not None:
        layer.track_running_stats = is_trainable
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad = is_trainable


def multiplicative(epoch: int) -> float:
    """Double the rate each epoch."""
    return 2.0


class BackboneFinetuning(BaseFinetuning):
    """Freezes `pl_module.backbone`, thaws it at an epoch, and then raises its learning rate each epoch.

    Args:
        unfreeze_backbone_at_epoch: The epoch, counted from 0.
        lambda_func: Takes the epoch, counted from 1, and returns the factor by which the backbone's rate grows.
        backbone_initial_ratio_lr: The backbone's first rate, as a fraction of the first parameter group's.
        backbone_initial_lr: That rate itself, instead.
        should_align: Whether the backbone's rate stops growing at the first group's.
        initial_denom_lr: Passed to `unfreeze_and_add_param_group`.
        train_bn: Whether the backbone's batch norms are trained.
        verbose: Whether to say both rates each epoch.
        rounding: The digits with which they are said.
    """

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] = multiplicative,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
        verbose: bool = False,
        rounding: int = 12,
    ) -> None:
        self.unfreeze_backbone_at_epoch = unfreeze_backbone_at_epoch
        self.lambda_func = lambda_func
        self.backbone_initial_ratio_lr = backbone_initial_ratio_lr
        self.backbone_initial_lr = backbone_initial_lr
        self.should_align = should_align
        self.initial_denom_lr = initial_denom_lr
        self.train_bn = train_bn
        self.verbose = verbose
        self.rounding = rounding
        self.previous_backbone_lr: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]

    def freeze_before_training(self, pl_module: LightningModule) -> None:
        self.freeze(_backbone(pl_module), self.train_bn)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_overridden = type(self).finetune_function is not BackboneFinetuning.finetune_function
        ends_before = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= self.unfreeze_backbone_at_epoch
        if is_overridden or ends_before or trainer.current_epoch > self.unfreeze_backbone_at_epoch:
            return
        for optimizer in trainer.optimizers:  # now, rather than after all the epochs in which it is frozen
            _check_rate_can_apply(_backbone(pl_module), optimizer, self._first_rate(optimizer), self.train_bn)

    def _first_rate(self, optimizer: Optimizer) -> float:
        if self.backbone_initial_lr is not None:
            return self.backbone_initial_lr
        head_lr: float = optimizer.param_groups[0]["lr"]
        return head_lr * self.backbone_initial_ratio_lr

    def finetune_function(self, pl_module: LightningModule, epoch: int, optimizer: Optimizer) -> None:
        head_lr = optimizer.param_groups[0]["lr"]
        if epoch == self.unfreeze_backbone_at_epoch:
            rate = self._first_rate(optimizer)
            groups = len(optimizer.param_groups)
            self.unfreeze_and_add_param_group(
                _backbone(pl_module), optimizer, rate, self.initial_denom_lr, self.train_bn
            )
            if len(optimizer.param_groups) == groups:  # the last group is not the backbone's, so leave its rate alone
                return
        elif epoch > self.unfreeze_backbone_at_epoch and self.previous_backbone_lr is not None:
            rate = self.lambda_func(epoch + 1) * self.previous_backbone_lr
            rate = optimizer.param_groups[-1]["lr"] = min(rate, head_lr) if self.should_align else rate
        else:
            return
        self.previous_backbone_lr = rate
        if self.verbose:
            rank_zero_info(
                f"Learning rate {round(head_lr, self.rounding)}, of the backbone {round(rate, self.rounding)}"
            )


def _backbone(module: LightningModule) -> nn.Module:
    backbone = getattr(module, "backbone", None)
    if not isinstance(backbone, nn.Module):
        raise MisconfigurationException(
            f"BackboneFinetuning needs {type(module).__name__}.backbone to be an nn.Module."
        )
    return backbone
