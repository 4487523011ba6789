"""Telling a subclass that it overrides a method of Lightning's which Fulmen does not have."""

from inspect import isfunction

from ...errors import NotInFulmenError
from ...utils.messages import rank_zero_warn
from ..state.settings import Settings

# For each class of ours: what to do instead, and the methods that it concerns.
NEVER_CALLED = {
    "Trainer": {
        "Override fit, validate, test or predict, or write a Callback.": "_fit_impl _validate_impl _test_impl "
        "_predict_impl _run _run_stage _run_sanity_check _teardown",
    },
    "LightningModule": {
        "Override on_before_batch_transfer, transfer_batch_to_device or on_after_batch_transfer.": "_call_batch_hook "
        "_apply_batch_transfer_handler _on_before_batch_transfer",
    },
    "Strategy": {
        "Override setup_module or module_to_device.": "setup _setup_model _setup_model_and_optimizers "
        "setup_precision_plugin configure_ddp determine_ddp_device_ids _register_ddp_hooks "
        "_enable_model_averaging",
        "Override setup_environment.": "setup_distributed set_world_ranks _get_process_group_backend",
        "Set self.launcher in configure.": "_configure_launcher",
        "Override setup_optimizer.": "_setup_optimizer _reset_optimizers_and_schedulers",
        "Override it in a Precision plugin.": "pre_backward post_backward",
        "Override load_optimizer_state.": "load_optimizer_state_dict",
        "Move it to a Callback.": "on_train_start on_train_end on_train_batch_start post_training_step "
        "on_validation_start on_validation_end on_test_start on_test_end on_predict_start on_predict_end",
    },
    "Precision": {
        "Override forward_context.": "train_step_context val_step_context test_step_context predict_step_context",
        "Override state_dict and load_state_dict.": "on_save_checkpoint on_load_checkpoint",
        "Override convert_module.": "connect",
        "Override unscale_gradients, clip_gradients or optimizer_step.": "_after_closure _wrap_closure _clip_gradients",
    },
    "Accelerator": {"Override setup_device.": "setup"},
    "EarlyStopping": {
        "Override _evaluate_stopping_criteria or _run_early_stopping_check.": "_improvement_message _log_info "
        "_validate_condition_metric",
    },
    "ModelCheckpoint": {
        "Override format_checkpoint_name.": "_format_checkpoint_name _get_metric_interpolated_filepath_name",
        "Override _save_last_checkpoint.": "_link_checkpoint",
        "Pass the path as ckpt_path.": "_find_last_checkpoints",
    },
    "ModelSummary": {"Override summarize.": "_summary"},
    "TQDMProgressBar": {"Set refresh_rate.": "_resolve_refresh_rate _should_update"},
    "RichProgressBar": {
        "Override configure_columns or get_metrics.": "_add_task _init_progress _initialize_train_progress_bar_id "
        "_reset_progress_bar_ids _stop_progress _update _update_metrics",
    },
    "LearningRateMonitor": {
        "Name the scheduler or the parameter group, or log from a Callback.": "_add_prefix _add_suffix _remap_keys "
        "_check_duplicates_and_update_name _duplicate_param_group_names _extract_lr _extract_momentum _extract_stats "
        "_extract_weight_decay _find_names_from_optimizers _find_names_from_schedulers _get_optimizer_stats",
    },
    "DeviceStatsMonitor": {"Override the accelerator's get_device_stats.": "_get_and_log_device_stats"},
    "BaseFinetuning": {"Override on_save_checkpoint.": "_apply_mapping_to_param_groups _store"},
    "SpikeDetection": {"Override _is_spike.": "_check_atol _check_rtol _handle_spike _is_better _update_stats"},
    "StochasticWeightAveraging": {
        "Pass avg_fn, or subclass WeightAveraging.": "avg_fn update_parameters transfer_weights reset_momenta "
        "reset_batch_norm_and_save_state pl_module_contains_batch_norm _clear_schedulers _load_average_model_state",
    },
    "WeightAveraging": {"Override the hook that called it.": "_copy_average_to_current _swap_models"},
    "ThroughputMonitor": {"Use Throughput in a Callback.": "_compute _start _update"},
    "Timer": {"Override on_train_batch_end.": "_check_time_remaining"},
    "FolderLogger": {"Override version or log_hyperparams.": "_get_next_version _sanitize_params"},
}

# A run without one of these overrides would compute something else.
_CHANGE_RESULTS = {
    *("_apply_batch_transfer_handler", "_on_before_batch_transfer"),
    *("pre_backward", "post_backward", "load_optimizer_state_dict", "_enable_model_averaging"),
    *("train_step_context", "val_step_context", "test_step_context", "predict_step_context"),
    *("_setup_optimizer", "connect", "on_save_checkpoint", "on_load_checkpoint", "_load_average_model_state"),
    *("_after_closure", "_wrap_closure", "_clip_gradients"),
    *("avg_fn", "update_parameters", "transfer_weights", "_copy_average_to_current", "_swap_models"),
}


def _is_ours(kind: type) -> bool:
    """Told by its methods, because `fulmen.compat` gives some classes Lightning's module names."""
    return any(
        isfunction(each)
        and str(each.__module__).startswith("fulmen.")
        and each.__qualname__.startswith(f"{kind.__name__}.")
        for each in vars(kind).values()
    )


def warn_about_unused_overrides(trainer: Settings) -> None:
    """Warn or raise for each such method of the Trainer and of all that it holds."""
    strategy = trainer.strategy
    parts = (trainer, strategy.lightning_module, strategy, strategy.precision_plugin, strategy.accelerator)
    for kind in dict.fromkeys(map(type, (*parts, *trainer.callbacks, *trainer.loggers))):
        ours = [base for base in kind.__mro__ if _is_ours(base)]
        for advice, names in (entry for base in ours for entry in NEVER_CALLED.get(base.__name__, {}).items()):
            for name in names.split():
                if callable(getattr(kind, name, None)) and not any(hasattr(base, name) for base in ours):
                    message = f"{kind.__name__}.{name} overrides a method that Fulmen never calls. {advice}"
                    if name in _CHANGE_RESULTS and not _uses_itself(kind, name):
                        raise NotInFulmenError(message)
                    rank_zero_warn(message)


def _uses_itself(kind: type, name: str) -> bool:
    """Whether another of the subclass's methods names this one."""
    methods = [each for base in kind.__mro__ if not _is_ours(base) for each in vars(base).values() if isfunction(each)]
    return any(name in method.__code__.co_names for method in methods if method.__name__ != name)
