"""A strategy's methods for the Trainer's module. The Trainer calls these, so that a subclass can override them."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.step_flags import StepFlags
from ..parallel.model import PlacedModel


def _of_placed(name: str, doc: str) -> Any:
    return property(
        lambda self: getattr(self.placed, name), lambda self, value: setattr(self.placed, name, value), doc=doc
    )


def _step(method: str) -> Callable[..., Any]:
    def step(self: "ConnectedModel", *args: Any) -> Any:
        """Run the module's method of this name."""
        return self.run_step(method, *args)

    return step


class ConnectedModel:
    """Each member is a short way to one of `placed`, the placed model of the module given to `connect`."""

    placed: PlacedModel
    step_flags: StepFlags

    lightning_module: Any = _of_placed("module", "The module that the run is about.")
    model: Any = _of_placed("wrapper", "The module inside its wrapper, if it has one.")
    replaced_steps: Mapping[str, Any] = _of_placed("replaced_steps", "See `PlacedModel`.")
    is_warm: bool = _of_placed("is_warm", "See `PlacedModel`.")
    host_state: Hashable = _of_placed("host_state", "See `PlacedModel`.")
    gradient_layout: str = _of_placed("gradient_layout", "See `PlacedModel`.")

    if TYPE_CHECKING:

        def placed_model(self, module: nn.Module) -> PlacedModel: ...

    def step_function(self, method: str) -> Callable[..., Any]:
        """The method with this name, such as `training_step`, or if nothing overrides it what it would call."""
        own = (getattr(getattr(self, name), "__func__", None) for name in (method, "run_step"))
        is_stock = tuple(own) == (getattr(ConnectedModel, method), ConnectedModel.run_step)
        return partial(self.placed.run, method, method == "training_step") if is_stock else getattr(self, method)

    def run_step(self, method: str, *args: Any) -> Any:
        """Call a step method of the module, through its wrapper and in the precision's context."""
        return self.placed.run(method, method == "training_step", *args)

    training_step, validation_step = _step("training_step"), _step("validation_step")
    test_step, predict_step = _step("test_step"), _step("predict_step")

    def enter_wrapper(self, step: Callable[..., Any], *args: Any) -> Any:
        """See `PlacedModel.enter`."""
        return self.placed.enter(step, *args)

    def skip_training_step(self) -> None:
        """See `PlacedModel.skip_forward`."""
        self.placed.skip_forward()

    def evaluating(self) -> AbstractContextManager[Any]:
        """See `PlacedModel.evaluating`."""
        return self.placed.evaluating()

    def blocks_to_compile(self) -> list[nn.Module]:
        """See `PlacedModel.blocks_to_compile`."""
        return self.placed.blocks_to_compile()

    def block_backward_sync(self) -> AbstractContextManager[Any]:
        """See `PlacedModel.no_sync`."""
        return self.placed.no_sync()

    def join_backward(self, loss: Tensor | None, sends_bulletin: bool = False) -> Tensor | None:
        """See `PlacedModel.join_backward`."""
        return self.placed.join_backward(loss, sends_bulletin)

    def collect_bulletin(self) -> list[int]:
        """An older name for `step_flags.collect`."""
        return self.step_flags.collect()

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str) -> None:
        """See `PlacedModel.clip_gradients`."""
        self.placed.clip_gradients(optimizer, clip_val, algorithm)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """See `PlacedModel.state_dict`."""
        return self.placed_model(module).state_dict()

    def load_module_state_dict(self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """See `PlacedModel.load_state_dict`."""
        self.placed_model(module).load_state_dict(state_dict, strict)

    def get_gradients(self, module: nn.Module) -> dict[int, Tensor]:
        """See `PlacedModel.get_gradients`."""
        return self.placed_model(module).get_gradients()

    def load_gradients(self, module: nn.Module, gradients: Mapping[int, Tensor]) -> None:
        """See `PlacedModel.load_gradients`."""
        self.placed_model(module).load_gradients(gradients)
