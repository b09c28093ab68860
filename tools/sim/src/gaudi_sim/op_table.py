"""The aten ops that bridge 1.19 has a kernel or a decomposition for, by name and without the views."""

_FORWARD = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _add_relu _addmm_activation _aminmax _assert_async _cdist_forward
    _copy_from _copy_from_and_resize _ctc_loss _efficientzerotensor _euclidean_dist _fused_dropout _index_put_impl
    _log_softmax _log_softmax_backward_data _logcumsumexp _masked_scale _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _pdist_forward _prelu_kernel
    _resize_output _safe_softmax _scaled_mm _softmax _softmax_backward_data _to_copy _unique _unsafe_view
    _upsample_nearest_exact1d _weight_norm_interface abs acos acosh adaptive_avg_pool2d adaptive_avg_pool3d add
    addbmm addcdiv addcmul addmm addmv addr affine_grid_generator all amax amin aminmax any arange argmax argmin
    as_strided_scatter asin asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm batch_norm_backward_elemt
    batch_norm_backward_reduce batch_norm_gather_stats_with_counts batch_norm_stats bernoulli binary_cross_entropy
    binary_cross_entropy_with_logits bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor block_diag bmm bucketize cat ceil celu channel_shuffle cholesky clamp clamp_max clamp_min clone
    col2im complex constant_pad_nd convolution convolution_backward_overrideable convolution_overrideable copysign
    cos cosh count_nonzero cudnn_batch_norm_backward cumprod cumsum diag_embed div dot elu embedding
    embedding_dense_backward embedding_renorm empty empty_like empty_permuted empty_strided eq erf erfc erfinv exp
    exp2 expm1 exponential eye fill flip floor floor_divide fmax fmin fmod frac frexp full full_like gather ge gelu
    geometric glu grid_sampler_2d grid_sampler_3d gt hardshrink hardsigmoid hardswish hardtanh heaviside huber_loss
    hypot im2col index index_add index_copy index_fill index_put index_reduce index_select isfinite isin isinf isnan
    isneginf isposinf kthvalue le leaky_relu lerp lgamma lift_fresh_copy linalg_cholesky_ex linalg_cross
    linalg_vector_norm linear linspace log log10 log1p log2 log_normal log_sigmoid_backward log_sigmoid_forward
    logaddexp logaddexp2 logcumsumexp logical_and logical_not logical_or logical_xor logit logspace logsumexp lt
    masked_fill masked_scatter masked_select max max_pool2d_with_indices max_pool3d_with_indices maximum mean median
    min minimum mish mm mse_loss mul multi_margin_loss multilabel_margin_loss_backward
    multilabel_margin_loss_forward multinomial mv mvlgamma nan_to_num nansum native_batch_norm native_dropout
    native_group_norm native_layer_norm ne neg new_empty new_empty_strided new_full new_ones new_zeros nextafter
    nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward norm normal ones ones_like
    pixel_shuffle poisson pow prod put quantize_per_channel quantize_per_tensor rand rand_like randint randint_like
    randn randn_like random randperm reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu remainder
    repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d resize roll rot90 round
    rrelu_with_noise rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce searchsorted select_scatter set sgn
    sigmoid sign signbit silu sin sinc sinh slice_scatter smooth_l1_loss soft_margin_loss softmax softplus
    softshrink sort special_entr special_erfcx special_log_ndtr special_xlog1py sqrt stack std std_mean sub sum take
    tan tanh threshold topk trace tril tril_indices triu triu_indices trunc uniform unique_dim upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d var var_mean vdot where xlogy zero zeros zeros_like select slice
"""
_NO_BACKWARD = (
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "masked_scatter_backward",
    "upsample_trilinear3d_backward",
)
_ON_LISTS = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round sigmoid sign sin sinh sqrt sub tan tanh
    trunc zero
"""

ON_LISTS = frozenset(f"_foreach_{name}" for name in _ON_LISTS.split())
"""Each is one op for all of its tensors. The other `_foreach` ops come down to one for each tensor."""
IN_GRAPHS = ON_LISTS.union(_FORWARD.split(), (f"{name}_backward" for name in _FORWARD.split())) - set(_NO_BACKWARD)
"""Those that a compiled graph can hold. It has kernels for `nonzero` and its kin too, but only outside graphs."""
