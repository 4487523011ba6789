"""Experts that are the modules of a list, which the user's code calls one by one.

Each rank may call other experts, and in another order. So they work in rounds: in one round, every rank that is calling
an expert sends its input to the owner, and gets the output back. A rank that has finished goes on serving the others.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.modules import parameter_dict
from ...integrations.replacing import replacing
from ...utils.nesting import map_nested, tensors_by_place
from ..checks.probing import is_probing
from ..collectives import all_to_all_rows
from .dispatch import Dispatch

T = TypeVar("T")


class _Message(NamedTuple):
    """Describes the input or the output of an expert."""

    expert: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, expert: int, tensor: Tensor) -> "_Message":
        return cls(expert, tuple(tensor.shape), tensor.dtype, tensor.requires_grad)


class ListedExperts:
    """The experts of one list.

    Args:
        caller: The module whose `forward` calls them.
        dtype: What the weights are cast to for a call, as FSDP does for the others.

    Attributes:
        owners: For each expert, its rank in the group.
    """

    def __init__(
        self,
        experts: list[nn.Module],
        caller: nn.Module,
        name: str,
        dispatch: Dispatch,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        self.experts = experts
        self.module = caller
        self._name = name
        self._dispatch = dispatch
        self._device = device
        self._dtype = dtype
        self._rank = dispatch.group.rank()
        self.owners = [index * dispatch.group.size() // len(experts) for index in range(len(experts))]
        self._forwards: list[Callable[..., Any]] = []
        self._is_open = False
        # Each exchange takes this from the one before, so that the backward pass runs them all, on every rank.
        self._chain: Tensor | None = None

    def wrap(self) -> None:
        """Give the experts and their caller their `forward`."""
        self._forwards = [expert.forward for expert in self.experts]
        for index, expert in enumerate(self.experts):
            vars(expert)["forward"] = partial(self._call_expert, index)
        forward = partial(self._run_caller, self.module.forward)
        vars(self.module)["forward"] = torch.compiler.disable(forward)  # the calls depend on the routing

    def _run_caller(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_probing.get():
            return forward(*args, **kwargs)
        self._dispatch.before_exchange(self._name)
        self._is_open = True
        try:
            output = forward(*args, **kwargs)
            while any(requests := self._of_all_ranks(None)):
                self._round(requests, None)
            return self._ending_chain(output)
        finally:
            self._is_open = False
            self._chain = None

    def _call_expert(self, index: int, /, *args: Any, **kwargs: Any) -> Tensor:
        inputs = [*args, *kwargs.values()]
        if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or not inputs[0].is_floating_point():
            raise self._refusal("has to take one floating-point tensor")
        if is_probing.get():  # ranks that read other batches do not take part in a check
            return inputs[0]
        if not self._is_open:
            raise self._refusal(f"has to be called from the forward of its {type(self.module).__name__}")
        tokens, spoilt = self._dispatch.leaving(inputs[0])
        results = self._round(self._of_all_ranks(_Message.of(index, tokens)), tokens)
        return self._dispatch.returned(results, spoilt)

    def _round(self, requests: list[_Message | None], tokens: Tensor | None) -> Tensor:
        """Serve each rank's request. Returns the output for this rank's own."""
        is_trained = any(each.requires_grad for expert in self.experts for each in expert.parameters())
        needs_gradients = is_trained or any(each.requires_grad for each in filter(None, requests))
        if self._chain is None and needs_gradients and torch.is_grad_enabled():
            self._chain = torch.zeros((), device=self._device, requires_grad=True)
        own = requests[self._rank]
        owner = None if own is None else self.owners[own.expert]
        served = {rank: each for rank, each in enumerate(requests) if each and self.owners[each.expert] == self._rank}

        dtype = next(filter(None, requests)).dtype
        inputs = self._exchange({} if tokens is None else {owner: tokens}, served, dtype)
        outputs = {rank: self._compute(request.expert, inputs[rank]) for rank, request in served.items()}

        replies = self._of_all_ranks({rank: _Message.of(served[rank].expert, each) for rank, each in outputs.items()})
        dtype = next((reply.dtype for of_rank in replies for reply in of_rank.values()), dtype)
        # In an estimate no other rank replies, and the output is taken to have the input's shape.
        expected = {} if owner is None else {owner: replies[owner].get(self._rank, own)}
        return self._exchange(outputs, expected, dtype).get(owner, torch.empty(0))

    def _compute(self, index: int, tokens: Tensor) -> Tensor:
        with ExitStack() as stack:
            if self._dtype is not None:
                for layer in self.experts[index].modules():
                    cast = {name: each.to(self._dtype) for name, each in layer.named_parameters(recurse=False)}
                    stack.enter_context(replacing(parameter_dict(layer), **cast))
            output = self._forwards[index](tokens)
        if not isinstance(output, Tensor):
            raise self._refusal("has to return one tensor")
        return output

    def _exchange(self, sent: dict[Any, Tensor], due: dict[Any, _Message], dtype: torch.dtype) -> dict[Any, Tensor]:
        """Send a tensor to each of some ranks, and receive those that are `due`. Both are by rank."""
        ranks = range(self._dispatch.group.size())
        send_counts = [sent[rank].numel() if rank in sent else 0 for rank in ranks]
        receive_counts = [math.prod(due[rank].shape) if rank in due else 0 for rank in ranks]
        nothing = torch.empty(0, dtype=dtype, device=self._device)
        flat = torch.cat([nothing, *(sent[rank].flatten().to(dtype) for rank in ranks if rank in sent)])
        if self._chain is None:
            flat = all_to_all_rows(flat, send_counts, receive_counts, self._dispatch.group)
        else:
            flat, self._chain = _ChainedExchange.apply(  # type: ignore[no-untyped-call]
                flat, self._chain, send_counts, receive_counts, self._dispatch.group
            )
        parts = flat.split(receive_counts)
        # Copies, as an expert or its caller may work in place.
        return {rank: parts[rank].view(each.shape).to(each.dtype, copy=True) for rank, each in due.items()}

    def _ending_chain(self, output: T) -> T:
        """The caller's output, through which the backward pass comes to the exchanges."""
        if self._chain is None:
            return output
        first = next((each for _, each in tensors_by_place(output) if each.is_floating_point()), None)
        if first is None:
            raise self._refusal(f"has to be called from a module that returns a tensor, unlike {type(self.module)}")
        joined = _ChainEnd.apply(first, self._chain)  # type: ignore[no-untyped-call]
        self._dispatch.note_output(joined)
        changed: T = map_nested(output, Tensor, lambda each: joined if each is first else each)
        return changed

    def _of_all_ranks(self, message: T) -> list[Any]:
        messages = [message] * self._dispatch.host_group.size()
        dist.all_gather_object(messages, message, self._dispatch.host_group)
        return messages

    def _refusal(self, rule: str) -> MisconfigurationException:
        return MisconfigurationException(
            f"Under expert parallelism, an expert in {self._name} {rule}. Change that, or use strategy='fsdp'."
        )


class _ChainedExchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Tensor, chain: Tensor, sent: list[int], received: list[int], group: Any) -> Any:
        context.way_back = received, sent, group
        return all_to_all_rows(flat, sent, received, group), chain.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return all_to_all_rows(gradients[0], *context.way_back), gradients[1], None, None, None


class _ChainEnd(torch.autograd.Function):
    """It saves a tensor and reads it first. So a checkpoint around it runs all rounds again, and at one point."""

    @staticmethod
    def forward(context: Any, output: Tensor, chain: Tensor) -> Tensor:
        context.save_for_backward(chain)
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (chain,) = context.saved_tensors
        return gradients[0], torch.zeros_like(chain)
