"""Recurrent layers on pretend GPUs, with the two rules of cuDNN's that change results.

It moves a layer's weights into one buffer of its own, and has no backward pass in evaluation mode.
"""

import importlib


def install(torch):
    for key in ("CUDA", "AutogradCUDA"):  # these two have no CPU kernel
        torch.library.impl("aten::_thnn_fused_lstm_cell", key, _lstm_cell)
        torch.library.impl("aten::_thnn_fused_gru_cell", key, _gru_cell)

    def is_acceptable(tensor):
        return torch._C._get_cudnn_enabled() and tensor.is_cuda and tensor.dtype in dtypes

    def flatten(weights, *_):
        buffer = torch.cat([weight.reshape(-1) for weight in weights])
        for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(part.view(weight.shape))

    def refusing_evaluation(function):
        def run(*args):
            results = function(*args)
            is_packed = isinstance(args[3], list)
            trains = args[7 if is_packed else 6]
            for result in results:
                if is_acceptable(result) and result.requires_grad and not trains:
                    result.register_hook(_refuse_backward)
            return results

        return run

    dtypes = (torch.float16, torch.float32, torch.float64)
    vars(torch.backends.cudnn.m)["is_acceptable"] = is_acceptable
    importlib.import_module("torch.backends.cudnn.rnn").get_cudnn_mode = lambda mode: mode
    torch._use_cudnn_rnn_flatten_weight, torch._cudnn_rnn_flatten_weight = lambda: True, flatten
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, refusing_evaluation(getattr(torch._VF, name)))


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    write, keep, value, show = (_biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * value.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(of_input, input_bias).chunk(3, 1), _biased(of_hidden, hidden_bias).chunk(3, 1)
    value = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return value + (x[1] + h[1]).sigmoid() * (hidden - value), hidden.new_empty(0)
