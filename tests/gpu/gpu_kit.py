"""What a run does to the GPUs, measured through torch, so that pretend and real cards take the same tests."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from unittest import mock

import pretend_cuda
import torch
from torch.utils._pytree import tree_leaves

import fulmen as L

_WAIT = "called a synchronizing CUDA operation"


def in_new_process(function, *args):
    """Call `function` where CUDA has not started, and return its result."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=_report, args=(theirs, dict(os.environ), function, args))
    process.start()
    theirs.close()
    try:
        failure, result = pickle.loads(ours.recv_bytes())
        process.join(10)
    finally:
        process.kill()
    assert failure is None, failure
    return result


def _report(connection, variables, function, args):
    os.environ.update(variables)
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    try:
        outcome = None, function(*args)
    except BaseException:
        outcome = traceback.format_exc(), None
    connection.send_bytes(pickle.dumps(outcome))


def opened_gpus():
    """The GPUs on which this process holds a context."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda index: index in pretend_cuda.touched())
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def allocated():
    """The bytes of this process's tensors on all GPUs."""
    if not torch.cuda.is_initialized():
        return 0
    torch._C._cuda_clearCublasWorkspaces()  # torch counts these, and keeps them for the life of the process
    return sum(map(torch.cuda.memory_allocated, opened_gpus()))


def devices_of(data):
    """The devices of the tensors in nested data, or of a module's parameters, gradients and buffers."""
    if isinstance(data, torch.nn.Module):
        data = [*data.buffers(), *data.parameters(), *(parameter.grad for parameter in data.parameters())]
    return {str(leaf.device) for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor)}


@contextlib.contextmanager
def noting_waits():
    """Gives a function that lists the waits for a GPU since its last call. Blocking copies count, both ways."""
    places = []

    def note(message, category, filename, line, *_):
        if _WAIT in str(message):
            places.append(f"{filename}:{line}")

    def noted(function):
        def synchronize(*args, **kwargs):
            places.append("{}:{}".format(*traceback.extract_stack(limit=2)[0]))
            return function(*args, **kwargs)

        return synchronize

    def take():
        for line in printed:  # where no Python caller takes a warning, torch prints it
            if _WAIT in line:
                places.append("inside torch")
            else:
                os.write(stderr, line.encode())
        taken, places[:] = list(places), []
        return taken

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("always", f".*{_WAIT}")
        warnings.showwarning = note
        for owner in (torch.cuda, torch.cuda.Event, torch.accelerator):  # the debug mode is blind to these
            stack.enter_context(mock.patch.object(owner, "synchronize", noted(owner.synchronize)))
        sink = stack.enter_context(tempfile.NamedTemporaryFile())
        printed = stack.enter_context(open(sink.name, errors="replace"))
        stack.callback(os.close, stderr := os.dup(2))
        stack.callback(os.dup2, stderr, 2)
        stack.callback(take)
        os.dup2(sink.fileno(), 2)
        torch.cuda.set_sync_debug_mode("warn")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield take


class Waits(L.Callback):
    """Notes the waits from the start of each batch to the start of the next, so with fetching, copying and all hooks.

    Attributes:
        of_batches: By stage, epoch and index, each batch's waits. The last batch of a pass is left out.
    """

    def setup(self, trainer, module, stage):
        self.of_batches, self._running, self._meter = {}, None, noting_waits()
        self._take = self._meter.__enter__()

    def _next_batch(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        stage = str(trainer.state.stage.value), trainer.current_epoch
        places = self._take()
        if self._running == (*stage, batch_idx - 1):
            self.of_batches[self._running] = places
        self._running = *stage, batch_idx

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _next_batch

    def teardown(self, trainer, module, stage):
        if meter := vars(self).pop("_meter", None):
            meter.__exit__(None, None, None)
            del self._take

    on_exception = teardown
