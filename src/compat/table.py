"""Lightning's import paths, and the names that each one has.

A name is found in Fulmen's public modules or in `extras`, unless it is in `ABSENT` or says its own home after a
`=`. A `*` stands for all of the public module with the path's name.
"""

_CORE = "Callback LightningDataModule LightningModule Trainer seed_everything"
_TOP = "__version__=version:LIGHTNING_API_VERSION disable_possible_user_warnings"
_RANK_ZERO = (
    "rank_zero_only rank_zero_info rank_zero_warn rank_zero_debug rank_zero_deprecation rank_prefixed_message "
    "WarningCache LightningDeprecationWarning"
)
_SUMMARY = (
    "ModelSummary=trainer.profilers.summary: summarize get_human_readable_count=trainer.profilers.summary: "
    "LayerSummary=compat.helpers: get_formatted_model_size=compat.helpers: "
    "parse_batch_shape=trainer.profilers.summary:shape_of"
)
_ABSENT_PRECISIONS = "BitsandbytesPrecision DeepSpeedPrecision TransformerEnginePrecision XLAPrecision"


_PLUGIN_NAMES = (
    "PrecisionPlugin=plugins:Precision FSDPMixedPrecisionPlugin=plugins:FSDPPrecision "
    + " ".join(f"{kind}PrecisionPlugin=plugins:{kind}Precision" for kind in ("Double", "FSDP", "Half", "Mixed"))
    + "".join(f" {name}Plugin" for name in _ABSENT_PRECISIONS.split())
)
_MIGRATION = "migrate_checkpoint pl_legacy_patch"


def _from(home: str, names: str) -> str:
    return " ".join(f"{name}={home}:" for name in names.split())


def _types(names: str) -> str:
    return _from("compat.type_names", names)


def _helpers(names: str) -> str:
    return _from("compat.helpers", names)


# The paths that `lightning.pytorch` and `lightning.fabric` both have.
_SHARED = {
    "accelerators": "* XLAAccelerator TPUAccelerator",
    "accelerators.accelerator": "Accelerator",
    "accelerators.cpu": "CPUAccelerator get_cpu_stats=plugins.accelerators:",
    "accelerators.cuda": "CUDAAccelerator find_usable_cuda_devices num_cuda_devices is_cuda_available",
    "accelerators.mps": "MPSAccelerator",
    "accelerators.xla": "XLAAccelerator",
    "loggers": "* LitLogger NeptuneLogger",
    "loggers.csv_logs": "CSVLogger ExperimentWriter=loggers.csv_logs:",
    "loggers.logger": "Logger DummyLogger rank_zero_experiment " + _helpers("merge_dicts"),
    "loggers.tensorboard": "TensorBoardLogger",
    "plugins": f"* {_ABSENT_PRECISIONS} FSDPPrecision XLACheckpointIO LayerSync TorchSyncBatchNorm {_PLUGIN_NAMES}",
    "plugins.environments": "ClusterEnvironment LightningEnvironment SLURMEnvironment TorchElasticEnvironment "
    "KubeflowEnvironment LSFEnvironment MPIEnvironment XLAEnvironment",
    "plugins.environments.cluster_environment": "ClusterEnvironment",
    "plugins.environments.kubeflow": "KubeflowEnvironment",
    "plugins.environments.lightning": "LightningEnvironment",
    "plugins.environments.mpi": "MPIEnvironment",
    "plugins.environments.slurm": "SLURMEnvironment",
    "plugins.environments.torchelastic": "TorchElasticEnvironment",
    "plugins.io": "AsyncCheckpointIO CheckpointIO TorchCheckpointIO XLACheckpointIO",
    "plugins.io.async_plugin": "AsyncCheckpointIO",
    "plugins.io.checkpoint_io": "CheckpointIO",
    "plugins.io.checkpoint_plugin": "CheckpointIO",
    "plugins.io.torch_io": "TorchCheckpointIO",
    "plugins.io.torch_plugin": "TorchCheckpointIO",
    "plugins.precision": f"DoublePrecision FSDPPrecision HalfPrecision MixedPrecision Precision {_ABSENT_PRECISIONS} "
    + _PLUGIN_NAMES,
    "plugins.precision.amp": "MixedPrecision",
    "plugins.precision.bitsandbytes": "BitsandbytesPrecision",
    "plugins.precision.deepspeed": "DeepSpeedPrecision",
    "plugins.precision.double": "DoublePrecision",
    "plugins.precision.fsdp": "FSDPPrecision",
    "plugins.precision.half": "HalfPrecision",
    "plugins.precision.precision": "Precision",
    "plugins.precision.transformer_engine": "TransformerEnginePrecision",
    "plugins.precision.xla": "XLAPrecision",
    "strategies": "* SingleDeviceXLAStrategy XLAStrategy",
    "strategies.ddp": "DDPStrategy",
    "strategies.deepspeed": "DeepSpeedStrategy",
    "strategies.fsdp": "FSDPStrategy",
    "strategies.model_parallel": "ModelParallelStrategy",
    "strategies.parallel": "ParallelStrategy",
    "strategies.single_device": "SingleDeviceStrategy",
    "strategies.single_xla": "SingleDeviceXLAStrategy",
    "strategies.strategy": "Strategy TBroadcast=strategies.strategy:T TReduce=strategies.strategy:T",
    "strategies.xla": "XLAStrategy",
    "utilities": "* LightningEnum GradClipAlgorithmType disable_possible_user_warnings rank_zero_deprecation",
    "utilities.data": "AttributeDict extract_batch_size has_iterable_dataset has_len sized_len "
    "suggested_max_num_workers " + _helpers("has_len_all_ranks"),
    "utilities.enums": "GradClipAlgorithmType LightningEnum",
    "utilities.exceptions": "MisconfigurationException SIGTERMException=errors:Preempted",
    "utilities.rank_zero": _RANK_ZERO,
    "utilities.seed": "isolate_rng seed_everything reset_seed pl_worker_init_function",
    "utilities.warnings": "PossibleUserWarning disable_possible_user_warnings",
}

PYTORCH = _SHARED | {
    "": f"{_CORE} {_TOP}",
    "callbacks": "* ModelPruning",
    "callbacks.batch_size_finder": "BatchSizeFinder",
    "callbacks.callback": "Callback",
    "callbacks.checkpoint": "Checkpoint",
    "callbacks.device_stats_monitor": "DeviceStatsMonitor",
    "callbacks.early_stopping": "EarlyStopping EarlyStoppingReason=trainer.callbacks.early_stopping:",
    "callbacks.finetuning": "BackboneFinetuning BaseFinetuning multiplicative=trainer.callbacks.finetuning:",
    "callbacks.gradient_accumulation_scheduler": "GradientAccumulationScheduler",
    "callbacks.lambda_function": "LambdaCallback",
    "callbacks.lr_finder": "LearningRateFinder",
    "callbacks.lr_monitor": "LearningRateMonitor",
    "callbacks.model_checkpoint": "ModelCheckpoint",
    "callbacks.model_summary": "ModelSummary",
    "callbacks.on_exception_checkpoint": "OnExceptionCheckpoint",
    "callbacks.prediction_writer": "BasePredictionWriter WriteInterval=trainer.callbacks.prediction_writer:",
    "callbacks.progress": "ProgressBar RichProgressBar TQDMProgressBar",
    "callbacks.progress.progress_bar": "ProgressBar get_standard_metrics=trainer.callbacks.progress_bar:",
    "callbacks.progress.rich_progress": "RichProgressBar RichProgressBarTheme",
    "callbacks.progress.tqdm_progress": "TQDMProgressBar Tqdm=trainer.callbacks.tqdm_bar: convert_inf",
    "callbacks.pruning": "ModelPruning",
    "callbacks.rich_model_summary": "RichModelSummary",
    "callbacks.spike": "SpikeDetection",
    "callbacks.stochastic_weight_avg": "StochasticWeightAveraging",
    "callbacks.throughput_monitor": "ThroughputMonitor",
    "callbacks.timer": "Timer " + _helpers("Interval"),
    "callbacks.weight_averaging": "EMAWeightAveraging WeightAveraging",
    "cli": "*",
    "core": "LightningDataModule LightningModule",
    "core.datamodule": "LightningDataModule",
    "core.hooks": "CheckpointHooks=trainer.module_hooks: DataHooks=trainer.module_hooks: "
    "ModelHooks=trainer.module_hooks:",
    "core.mixins": "HyperparametersMixin",
    "core.mixins.hparams_mixin": "HyperparametersMixin",
    "core.module": "LightningModule",
    "core.optimizer": "LightningOptimizer " + _helpers("do_nothing_closure"),
    "core.saving": "_load_from_checkpoint get_filesystem save_hparams_to_yaml=loggers.values: load_hparams_from_yaml "
    "convert=trainer.loading:literal " + _helpers("load_hparams_from_tags_csv save_hparams_to_tags_csv update_hparams"),
    "demos": "*",
    "demos.boring_classes": _from(
        "demos",
        "BoringDataModule BoringModel DemoModel ManualOptimBoringModel RandomDataset "
        "RandomDictDataset RandomIterableDataset RandomIterableDatasetWithLen",
    ),
    "loggers.comet": "CometLogger",
    "loggers.litlogger": "LitLogger",
    "loggers.mlflow": "MLFlowLogger",
    "loggers.neptune": "NeptuneLogger",
    "loggers.wandb": "WandbLogger",
    "loops": "",
    "loops.utilities": _helpers("check_finite_loss"),
    "overrides": "",
    "overrides.distributed": _from(
        "compat.distributed",
        "UnrepeatedDistributedSampler UnrepeatedDistributedSamplerWrapper",
    ),
    "plugins.layer_sync": "LayerSync TorchSyncBatchNorm",
    "plugins.precision.precision_plugin": "PrecisionPlugin=plugins:Precision",
    "profilers": "* XLAProfiler",
    "profilers.advanced": "AdvancedProfiler",
    "profilers.base": "PassThroughProfiler",
    "profilers.profiler": "Profiler",
    "profilers.pytorch": "PyTorchProfiler",
    "profilers.simple": "SimpleProfiler",
    "profilers.xla": "XLAProfiler",
    "serve": "ServableModule ServableModuleValidator",
    "serve.servable_module": "ServableModule",
    "serve.servable_module_validator": "ServableModuleValidator",
    "trainer": "Trainer seed_everything",
    "trainer.connectors": "",
    "trainer.connectors.accelerator_connector": "_AcceleratorConnector=trainer.setup.connector:AcceleratorConnector "
    "_PRECISION_INPUT _LITERAL_WARN",
    "trainer.states": " ".join(
        f"{name}=trainer.state.states:" for name in ("RunningStage", "TrainerFn", "TrainerState", "TrainerStatus")
    ),
    "trainer.trainer": "Trainer",
    "tuner": "*",
    "tuner.lr_finder": "_LRFinder=tuner:LearningRateCurve",
    "tuner.tuning": "Tuner",
    "utilities.combined_loader": "CombinedLoader",
    "utilities.compile": "from_compiled to_uncompiled",
    "utilities.deepspeed": _from(
        "trainer.checkpoints.deepspeed", "convert_zero_checkpoint_to_fp32_state_dict ds_checkpoint_dir"
    ),
    "utilities.grads": "grad_norm",
    "utilities.memory": "garbage_collection_cuda is_oom_error recursive_detach "
    + _helpers("is_cuda_out_of_memory is_cudnn_snafu is_out_of_cpu_memory"),
    "utilities.migration": _MIGRATION,
    "utilities.migration.utils": _MIGRATION,
    "utilities.model_helpers": "is_overridden",
    "utilities.model_summary": _SUMMARY,
    "utilities.model_summary.model_summary": _SUMMARY,
    "utilities.parameter_tying": _helpers("find_shared_parameters set_shared_parameters"),
    "utilities.parsing": "AttributeDict get_init_args is_picklable lightning_hasattr "
    "lightning_getattr=tuner.trial:get_setting lightning_setattr=tuner.trial:set_setting "
    + _helpers("clean_namespace collect_init_args parse_class_init_keys save_hyperparameters"),
    "utilities.signature_utils": _helpers("is_param_in_hook_signature"),
    "utilities.types": _types(
        "EVAL_DATALOADERS TRAIN_DATALOADERS STEP_OUTPUT LRSchedulerConfig LRSchedulerConfigType LRSchedulerPLType "
        "LRSchedulerType LRSchedulerTypeTuple LRSchedulerTypeUnion LRScheduler ReduceLROnPlateau OptimizerConfig "
        "OptimizerLRScheduler OptimizerLRSchedulerConfig _EVALUATE_OUTPUT _PREDICT_OUTPUT _METRIC _NUMBER"
    ),
}

_FABRIC_LOGGERS = _from("compat.fabric", "CSVLogger TensorBoardLogger")

FABRIC = _SHARED | {
    "": f"Fabric is_wrapped=compat.fabric: seed_everything {_TOP}",
    "fabric": "Fabric",
    "loggers": f"Logger {_FABRIC_LOGGERS}",
    "loggers.csv_logs": "CSVLogger=compat.fabric: _ExperimentWriter=loggers.csv_logs:ExperimentWriter",
    "loggers.logger": "Logger rank_zero_experiment _DummyExperiment=loggers.logger:DummyExperiment",
    "loggers.tensorboard": "TensorBoardLogger=compat.fabric:",
    "plugins.collectives": "TorchCollective=compat.collectives: Collective=compat.collectives:TorchCollective",
    "plugins.collectives.collective": "CollectibleGroup=compat.collectives: "
    "Collective=compat.collectives:TorchCollective",
    "plugins.collectives.torch_collective": "TorchCollective=compat.collectives:",
    "strategies": f"{_SHARED['strategies']} XLAFSDPStrategy STRATEGY_REGISTRY=strategies:StrategyRegistry",
    "strategies.dp": "DataParallelStrategy",
    "utilities": f"{_SHARED['utilities']} ThroughputMonitor=fabric: is_wrapped=compat.fabric:",
    "utilities.apply_func": "move_data_to_device "
    + _from("compat.fabric", "convert_to_tensors convert_tensors_to_scalars"),
    "utilities.cloud_io": "_load get_filesystem _is_dir=compat.fabric:",
    "utilities.distributed": _from(
        "compat.distributed",
        "DistributedSamplerWrapper is_shared_filesystem _distributed_is_initialized _sync_ddp_if_available "
        "_all_gather_ddp_if_available",
    ),
    "utilities.init": "_materialize_meta_tensors=compat.fabric:",
    "utilities.load": "_lazy_load _materialize_tensors _load_distributed_checkpoint=compat.extras:_load "
    "_NotYetLoadedTensor=compat.fabric:",
    "utilities.logger": "_add_prefix=loggers.values:prefixed _convert_params=loggers.values:as_dict",
    "utilities.spike": "SpikeDetection=fabric: TrainingSpikeException",
    "utilities.testing": "_runif_reasons=compat.fabric:",
    "utilities.throughput": "Throughput ThroughputMonitor=fabric: get_available_flops=utils.throughput: measure_flops",
    "utilities.types": _types("_DEVICE _MAP_LOCATION_TYPE _PATH LRScheduler ReduceLROnPlateau")
    + " CollectibleGroup=compat.collectives:",
    "wrappers": "_FabricModule=fabric:FabricModule _FabricOptimizer=fabric:FabricOptimizer "
    "_FabricDataLoader=fabric:FabricDataLoader " + _from("compat.fabric", "_unwrap_objects is_wrapped"),
}

ROOTS = {
    "lightning": {"": f"{_CORE} Fabric {_TOP}"},
    "lightning.pytorch": PYTORCH,
    "pytorch_lightning": PYTORCH,
    "lightning.fabric": FABRIC,
    "lightning_fabric": FABRIC,
}

# What can be imported but not used, and the closest thing that Fulmen has.
ABSENT = {
    name: advice
    for names, advice in {
        "DeepSpeedPrecision": "Pass precision='bf16-mixed' or '16-mixed'.",
        "from_compiled to_uncompiled": "Give the Trainer what torch.compile returns, or pass compile=True.",
        "ServableModule ServableModuleValidator": "Serve the module as a plain nn.Module.",
        "XLAAccelerator XLAStrategy XLAFSDPStrategy SingleDeviceXLAStrategy XLAPrecision XLACheckpointIO "
        "XLAEnvironment XLAProfiler TPUAccelerator": (
            "Use accelerator='cuda' or 'cpu', with strategy='ddp' or 'fsdp'."
        ),
        "BitsandbytesPrecision TransformerEnginePrecision FSDPPrecision": "Use precision='bf16-mixed' or 'bf16-true'.",
        "LSFEnvironment MPIEnvironment": "Use torchrun, SLURM or your own ClusterEnvironment.",
        "LayerSync TorchSyncBatchNorm": "Use Trainer(sync_batchnorm=True).",
        "ModelPruning": "Call torch.nn.utils.prune from a Callback.",
        "LitLogger NeptuneLogger": "Use WandbLogger, MLFlowLogger or CometLogger, or subclass Logger.",
    }.items()
    for each in names.split()
    for name in (each, f"{each}Plugin")[: 1 + each.endswith("Precision")]
}
