"""The ranks of a model-parallel group work on the same batches, so they have to act as one process would."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..distributed.topology import DATA
from ..errors import MisconfigurationException
from ..integrations.torchmetrics.metric import is_metric
from ..utils.random_state import RandomState
from .transform import Call, Placement, Transform


class KeepGroupAlike(Transform):
    """They compute the same activations, so they need the same random numbers, and metrics count them once."""

    stage = "fill"

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._metrics: list[Any] = []

    def apply(self, training: bool) -> None:
        ranks = self.model.ranks
        states = ranks.all_gather_object(RandomState(device=ranks.device).state_dict())
        RandomState.from_state_dict(states[ranks.topology.first_model_parallel_rank]).restore(device=ranks.device)
        self._metrics = [each for each in self.model.module.modules() if is_metric(each) and each.dist_sync_fn is None]
        for metric in self._metrics:
            metric.dist_sync_fn = _GatherOver(ranks.mesh.get_group(DATA))

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        model = self.model
        split = self.model.split_of_model
        if split is None or (split.pipeline is not None and split.pipeline.is_under_way):
            return nullcontext()
        if model.ranks.pipeline.is_under_way:
            raise MisconfigurationException(
                f"{type(model.module).__name__} is a pipeline of its own, and cannot run inside another's step. "
                "Call it before forward_backward, and put its output into the batch. Or set up one module that holds "
                "both, and name it in the strategy's submodule_plans."
            )
        split.group.begin(call.method, call.trains, call.given)
        return nullcontext()

    def release(self) -> None:
        for metric in self._metrics:
            metric.dist_sync_fn.group = None
            metric.dist_sync_fn = None
        self._metrics = []


class _GatherOver:
    """A metric's `dist_sync_fn`. As its `process_group`, the group would keep it from being copied or pickled."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        from torchmetrics.utilities.distributed import gather_all_tensors

        return gather_all_tensors(tensor, group or self.group)

    def __deepcopy__(self, memo: Any) -> "_GatherOver":
        return self

    def __reduce__(self) -> Any:
        return _GatherOver, (None,)
