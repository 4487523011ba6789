"""The transforms that split and shard a module's weights, and give them back whole."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from ..distributed.topology import DATA, PIPELINE
from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from ..plugins.precision import cast_floats
from ..utils.messages import rank_zero_warn
from .dtypes import check_same_dtypes
from .fsdp.sharded_weights import ShardedWeights
from .model_split import ModelSplit
from .pipeline.stage import StageEnd
from .share import report_share
from .tensor.weight_reads import WeightReads
from .transform import Call, Placement, Transform
from .wrappers import runs_own_backward


class TakeOverShards(Transform):
    """A module that an earlier run has left sharded is taken as it is, if that gives this run's results."""

    stage = "convert"

    def apply(self, training: bool) -> None:
        model = self.model
        plan = self.model.plan
        earlier = ShardedWeights.of(model.module)
        if earlier is None:
            return
        if plan.model_parallel is not None and earlier.plan.layout != plan.layout:
            raise MisconfigurationException(
                "The module is still sharded from an earlier run, in another way. Use that run's strategy, or build "
                "the module anew and load a checkpoint."
            )
        check_same_dtypes(earlier.plan.dtypes, plan.dtypes)
        is_alike = (earlier.plan.fsdp, earlier.plan.recompute) == (plan.fsdp, plan.recompute)
        if plan.model_parallel is None and not (is_alike and earlier.mesh == model.ranks.mesh):
            rank_zero_warn("The module is still sharded from an earlier run, whose FSDP options apply.")
        earlier.after_run.close()
        model.sharded = earlier
        model.is_left_sharded = True
        if plan.model_parallel is not None and isinstance(earlier.cuts, ModelSplit):
            model.split_of_model = earlier.cuts


class DecideShards(Transform):
    """Decides what each rank will hold, and notes how the module is now, before other transforms change it."""

    stage = "convert"

    def apply(self, training: bool) -> None:
        model = self.model
        plan = self.model.plan
        ranks = self.model.ranks
        is_pipelined = plan.model_parallel is not None and plan.model_parallel.size(PIPELINE) > 1
        if is_pipelined and training and model.is_connected and runs_own_backward(model.module):
            raise MisconfigurationException(
                "A pipeline schedules the backward passes itself, so it needs automatic optimization. Return the loss "
                "from training_step, or use another strategy."
            )
        if model.is_left_sharded:
            return
        mesh = ranks.mesh
        if plan.model_parallel is not None:
            model.split_of_model = ModelSplit(model.module, plan, ranks)
            mesh = ranks.weight_mesh[DATA]
        model.sharded = ShardedWeights(model.module, plan, ranks, mesh, model.split_of_model)


class TensorParallel(Transform):
    """Gives layers the `forward` for this rank's rows or columns."""

    stage = "split"

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._reads: dict[str, WeightReads] = {}

    def apply(self, training: bool) -> None:
        assert self.model.split_of_model is not None
        if not self.model.is_left_sharded:
            self.model.split_of_model.split_layers()

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        if call.method not in self._reads:
            self._reads[call.method] = WeightReads(self.model.module)
        call.function = partial(self._reads[call.method].run, call.function)
        return nullcontext()


class ExpertParallel(Transform):
    """Gives experts the `forward` that brings each token to the rank that holds its expert."""

    stage = "split"

    def apply(self, training: bool) -> None:
        assert self.model.split_of_model is not None
        if not self.model.is_left_sharded:
            self.model.split_of_model.split_experts()


class ContextParallel(Transform):
    """Gives blocks the `forward` for this rank's part of the sequence."""

    stage = "split"

    def apply(self, training: bool) -> None:
        split = self.model.split_of_model
        assert split is not None and split.sequence is not None
        if not self.model.is_left_sharded:
            split.split_sequence()

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        split = self.model.split_of_model
        if split is None or split.sequence is None:  # the run is over
            return nullcontext()
        return split.sequence.explaining()


class PipelineParallel(Transform):
    """In a training step, a call runs this stage's part of the next micro-batch. Any other runs on all stages."""

    stage = "split"

    @contextmanager
    def around_call(self, call: Call) -> Iterator[None]:
        pipeline = self.model.pipeline
        if pipeline is None:  # the run is over
            yield
        elif not pipeline.is_under_way:
            with pipeline.joint_pass():
                yield
        else:
            call.function = partial(pipeline.run_stage, call.function)
            yield
            if not pipeline.is_last:
                # `run_stage` has returned a stand-in for the loss, so that FSDP could hook into it. The caller must
                # not take that for the step's own.
                pipeline.keep(call.output)
                raise StageEnd


class ShardWeights(Transform):
    """Cuts and shards the weights, one layer after the other. A module that came whole is whole again afterwards."""

    stage = "shard"

    def apply(self, training: bool) -> None:
        model = self.model
        assert model.sharded is not None
        if not model.is_left_sharded:
            model.sharded.shard()
            report_share(model.module, model.ranks)
        model.sharded.place()
        if model.is_connected and model.plan.model_parallel is None:
            model.strategy.model_to_device()  # for a subclass that overrides it
        model.wrapper = model.sharded.root

    @contextmanager
    def around_call(self, call: Call) -> Iterator[None]:
        model = self.model
        sharded = ShardedWeights.of(model.module)
        if sharded is not None and sharded.plan.dtypes.casts_batch and sharded.plan.dtypes.parameters:
            call.args, call.kwargs = cast_floats((call.args, call.kwargs), sharded.plan.dtypes.parameters)
        if model.wrapper is not model.module:
            # The root unit gets no arguments, which it would move and hook into.
            call.function = partial(model.wrapper, partial(call.function, *call.args, **call.kwargs))
            call.args = ()
            call.kwargs = {}
            call.enters_wrapper = True
        yield
        loss = call.output.get("loss") if isinstance(call.output, Mapping) else call.output
        if call.trains and model.plan.model_parallel is None and is_sharded(loss):
            raise MisconfigurationException(
                "The loss is computed from shards of parameters, as by a penalty over self.parameters(). Use the "
                "optimizer's weight decay, compute it inside each unit, or pass auto_wrap_policy=set()."
            )

    def release(self) -> None:
        self.model.wrapper = self.model.module

    def undo(self) -> None:
        model = self.model
        model.sharded = model.split_of_model = None  # they hold the shards, whose memory is to be given back
        sharded = ShardedWeights.of(model.module)
        if sharded is not None and sharded.was_whole:
            sharded.make_whole()
