"""The attributes that MindSpore's classes have and ours lack. Reading one raises Unsupported.

They are descriptors, because a `__getattr__` would slow every attribute of every cell, and could
not tell them from a user's typo or from an error inside a property.
"""

from __future__ import annotations

from typing import Any, TypeVar

from simparallel.errors import missing_name

T = TypeVar("T", bound=type)

_WINDOW = "format kernel_size pad_mode stride"
_CONVOLUTION = f"{_WINDOW} bias_init dilation group padding weight_init"
# By the name of our class. Its subclasses lack the same.
_NAMES = {
    "Cell": """
        arguments_key auto_cast_inputs auto_parallel_compile_and_run bprop_debug cast cast_inputs
        cast_param cell_init_args cell_type check_names compile_cache create_time
        exec_checkpoint_graph exist_names exist_objs extend_repr generate_scope get_func_graph_proto
        get_mixed_precision_type get_scope load_parameter_slice
        parallel_parameter_merge_net_dict parallel_parameter_name_list param_prefix
        parameter_broadcast_done parameters_broadcast_dict phase pynative register_backward_hook
        register_forward_hook register_forward_pre_hook remove_redundant_parameters requires_grad
        run_construct saved_dynamic_shape set_boost set_mixed_precision_type
        set_parallel_input_with_inputs set_param_fl set_param_ps update_cell_prefix update_cell_type
    """,
    "SequentialCell": "cell_list",
    "Optimizer": """
        broadcast_params cache_enable decay_flags dev_num dynamic_decay_flags dynamic_weight_decay
        enable_tuple_broaden exec_weight_decay get_weight_decay grad_centralization
        grad_centralization_flags gradients_centralization group_grad_centralization group_lr
        group_params group_weight_decay hyper_map hyper_map_reverse init_args init_learning_rate
        init_params is_group_params_ordered map_ map_reverse need_scale optim_filter param_length
        param_names param_rank ps_parameters reciprocal_scale target unique use_parallel
    """,
    "Momentum": "opt params",
    "SGD": "opt stat",
    "Adam": "beta1_power beta2_power moment1 moment2 opt use_locking",
    "Lamb": "device_ascend params",
    "FTRL": "lr opt use_locking",
    "AdaFactor": """
        compression exp_avg_sq_col exp_avg_sq_row fused_ada_factor init_ada_factor_state scale_lr
        step supports_flat_params supports_memory_efficient_fp16 use_first_moment
        use_fused_ada_factor weight_decay_flag
    """,
    "LARS": "lars opt origin_learning_rate",
    "ExponentialDecayLR": "pow",
    "NaturalExpDecayLR": "math_e pow",
    "CosineDecayLR": "cos delta math_pi min",
    "PolynomialDecayLR": "ceil diff_learning_rate max min pow",
    "WarmUpLR": "min",
    "Model": "build enable_recovery epoch_iter need_load_ckpt",
    "Metric": "indexes set_indexes",
    "LossScaleManager": "update_loss_scale",
    "DynamicLossScaleManager": """
        bad_step bad_step_max cur_iter decrease_ratio increase_ratio last_overflow_iter
    """,
    "DynamicLossScaleUpdateCell": """
        const_true less_equal logic_and logic_not logic_or max minimum_loss_scale reciprocal select
    """,
    "TrainOneStepCell": "degree mean parallel_mode reducer_flag",
    "TrainOneStepWithLossScaleCell": """
        allreduce base gpu_target hyper_map is_distributed less_equal reduce_sum
    """,
    "WithGradCell": "loss_fn network_with_loss",
    "ForwardValueAndGrad": "get_all get_by_list sens_param",
    "PipelineCell": "add add_list micro_inputs",
    "MicroBatchInterleaved": "interleave_inputs",
    "LossBase": "average get_axis reduce",
    "BCELoss": "ones weight_one",
    "BCEWithLogitsLoss": "is_cpu ones",
    "SoftmaxCrossEntropyWithLogits": "is_cpugpu off_value on_value",
    "Dense": "activation_flag reshape shape_op",
    "Conv2d": _CONVOLUTION,
    "Conv2dTranspose": f"""
        {_CONVOLUTION} is_pad is_same is_valid padding_bottom padding_left padding_right
        padding_top shape
    """,
    "MaxPool2d": _WINDOW,
    "AvgPool2d": _WINDOW,
    "_BatchNorm": """
        assign_sub_mean assign_sub_var dtype eps format group_device_num input_dims is_ge_backend
        is_global is_graph_mode momentum mul_mean mul_var num_features parallel_mode process_groups
        reduce_mean reshape shape sqrt square sub_mean sub_var
    """,
    "LayerNorm": "begin_norm_axis begin_params_axis epsilon normalized_shape",
    "Dropout": "seed0 seed1",
    "GELU": "const0 const1 const2 sqrt",
    "LeakyReLU": "greater_equal",
    "ClipByNorm": "dtype expand_dims fill greater_ max_op reshape select_ shape sqrt",
    "Embedding": """
        dtype expand get_shp init_tensor off_value on_value reshape reshape_flat shp_flat
    """,
    "EmbeddingLookup": """
        cache_enable forward_unique gather_revert reshape reshape_first shape sparse unique
        vocab_cache_size
    """,
    "MultiFieldEmbeddingLookup": """
        abs add bias_add count_op div_no_nan equal expand inf_add inf_mask_mul max_mask_mul
        max_no_equal merge_op mul negative_inf_value
    """,
}


class Lacking:
    """Stands for one attribute. An instance, a subclass or a mixin may still define it."""

    def __init__(self, holder: type, name: str) -> None:
        self.holder, self.name = holder, name

    def __get__(self, instance: Any, owner: type) -> Any:
        later = super(self.holder, owner if instance is None else instance)  # type: ignore[arg-type]
        if hasattr(later, self.name):
            return getattr(later, self.name)
        raise missing_name(self.holder.__name__.lstrip("_"), self.name)


def marked(cls: T) -> T:
    """Give one of simparallel's classes a `Lacking` for each name that it lacks."""
    if cls.__module__.startswith("simparallel."):
        for name in _NAMES.get(cls.__name__, "").split():
            assert name not in vars(cls), f"{cls.__name__} has {name}."
            setattr(cls, name, Lacking(cls, name))
    return cls
