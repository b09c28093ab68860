"""Gaudi's default autocast op lists (bridge 1.19), and how other lists combine with them."""

from collections.abc import Iterable

DEFAULT_BF16_OPS = """
    addmm addbmm batch_norm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dot
    dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear matmul mean mm mul mv softmax
    log_softmax scaled_dot_product_attention
""".split()  # noqa: SIM905

DEFAULT_FP32_OPS = """
    acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp expm1
    hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh
    smooth_l1_loss soft_margin_loss softplus tan topk triplet_margin_loss truediv true_divide
""".split()  # noqa: SIM905


def without(ops: Iterable[str], removed: Iterable[str]) -> list[str]:
    """`ops` in order, once each, less `removed`."""
    unwanted = set(removed)
    return [op for op in dict.fromkeys(ops) if op not in unwanted]


def merge_into_defaults(bf16_ops: list[str], fp32_ops: list[str]) -> tuple[list[str], list[str]]:
    """Extend both default lists. An op that lands in both stays in fp32."""
    fp32 = list(dict.fromkeys([*DEFAULT_FP32_OPS, *fp32_ops]))
    return without([*DEFAULT_BF16_OPS, *bf16_ops], fp32), fp32
