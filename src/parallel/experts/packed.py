"""Experts whose weights are stacked in one module, which is called as `experts(tokens, indices, weights)`."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...integrations.dtensor import is_sharded
from ...integrations.modules import parameter_dict
from ...integrations.peft import expert_updates, innermost_layer
from ...integrations.replacing import replacing
from ...integrations.transformers import runs_every_expert
from ..checks.probing import is_probing
from ..collectives import all_to_all_rows, exchange_rows, shard_sizes, sum_gradient, sum_parts
from ..random_streams import own_random_stream
from .dispatch import Dispatch


def stacked_parameters(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """The owner and name of each parameter that has a slice for every expert. A layer of another kind has none."""
    count = getattr(layer, "num_experts", None)
    if not any(each.ndim == 3 and len(each) == count for each in layer.parameters(recurse=False)):
        return []
    return [
        (owner, name)
        for owner in layer.modules()
        for name, each in owner.named_parameters(recurse=False)
        if each.ndim > 1 and len(each) == count
    ]


class PackedExperts:
    """The experts are divided between the ranks of `dispatch`, and each share again between those of `tensor_group`.

    The ranks of a tensor-parallel group have the same tokens. Each sends those for its own share, and they add up.

    Args:
        module: What the model calls: the layer, or the wrapper that peft has put around it.
        dtype: What the weights are cast to for a call, as FSDP does for the others.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        dispatch: Dispatch | None,
        tensor_group: ProcessGroup | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.module = module
        self._name = name
        self._dispatch = dispatch
        self._tensor_group = tensor_group
        self._dtype = dtype
        self._layer: Any = innermost_layer(module)
        self._layer_forward = self._layer.forward
        self._count: int = vars(self._layer)["num_experts"]
        self.stacked = stacked_parameters(self._layer)

        # For each rank that this one sends tokens to: the experts that it holds.
        self._held: list[range] = []
        self._expert_group = None if dispatch is None else dispatch.group
        for share in _divided(range(self._count), self._expert_group):
            self._held.append(_divided(share, tensor_group)[tensor_group.rank() if tensor_group else 0])
        self._own = self._held[dispatch.group.rank() if dispatch else 0]

    def wrap(self) -> None:
        """Give the module its `forward`."""
        forward = self._run_all if runs_every_expert(self._layer) else self._run
        vars(self.module)["forward"] = torch.compiler.disable(forward)  # the shapes depend on the routing

    def _run_all(self, tokens: Tensor) -> Tensor:
        """The input has the same number of rows for each expert, one expert after the other."""
        indices = torch.arange(self._count, device=tokens.device).repeat_interleave(len(tokens) // self._count)
        return self._run(tokens, indices[:, None], tokens.new_ones(len(tokens), 1))

    def _run(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if is_probing.get():  # ranks that read other batches do not take part in a check
            return hidden_states * top_k_weights.sum(-1, keepdim=True).to(hidden_states.dtype)
        tokens = hidden_states.flatten(0, -2)
        choices = top_k_index.flatten()
        weights = top_k_weights.flatten()
        per_token = top_k_index.size(-1)
        if self._tensor_group is not None:
            tokens = sum_gradient(tokens, self._tensor_group)
            weights = sum_gradient(weights, self._tensor_group)

        # Sort the router's choices by expert, and keep those that this rank has to send.
        counts = torch.bincount(choices, minlength=self._count).tolist()
        starts = [0, *itertools.accumulate(counts)]
        by_expert = choices.argsort(stable=True)
        chosen = torch.cat([by_expert[starts[held.start] : starts[held.stop]] for held in self._held])
        sent = [counts[held.start : held.stop] for held in self._held]

        if self._dispatch is None:
            results = self._compute(tokens[chosen // per_token], sent)
        else:
            results = self._compute_on_owners(self._dispatch, tokens, chosen // per_token, sent)

        weighted = results * weights[chosen, None]
        # index_add would be shorter, but sums in no fixed order on a GPU.
        by_token = weighted.new_zeros(len(choices), weighted.size(-1)).index_copy(0, chosen, weighted)
        output: Tensor = by_token.unflatten(0, (len(tokens), per_token)).sum(1).to(hidden_states.dtype)
        if self._tensor_group is not None:
            output = sum_parts(output, self._tensor_group)
        if self._dispatch is not None:
            self._dispatch.note_output(output)
        return output.view(*hidden_states.shape[:-1], output.size(-1))

    def _compute_on_owners(self, dispatch: Dispatch, tokens: Tensor, rows: Tensor, sent: list[list[int]]) -> Tensor:
        """Send these rows of the tokens, of which `sent` has the number for each rank and each of its experts."""
        dispatch.before_exchange(self._name)
        numbers = torch.tensor([count for of_rank in sent for count in of_rank], dtype=torch.int64, device="cpu")
        numbers = all_to_all_rows(numbers, list(map(len, sent)), [len(self._own)] * len(sent), dispatch.host_group)
        received = numbers.view(len(sent), len(self._own)).tolist()
        send_counts = [sum(of_rank) for of_rank in sent]
        receive_counts = [sum(of_rank) for of_rank in received]

        tokens, spoilt = dispatch.leaving(tokens)
        arrived = exchange_rows(tokens[rows], send_counts, receive_counts, dispatch.group)
        results = self._compute(arrived, received)
        return dispatch.returned(exchange_rows(results, receive_counts, send_counts, dispatch.group), spoilt)

    def _compute(self, rows: Tensor, counts: list[list[int]]) -> Tensor:
        """Run this rank's experts. The rows come rank by rank, and `counts` says how many each has for each expert."""
        numbers = torch.tensor(counts, dtype=torch.int64, device="cpu").flatten()
        indices = torch.arange(len(self._own), device="cpu").repeat(len(counts)).repeat_interleave(numbers)
        indices = indices.to(rows.device)
        with self._own_weights() as weights, own_random_stream(self._own.start):
            if not len(rows):
                # The backward pass still has to come here, and give each weight a gradient of zero.
                return rows + sum(weight.flatten()[:0].sum().to(rows.dtype) for weight in weights)
            if runs_every_expert(self._layer):
                order = indices.argsort(stable=True)
                results = self._layer_forward(rows[order])[order.argsort()]
            else:
                results = self._layer_forward(rows, indices[:, None], rows.new_ones(len(rows), 1))
        return results.to(rows.dtype)  # type: ignore[no-any-return]

    @contextmanager
    def _own_weights(self) -> Iterator[list[Tensor]]:
        """The context in which the layer seems to have only this rank's experts, with their LoRA added in."""
        with ExitStack() as stack:
            stack.enter_context(replacing(vars(self._layer), num_experts=len(self._own)))
            used: list[Tensor] = []
            for owner in self.module.modules():
                own = {name: self._for_call(each) for name, each in parameter_dict(owner).items() if each is not None}
                stack.enter_context(replacing(parameter_dict(owner), **own))
                used += own.values()
            weights = parameter_dict(self._layer)
            for name, update in expert_updates(self.module, self._own):
                stack.enter_context(replacing(weights, **{name: weights[name] + update.to(weights[name].dtype)}))
            yield used

    def _for_call(self, parameter: Any) -> Tensor:
        if is_sharded(parameter):
            tensor: Tensor = parameter.to_local()
        else:  # all ranks hold it, and each gives it the gradient of its own experts
            tensor = parameter
            for group in (self._expert_group, self._tensor_group):
                if group is not None:
                    tensor = sum_gradient(tensor, group)
        if self._dtype is not None and tensor.is_floating_point():
            return tensor.to(self._dtype)
        return tensor


def _divided(experts: range, group: ProcessGroup | None) -> list[range]:
    """Each rank's share, as a `DTensor` is cut."""
    sizes = shard_sizes(len(experts), group.size() if group else 1)
    bounds = itertools.accumulate(sizes, initial=experts.start)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
