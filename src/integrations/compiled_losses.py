"""Counting the tokens of a cross-entropy in compiled code, whose autograd graph is a single node.

Each graph that the compiler has traced is read before its backend gets it. Where an output is a sum with a mean
cross-entropy in it, the count becomes a further output, which is taken off again and noted on the loss.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .compiler import compilations
from .loss_graph import Summands, note_summands, summands_of
from .loss_operations import OTHER_TERM, Mean, mean_of, unscaled_operands

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


@functools.cache
def count_compiled_tokens() -> None:
    """From now on, `tokens_of_mean` knows the losses that compiled code returns.

    It holds for the whole process, as the compiler keeps a graph for all later calls.
    """
    from torch._dynamo.output_graph import OutputGraph

    torchs_call = OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        sums = {} if self.export else _sums_among_outputs(graph)
        return _noting(torchs_call(self, graph, inputs), sums)

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign, assignment]
    if compilations():  # those graphs count nothing
        torch.compiler.reset()


class _Source(NamedTuple):
    """Where a call has a summand: a loss among its inputs, as from before a graph break, or a count in its outputs."""

    is_input: bool
    place: int


_Sums = dict[int, list[_Source | None]]
"""The summands of some outputs of a graph, by their place. `None` is a term that is no cross-entropy."""


def _sums_among_outputs(module: fx.GraphModule) -> _Sums:
    """The outputs that may have a cross-entropy in them. The graph gains the counts as further outputs."""
    inputs = module.graph.find_nodes(op="placeholder")
    (output,) = module.graph.find_nodes(op="output")
    results = list(output.args[0])
    sums = {}
    for place, result in enumerate(output.args[0]):
        sources: list[_Source | None] = []
        for node in _summands(result):
            if node is None:
                sources.append(None)
            elif node.op == "placeholder":
                sources.append(_Source(is_input=True, place=inputs.index(node)))
            else:
                sources.append(_Source(is_input=False, place=len(results)))
                results.append(node)
        if any(sources):
            sums[place] = sources
    if len(results) > len(output.args[0]):
        output.args = (tuple(results),)
        module.recompile()
    return sums


def _summands(node: Any) -> list[fx.Node | None]:
    """What a scalar with a gradient is the sum of: inputs, other terms, and a new node for each mean's count."""
    if node is OTHER_TERM:
        return [None]
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or not value.requires_grad or any(str(size) != "1" for size in value.shape):
        return []
    if any(_name_of(user) in ("mul_", "div_", "neg_") and user.args[0] is node for user in node.users):
        return [None]
    if node.op == "placeholder":
        return [node]
    name = _name_of(node)
    if name == "getitem" and _name_of(node.args[0]) in _CHECKPOINTS:
        return _summands_from_checkpoint(node)
    mean = mean_of(name, node.args, node.kwargs)
    if mean is not None and not mean.target.meta["example_value"].is_floating_point():
        return [_tokens_of(mean, node)]
    operands = unscaled_operands(name, node.args, node.kwargs)
    return [each for operand in operands for each in _summands(operand)] or [None]


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call_") else ""


def _tokens_of(mean: Mean, node: fx.Node) -> fx.Node:
    tracer = fx.proxy.GraphAppendingTracer(node.graph)
    traced = Mean(*(fx.Proxy(each, tracer) if isinstance(each, fx.Node) else each for each in mean))
    with node.graph.inserting_before(node):
        tokens: fx.Node = traced.tokens().node
    return tokens


def _summands_from_checkpoint(node: Any) -> list[fx.Node | None]:
    """A checkpointed function has a graph of its own."""
    call, place = node.args
    function, *inputs = call.args
    summands: list[fx.Node | None] = []
    for source in _sums_among_outputs(getattr(node.graph.owning_module, function.target)).get(place, [None]):
        if source is None:
            summands.append(None)
        elif source.is_input:
            summands += _summands(inputs[source.place])
        else:
            with node.graph.inserting_before(node):
                summands.append(node.graph.call_function(operator.getitem, (call, source.place)))
    return summands


def _noting(compiled: Callable[..., Any], sums: _Sums) -> Callable[..., Any]:
    if not sums:
        return compiled
    added = sum(source is not None and not source.is_input for sources in sums.values() for source in sources)

    def run(*inputs: Any) -> Any:
        def summands_at(source: _Source | None) -> Summands:
            if source is None:
                return [None]
            return summands_of(inputs[source.place]) if source.is_input else [outputs[source.place]]

        outputs = compiled(*inputs)
        for place, sources in sums.items():
            note_summands(outputs[place], [each for source in sources for each in summands_at(source)])
        return outputs[: len(outputs) - added]

    return run
