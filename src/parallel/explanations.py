"""What torch's errors mean under a plan, by a pattern of their message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import MisconfigurationException
from .plan import ParallelPlan
from .sparse import UNANNOUNCED

_UNDER_DDP = {
    "mark a variable ready only once": "A parameter got its gradient in two backward passes of one step, which DDP "
    "cannot follow. If the module calls torch's checkpoint, pass it use_reentrant=False.",
    "storage of SparseTensorImpl": UNANNOUNCED,
}

_WHEN_SHARDED = {
    "chunk_cat' with arguments from the 'Sparse|reshape is not implemented for sparse": UNANNOUNCED,
    r"(tolist|numpy)\(\) is not supported for tensor subclasses": "A sharded tensor, or one computed from it, was read "
    "as if it were whole. Read one number with item(), or call full_tensor() first, on all ranks.",
    "mixed torch.Tensor and DTensor": "A sharded parameter met a whole tensor outside the forward pass of its unit, "
    "where it is not gathered. Call the unit itself, or shard so that the module which uses the parameter is the unit "
    "(under FSDP, see auto_wrap_policy). In a hook or an optimizer, work on parameter.to_local().",
    "does not have a sharding strategy|Sharding propagation failed": "torch cannot run this operation on the shards "
    "of a parameter. Work on parameter.full_tensor() on all ranks, or use strategy='ddp'.",
    r"mixed dtype \(CPU\)": "A float32 tensor met a parameter that was gathered in a half type, in an operation that "
    "autocast leaves alone. Cast the tensor to the parameter's dtype, or gather in float32 by giving the "
    "strategy mixed_precision=MixedPrecisionPolicy().",
    r"Expected reduction dim to be specified for input.numel\(\) == 0": "torch cannot take the maximum or minimum of "
    "an empty tensor. If it is this rank's shard of a parameter with fewer rows than there are ranks, work on "
    "full_tensor(), on all ranks.",
    "invalid python storage": "A sharded parameter was read as if it were whole, as when weights are written to a "
    "file. Call trainer.save_checkpoint on all ranks, or export in on_fit_end, where the module is whole again.",
    "out of bounds for storage of size 0|data is not allocated yet": "A unit's parameters were used after they had "
    "been freed. Return from the unit all that the loss needs of it, and keep no view of its parameters; or under "
    "FSDP pass auto_wrap_policy=set().",
}


@contextmanager
def explaining(plan: ParallelPlan) -> Iterator[None]:
    """The context of a run. An error of torch that the plan has caused leaves it with cause and way out."""
    try:
        yield
    except RuntimeError as error:
        explanations = _WHEN_SHARDED if plan.is_sharded else {}
        if plan.ddp is not None:
            explanations = _UNDER_DDP
        for pattern, explanation in explanations.items():
            if re.search(pattern, str(error)):
                raise MisconfigurationException(explanation) from error
        raise
