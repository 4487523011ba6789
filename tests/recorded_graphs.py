"""CUDA graphs' behaviour on the CPU, so that all but the CUDA calls themselves is tested without a GPU.

As a real graph does, a recorded one runs no Python, has its constants and memory addresses fixed, does nothing while it
is captured, cannot hold a read of a value, and overwrites what graphs captured after it have left in their pool.
"""

import weakref
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fulmen.plugins.cuda_graphs import CudaGraphs


def tensors_in(data):
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def pinned(data):
    """Tensors that go on pointing at the same memory, whatever becomes of those in `data`."""

    def alias(tensor):
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return tree_map_only(torch.Tensor, alias, data)


def wait_for(result):
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject) and leaf._has_method("wait"):
            leaf.wait()


def spoil(tensor):
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)  # NaN in every float type


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.made, self.found = [], {}, {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @torch.compiler.disable
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"{func} is not permitted during a capture")
        given = pinned((args, kwargs))
        for tensor in tensors_in(given):
            if func is torch.ops.aten.lift_fresh.default:
                self.found[address(tensor)] = tensor, tensor.untyped_storage().clone()
                self.operations.append((torch.Tensor.copy_, ((tensor, tensor.clone()), {}), []))
            elif address(tensor) not in self.made and address(tensor) not in self.found:
                self.found[address(tensor)] = tensor, tensor.untyped_storage().clone()
        result = func(*args, **kwargs)
        wait_for(result)
        if not (func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"):
            outputs = pinned(tensors_in(result))
            self.made |= {address(each): each for each in outputs if address(each) not in self.found}
            self.operations.append((func, given, outputs))
        return result

    def undo(self):
        for tensor, contents in self.found.values():
            tensor.untyped_storage().copy_(contents)
        for tensor in self.made.values():
            spoil(tensor)

    def replay(self):
        with torch.no_grad():
            for func, (args, kwargs), outputs in self.operations:
                result = func(*args, **kwargs)
                wait_for(result)
                for output, value in zip(outputs, tensors_in(result), strict=False):
                    if address(output) != address(value):
                        output.untyped_storage().copy_(value.untyped_storage())


class RecordedGraphs(CudaGraphs):
    def __init__(self, device):
        super().__init__(device)
        self._recordings = []

    def running(self):
        return nullcontext()

    def noting_waits(self, note):
        return nullcontext()

    def capture(self, function):
        random_state, recording = torch.get_rng_state(), Recording()
        with recording:
            function()
        recording.undo()
        torch.set_rng_state(random_state)
        self._recordings.append(weakref.ref(recording))
        number = len(self._recordings)

        def replay():
            for later in filter(None, (each() for each in self._recordings[number:])):
                for tensor in later.made.values():
                    if address(tensor) not in recording.found:
                        spoil(tensor)
            recording.replay()

        return replay
