"""A module that the strategy has split, as a run sees it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..distributed.topology import CONTEXT, DATA, PIPELINE, TENSOR
from ..errors import MisconfigurationException
from ..utils.elsewhere import is_on_this_rank
from ..utils.metric_objects import is_metric
from ..utils.random_state import RandomState, mix
from ..utils.shards import broadcast_part, count_parts, local_part
from .fsdp.options import check_same_dtypes
from .fsdp.sharded_weights import ShardedModel
from .model import PlacedModel, runs_own_backward
from .model_parallel_group import Peers
from .model_split import SplitModule
from .pipeline.stage import Pipeline, StageEnd
from .recompute.recomputing import start_recomputing
from .sharded_sync import MeshModel
from .sparse import sparse_parameters
from .summing import add_up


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


class PeersModel(MeshModel):
    """A module of which several ranks, the peers, work on each batch together."""

    _metrics: tuple[Any, ...] = ()

    def join_peers(self) -> None:
        """Peers compute the same activations, so they need the same random numbers, and metrics count them once."""
        strategy, device = self.strategy, self.strategy.root_device
        states = strategy.all_gather_object(RandomState(device=device).state_dict())
        RandomState.from_state_dict(states[strategy.topology.batch_peers[0]]).restore(device=device)
        self._metrics = tuple(each for each in self.module.modules() if is_metric(each) and each.dist_sync_fn is None)
        for metric in self._metrics:
            metric.dist_sync_fn = _GatherOver(strategy.device_mesh.get_group(DATA))

    def release(self) -> None:
        for metric in self._metrics:
            metric.dist_sync_fn.group = metric.dist_sync_fn = None
        self._metrics = ()
        super().release()


class SplitModel(PeersModel):
    """One that an earlier run has left split is taken as it is."""

    hides_shards = True
    _split: Any = None
    _is_new = True
    _is_summed = False
    _layout = "split"

    @property
    def pipeline(self) -> Pipeline | None:
        return self._split and self._split.pipeline  # type: ignore[no-any-return]

    # Stages

    def convert(self, training: bool) -> None:
        strategy, earlier = self.strategy, ShardedModel.of(self.module)
        if training and runs_own_backward(self.module) and self.is_connected and strategy.topology.size(PIPELINE) > 1:
            raise MisconfigurationException(
                "A pipeline schedules the backward passes itself, so it needs automatic optimization. Return the loss "
                "from training_step, or use another strategy."
            )
        if earlier is not None and getattr(earlier, "layout", None) != strategy.layout:
            raise MisconfigurationException(
                "The module is still sharded from an earlier run, in another way. Use that run's strategy, or build "
                "the module anew and load a checkpoint."
            )
        if earlier is not None:
            check_same_dtypes(earlier.options.dtypes, strategy.dtypes)
        super().convert(training)
        self._is_new, self._split = earlier is None, earlier or SplitModule(self.module, strategy)

    def split(self, training: bool) -> None:
        if self._is_new:
            self._split.wrap_layers()

    def recompute(self, training: bool) -> None:
        if self._is_new:  # it lasts as long as the split does
            start_recomputing(self.module, self._split.options.checkpointing_policy)

    def shard(self, training: bool) -> None:
        split, strategy = self._split, self.strategy
        if self._is_new:
            split.shard()
        split.place()
        split.mark_holders()
        self.wrapper = split.root
        self._stage_ranks = strategy.group_along((DATA, CONTEXT, TENSOR), "gloo", "flags")
        self._copies = strategy.weight_mesh.get_group(DATA)
        self._peers = Peers(strategy.group_along((PIPELINE, CONTEXT, TENSOR), "gloo", "peers"), strategy.root_device)
        self._sparse = set(sparse_parameters(self.module))
        self._holders = {getattr(*slot): holders for slot, holders in split.holders.items()}
        shared = {None, *(holders for holders in self._holders.values() if len(holders) > 1)} if self.pipeline else ()
        self._sharers = {each: strategy.group_along((PIPELINE,), among=each) for each in sorted(shared, key=str)}
        sizes = strategy.all_gather_object(mix([local_part(each).numel() for each in self.module.parameters()]))
        self._layout = f"split {strategy.layout} {mix(sizes)}"
        self.join_peers()
        self.watch(self._copies if split.is_fully_sharded else None, self.wrapper, self.pipeline and self._stage_ranks)

    def finish(self) -> None:
        super().finish()
        self._split, self._holders, self._sparse = None, {}, set()  # they hold shards, whose memory is to be given back
        if (split := ShardedModel.of(self.module)) and split.was_whole:
            split.make_whole()

    # Forward

    def enter(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(lambda: step(*args, **kwargs))

    def run(self, method: str, trains: bool, /, *args: Any, **kwargs: Any) -> Any:
        pipeline = self.pipeline
        if pipeline is None or not pipeline.is_under_way:
            if self.strategy.pipeline_under_way is not None:
                raise MisconfigurationException(
                    f"{type(self.module).__name__} is a pipeline of its own, and cannot run inside another's step. "
                    "Call it before forward_backward, and put its output into the batch."
                )
            if self._split is not None:
                self._peers.begin(method, trains, (args, kwargs))
            with pipeline.relaying() if pipeline else nullcontext():
                return super().run(method, trains, *args, **kwargs)
        step = self.replaced_steps[method] if method in self.replaced_steps else getattr(self.module, method)
        before, self.replaced_steps = self.replaced_steps, {method: partial(pipeline.run_own_part, step)}
        try:
            output = super().run(method, trains, *args, **kwargs)
        finally:
            self.replaced_steps = before
        if not pipeline.is_last:
            pipeline.keep(output)
            raise StageEnd
        return output

    def _pass(self, kind: str) -> AbstractContextManager[Any]:
        stack = ExitStack()
        stack.enter_context(super()._pass(kind))
        if self._split is not None and self._split.sequence is not None:
            stack.enter_context(self._split.sequence.explaining())
        return stack

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for buffer in filter(is_on_this_rank, self.module.buffers()) if self._copies.size() > 1 else ():
            broadcast_part(buffer, self.strategy.root_device, self._copies)
        yield
        if self._lockstep is not None:
            self._lockstep.check_now()

    def blocks_to_compile(self) -> list[nn.Module]:
        return self._split.own_blocks or super().blocks_to_compile()

    def in_pieces(self, batch: Any, count: int) -> AbstractContextManager[Any]:
        if self.pipeline is None:
            return super().in_pieces(batch, count)
        self._peers.begin("in_pieces", True, batch)
        for parameter, holders in self._shared() if self._is_summed else ():
            if parameter.grad is not None and self.strategy.topology.index(PIPELINE) != (holders or (0,))[0]:
                parameter.grad = None  # the first stage has the sum so far
        self._is_summed = False
        return self.pipeline.batch(count, self.strategy)

    # Gradients

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        if loss is not None and self._split.sequence is not None and self.pipeline is None:
            self._split.sequence.check_loss(loss)
        due = self.pipeline and self.pipeline.due
        if self._lockstep is None or not due or due.loss is None or loss is not None:
            return super().join_backward(loss, sends_flags)
        # The last stage had no loss, but the ranks that this one is sharded with wait for its gradients.
        PlacedModel.join_backward(self, None, sends_flags)
        return self._lockstep.join(due.loss, False, lambda: None, is_muted=True)

    @contextmanager
    def without_gradient_sync(self) -> Iterator[None]:
        """The context of a backward pass that gives no parameter a gradient, so that FSDP sends no zeros for them."""
        units: tuple[Any, ...] = self._units
        for unit in units:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_requires_gradient_sync(True, recurse=False)
            self.reshard()

    def _shared(self) -> list[tuple[Tensor, tuple[int, ...] | None]]:
        """The parameters that this stage holds with others, and those stages, or `None` for all."""
        own = [(each, self._holders.get(each)) for each in self.module.parameters() if is_on_this_rank(each)]
        return [(parameter, holders) for parameter, holders in own if holders in self._sharers]

    def finish_backward(self) -> None:
        super().finish_backward()
        averages = self._lockstep is None and self._copies.size() > 1
        if self._is_summed or not (averages or self.pipeline):
            return
        parameters, device = list(self.module.parameters()), self.strategy.root_device
        counts = self.strategy.sum_on_host(*(each.grad is not None for each in parameters))
        used = {each: None for each, count in zip(parameters, counts, strict=True) if count and is_on_this_rank(each)}
        if averages:
            add_up(list(used), self._sparse, self._copies, device, averages=True)
        shared = self._shared()
        for holders, group in self._sharers.items():
            if alike := [each for each, of_each in shared if of_each == holders and each in used]:
                add_up(alike, self._sparse, group, device, averages=False)
        self._is_summed = self.pipeline is not None

    def count_copies(self, parameter: Tensor) -> float:
        stages = self.strategy.topology.size(PIPELINE)
        holders = len(self._holders.get(parameter, range(stages)))
        return float(self.strategy.world_size // stages * holders // count_parts(parameter))

    @property
    def gradient_layout(self) -> str:
        return self._layout

    def load_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        super().load_gradients(gradients)
        self._is_summed = False
