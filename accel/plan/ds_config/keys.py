"""What becomes of each DeepSpeed key that is not one of accel's settings."""


def _each(reason: str, keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), reason)


_DROPPED = "DeepSpeed itself has dropped the feature"
_ABSENT = "accel does not have the feature, and the run would differ without it"
_CHECKPOINTS = "accel writes its own checkpoints, which any engine resumes"
_MASTERS = "master weights and optimizer state are always fp32"
_REDUCTION = "accel weights each micro-batch by its share of the global batch"
_METRICS = "accel writes every step and its timers to metrics.jsonl"
_NVME = "it tunes NVMe offload, which accel does not use"
_INTERNAL = "accel sets DeepSpeed's internals itself"

# Refused when switched on.
REFUSED = {
    "": _each(
        _DROPPED,
        "amp sparse_attention nebula compression_training quantize_training sparse_gradients eigenvalue "
        "elasticity graph_harvesting curriculum_learning progressive_layer_drop",
    )
    | _each(_ABSENT, "data_efficiency weight_quantization expert_parallel hybrid_engine"),
    "zero_optimization": _each(_DROPPED, "zeropp_loco_param") | _each(_ABSENT, "zenflow reflow"),
    "optimizer.params": _each(_ABSENT, "amsgrad eps_inside_sqrt")
    | _each("DeepSpeed rejects it too, in favour of the top-level gradient_clipping", "max_grad_norm"),
}

NO_EFFECT = {
    "": _each(_METRICS, "steps_per_print wall_clock_breakdown memory_breakdown csv_monitor comet timers")
    | _each(_METRICS, "dump_state log_level flops_profiler comms_logger")
    | _each(
        _REDUCTION, "prescale_gradients gradient_predivide_factor gradient_allreduce_op dataloader_drop_last"
    )
    | _each(_CHECKPOINTS, "checkpoint datastates")
    | _each(_MASTERS, "data_types")
    | _each(_NVME, "aio")
    | _each("--checkpoint-activations and --offload-activations do this", "activation_checkpointing")
    | _each("--compile does this", "compile")
    | _each("`accel plan` chooses the layout", "autotuning")
    | _each(
        _INTERNAL,
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer managed_gradient_accumulation "
        "disable_allgather disable_python_gc vocabulary_size seq_parallel_communication_data_type "
        "use_data_before_expert_parallelism",
    ),
    "fp16": _each(_MASTERS, "fp16_master_weights_and_grads")
    | _each("accel casts inputs and scales the loss itself", "auto_cast consecutive_hysteresis"),
    "bf16": _each(_MASTERS, "bf16_master_weights_and_grads bf16_optimizer_states")
    | _each(_INTERNAL, "immediate_grad_update check_grad_overflow check_overflow")
    | _each(
        "bf16 needs no loss scale",
        "loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale",
    ),
    "torch_autocast": _each(_INTERNAL, "lower_precision_safe_modules"),
    "optimizer": _each("the plan picks the kernel; see --optimizer-kernel", "legacy_fusion"),
    "optimizer.params": _each(
        "the plan picks the kernel; see --optimizer-kernel", "torch_adam fused foreach set_grad_none"
    )
    | _each(_MASTERS, "fp32_optimizer_states"),
    "scheduler.params": _each("a checkpoint restores the schedule's position", "last_batch_iteration")
    | _each("momentum is not cycled", "cycle_min_mom cycle_max_mom decay_mom_rate"),
    "zero_optimization": _each(
        _CHECKPOINTS,
        "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
        "gather_16bit_weights_on_model_save load_from_fp32_weights pipeline_loading_checkpoint "
        "elastic_checkpoint",
    )
    | _each(
        "accel sends weights and gradients whole, so that every engine gives the same run",
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
        "zero_hpz_partition_size",
    )
    | _each(
        _INTERNAL,
        "mics_hierarchical_params_gather "
        "sub_group_size compute_grad_norm retain_gpu_grad_partition_until_step ignore_unused_parameters "
        "legacy_stage1 parameter_alignment override_module_apply log_trace_cache_warnings "
        "enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module cpu_offload_use_pin_memory",
    ),
    "zero_optimization.offload_param": _each(_NVME, "nvme_path buffer_count buffer_size max_in_cpu"),
    "zero_optimization.offload_optimizer": _each(
        _NVME, "nvme_path buffer_count pipeline_read pipeline_write fast_init"
    )
    | _each("the whole optimizer is offloaded", "ratio super_offload cpuadam_cores_perc"),
    "tensorboard": _each("events go to the run folder", "output_path"),
    "pipeline": _each(
        "accel balances and schedules the stages itself",
        "partition seed_layers activation_checkpoint_interval pipe_partitioned grad_partitioned "
        "use_reentrant",
    ),
    "tensor_parallel": _each("accel splits the layers itself", "tp tp_overlap_comm tensor_parallel"),
}

# Keys of zero_optimization that go to the deepspeed engine as they are.
PASSED_SWITCHES = (
    "contiguous_gradients",
    "reduce_scatter",
    "use_multi_rank_bucket_allreduce",
    "allgather_partitions",
    "overlap_comm",
    "round_robin_gradients",
    "memory_efficient_linear",
    "stage3_use_all_reduce_for_fetch_params",
    "stage3_allgather_sequential",
)
PASSED_SIZES = (
    "reduce_bucket_size",
    "allgather_bucket_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
    "stage3_model_persistence_threshold",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_module_granularity_threshold",
)
