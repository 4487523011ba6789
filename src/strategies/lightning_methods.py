"""Methods of Lightning's strategies that subclasses override. The Trainer calls each, and each calls Fulmen's own."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..plugins.precision import Precision
from .connected import ConnectedModel


class LightningMethods(ConnectedModel):
    """They are about the Trainer's module, and have Lightning's signatures."""

    precision_plugin: Precision

    module_backward: Callable[..., Any] | None = None
    """During `backward`, the module's own hook of that name, if it has one."""

    if TYPE_CHECKING:

        def module_to_device(self, module: nn.Module) -> None: ...

        def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]: ...

    def overrides(self, method: str) -> bool:
        """Whether one of these methods is not the one here, so that a loop has to go through it."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(LightningMethods, method)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Run the backward pass of a loss that is scaled already. `optimizer` is `None` under manual optimization."""
        if self.module_backward:
            self.module_backward(closure_loss, *args, **kwargs)
        else:
            self.precision_plugin.backward(closure_loss, self.lightning_module, optimizer, *args, **kwargs)
        return closure_loss

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: nn.Module | None = None, **kwargs: Any
    ) -> Any:
        """Update the weights. `closure` has yet to compute the gradients."""
        model = self.lightning_module if model is None else model
        return self.precision_plugin.optimizer_step(optimizer, model=model, closure=closure, **kwargs)

    def process_dataloader(self, dataloader: Any) -> Any:
        """Return what is iterated in place of a loader that has been split over the ranks."""
        return dataloader

    def on_exception(self, exception: BaseException) -> None:
        """Called when a run fails, after the callbacks. Other ranks may be gone."""

    def model_to_device(self) -> None:
        """Move the module to this process's device."""
        self.module_to_device(self.lightning_module)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The weights for a checkpoint."""
        return self.get_module_state_dict(self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load the weights of a checkpoint."""
        self.load_module_state_dict(self.lightning_module, checkpoint["state_dict"], strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """An optimizer's state for a checkpoint."""
        return self.get_optimizer_state(optimizer)
