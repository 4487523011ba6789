"""The private parts of torch that each feature relies on. A feature asks for its own before it starts.

`"module:name"` says that the name exists. `"module:name uses word"` says that the code of this class or function still
has that word, for attributes of instances and for what we replace, where a new name would pass without an error.
Alternatives for different versions are joined by `" or "`. `tests/integrations/test_torch_internals.py` checks each
entry, and that the list is complete.
"""

import functools
import inspect
import pkgutil
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from ..errors import MisconfigurationException

TESTED = "2.11 to 2.16"

_FSDP = "torch.distributed.fsdp._fully_shard"
_STATE = f"{_FSDP}._fsdp_state:FSDPState"
_GROUP = f"{_FSDP}._fsdp_param_group:FSDPParamGroup"
_DDP = "torch.nn.parallel:DistributedDataParallel"
_C10D = "torch._C._distributed_c10d"
_NODE = "torch._C:_FunctionBase"
_NODES = "torch._C:_functions"


def _names(owner: str, *names: str) -> list[str]:
    return [f"{owner}{'.' if ':' in owner else ':'}{name}" for name in names]


def _uses(owner: str, *words: str) -> list[str]:
    return [f"{owner} uses {word}" for word in words]


RELIED_ON = {
    "Training": [
        *_names("torch.utils._pytree", "tree_leaves", "tree_map", "tree_map_only"),
        *_names("torch.utils._python_dispatch", "TorchDispatchMode", "_disable_current_modes"),
        *_names("torch.utils.data._utils.collate", "collate_tensor_fn", "default_collate_fn_map"),
        *_names("torch.nn.modules.batchnorm", "_BatchNorm", "_NormBase"),
        *_names("torch.optim.optimizer", "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
        *_names("torch:Tensor", "_version", "_is_view", "_indices", "_values", "_make_wrapper_subclass"),
        *_names("torch", "_foreach_mul_", "_foreach_lerp_", "_disable_dynamo"),
        *_names("torch._C", "_disabled_torch_function_impl", "_autograd._profiler_enabled", "_current_graph_task_id"),
        *_uses("torch.nn:Module", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_metadata"),
        *_uses("torch.nn:Module", "_forward_hooks", "_forward_pre_hooks", "_call_impl", "_compiled_call_impl"),
        *_uses("torch.optim:Optimizer", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
        *_uses("torch.utils.data:DataLoader", "_index_sampler", "_iterator"),
        "torch.utils.data._utils.fetch:_MapDatasetFetcher",
        "torch.utils.data.dataloader:_SingleProcessDataLoaderIter uses _dataset_fetcher",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
        "torch.optim.lr_scheduler:LRScheduler uses _opt_called",
        "torch.nn:MultiheadAttention._reset_parameters",
        "torch._ops:OpOverload uses _schema",
        "torch:UntypedStorage._cdata",
        "torch.jit._trace:_trace_module_map",
        *_names(f"{_NODES}.NllLossBackward0", "_saved_total_weight", "_saved_reduction", "_saved_target"),
        *_names(_NODES, "MeanBackward0._saved_self_sym_sizes", "SumBackward0._saved_self_sym_sizes"),
        *_names(_NODES, "AddBackward0._saved_alpha", "MulBackward0._saved_other", "MulBackward1"),
        *_names(_NODES, "MseLossBackward0._saved_self", "IndexBackward0._saved_indices"),
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
        *_names("torch._C:_dynamo.eval_frame", "_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy"),
    ],
    "A gradient scaler": [
        *_uses("torch.amp:GradScaler", "_scale", "_growth_tracker", "_per_optimizer_states"),
        "torch.amp:GradScaler.unscale_ uses _unscale_grads_",
        "torch.amp:GradScaler.step uses _step_supports_amp_scaling",
    ],
    "Compiling": ["torch._dynamo:OptimizedModule uses _orig_mod"],
    "'dp'": ["torch.nn.parallel.replicate:replicate uses _former_parameters"],
    "Training on several ranks": [
        "torch.distributed.distributed_c10d:_get_default_store",
        "torch.distributed.distributed_c10d:_World.pg_map",
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
        "torch.autograd.graph:_engine_run_backward",
        *_names(_NODE, "_sequence_nr", "_set_sequence_nr"),
    ],
    "DDP": [
        "torch.nn.parallel.distributed:_DDPSink",
        *_names(_DDP, "_remove_autograd_hooks", "_set_ddp_runtime_logging_sample_rate"),
        *_uses(_DDP, "_ddp_params_and_buffers_to_ignore", "require_backward_grad_sync", "require_forward_param_sync"),
        *_names(f"{_C10D}:Reducer", "_rebuild_buckets", "_check_reducer_finalized", "prepare_for_backward"),
        f"{_C10D}:Reducer._reset_state",
        f"{_DDP}._set_static_graph",
        "torch.nn.parallel.distributed:_DDPSink.backward uses _delay_all_reduce",
    ],
    "Sharding or splitting a model": [
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        "torch.distributed._composable_state:_module_state_mapping",
        "torch.distributed.fsdp.wrap:ModuleWrapPolicy._run_policy",
        "torch.distributed.fsdp:MixedPrecision._module_classes_to_ignore",
        f"{_STATE} uses _fsdp_param_groups or {_STATE} uses _fsdp_param_group",
        *_names(_STATE, "_lazy_init", "_pre_backward", "_pre_forward", "_post_forward"),
        f"{_STATE}._pre_forward uses _training_state",
        f"{_STATE}._post_forward uses _register_pre_backward_hook",
        *_uses(f"{_GROUP}.pre_forward", "unshard", "_register_post_backward_hook"),
        f"{_GROUP}.pre_backward uses unshard",
        *(
            f"torch.distributed.fsdp:FSDPModule.set_reduce_scatter_unused_params or {entry}"
            for entry in _uses(
                f"{_GROUP}.post_backward", "reduce_grads", "_unsharded_param", "unsharded_accumulated_grad"
            )
        ),
        f"{_GROUP}.wait_for_unshard uses _to_unsharded",
        f"{_GROUP}.reshard uses _to_sharded",
        f"{_FSDP}._fsdp_param_group:RegisterPostBackwardFunction uses post_backward",
        *_uses(_GROUP, "_all_gather_result", "_post_forward_indices", "is_unsharded", "fsdp_params", "comm_ctx"),
        *_uses(f"{_FSDP}._fsdp_param_group:FSDPCommContext", "all_gather_stream", "all_gather_copy_in_stream"),
        f"{_FSDP}._fsdp_param_group:FSDPCommContext uses post_forward_order",
        *_uses(f"{_FSDP}._fsdp_param:FSDPParam", "_param_fqn", "sharded_param", "unsharded_param", "offload_to_cpu"),
        *_uses(f"{_FSDP}._fsdp_param:FSDPParam", "fsdp_placement", "mesh_info", "padded_sharded_param_size"),
        *_uses("torch.distributed.tensor:DTensor", "_local_tensor", "_spec"),
        "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers",
        "torch.ops:aten._local_scalar_dense",
        "torch:inference_mode uses _InferenceMode",
        "torch.distributed.tensor:DTensor.__create_chunk_list__",
        "torch.autograd:Variable._execution_engine",
        "torch.autograd:_get_sequence_nr",
        "torch.autograd.function:FunctionMeta uses _forward_cls",
        "torch.nn:Module._register_state_dict_hook",
        "torch.nn:RNNBase._init_flat_weights uses flatten_parameters",
        *_names("torch._C", "_autograd._get_sequence_nr", "_is_fwd_grad_enabled"),
        "torch._C:_autograd._top_saved_tensors_default_hooks",
    ],
    "fused_loss or skip_padding": [
        "torch:_assert_async",
        *_names("torch._C", "_DisableTorchDispatch", "_dispatch_has_kernel_for_dispatch_key", "_is_fwd_grad_enabled"),
        "torch._C:_autograd._top_saved_tensors_default_hooks",
        *_uses("torch.nn:Module", "_backward_hooks", "_backward_pre_hooks"),
    ],
    "A sharded checkpoint": [
        "torch.distributed.checkpoint._fsspec_filesystem:FsspecWriter",
        "torch.distributed.checkpoint.filesystem:_FileSystemWriter.write_data uses prefix",
    ],
    "cuda_graph": [
        *_names("torch.nn.modules.module", "_global_forward_hooks", "_global_forward_pre_hooks"),
        "torch.nn.modules.module:_global_backward_hooks",
        *_uses("torch.nn:Module", "_backward_hooks", "_backward_pre_hooks"),
        *_names("torch:Tensor", "_backward_hooks", "_post_accumulate_grad_hooks"),
        *_names("torch._C", "_has_storage", "_cuda_clearCublasWorkspaces"),
        *_names("torch.ops:aten", "_cudnn_rnn", "_to_copy"),
    ],
    "An estimate": [
        *_names(_C10D, "FakeWork", "HashStore", "TCPStore", "_create_work_from_future"),
        *_names("torch.distributed.distributed_c10d", "_resolve_process_group", "_new_process_group_helper"),
        "torch.distributed.distributed_c10d:_new_group_with_tag uses _new_process_group_helper",
        "torch.testing._internal.distributed.fake_pg:FakeStore",
        "torch.utils._python_dispatch:is_traceable_wrapper_subclass_type",
        "torch.optim.optimizer:_default_to_fused_or_foreach uses _get_foreach_kernels_supported_devices",
        "torch._guards:detect_fake_mode",
        "torch.ops:aten._amp_foreach_non_finite_check_and_unscale_",
        *_names("torch._C", "_get_dispatch_mode", "_TorchDispatchModeKey", "_ExcludeDispatchKeyGuard"),
        "torch._C:_dispatch_get_registrations_for_dispatch_key",
    ],
}


@functools.cache
def require(feature: str) -> None:
    """Raise if this torch lacks something that the feature relies on."""
    for entry in RELIED_ON[feature]:
        if not holds(entry):
            raise MisconfigurationException(
                f"{feature} relies on a private part of torch that version {torch.__version__} lacks ({entry}). "
                f"Install a version from {TESTED}, or a newer Fulmen."
            )


def holds(entry: str) -> bool:
    """Whether an entry is true of this torch."""
    for alternative in entry.split(" or "):
        name, _, word = alternative.partition(" uses ")
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        if not word or word in _words_in(found):
            return True
    return False


@functools.cache
def _words_in(owner: Any) -> set[str]:
    """The attributes, globals and strings that a function or the methods of a class name."""
    members = vars(owner).values() if inspect.isclass(owner) else [owner]
    words: set[str] = set()
    for member in members:
        if not inspect.isclass(member):
            function = inspect.unwrap(getattr(member, "fget", member))
        else:
            function = None
        if inspect.isfunction(function):
            words.update(_words_of(function.__code__))
    return words


def _words_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_of(constant)
        elif isinstance(constant, str):
            yield constant
