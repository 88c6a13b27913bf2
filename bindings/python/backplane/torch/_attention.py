"""Fused attention where PyTorch's kernels for CUDA are not served.

It falls back on the CPU's fused kernel as one operator, which a vendor can replace with one kernel. csrc/attention.cc chooses it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_library, _aten = torch.library.Library("aten", "IMPL"), torch.ops.aten


def _refuse_dropout(dropout: float) -> None:
    if dropout:
        raise NotImplementedError("the device's fused attention has no dropout; scaled_dot_product_attention has")


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    _debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _refuse_dropout(dropout)
    options = {"is_causal": is_causal, "attn_mask": bias, "scale": scale}
    output, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)
    # The other results are for ragged batches, for dropout and for debugging.
    unused = query.new_empty((), dtype=torch.int64)
    return output, log_sums, None, None, query.shape[2], key.shape[2], unused, unused.clone(), None


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    output: Tensor,
    log_sums: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    dropout, is_causal = rest[4:6]
    _refuse_dropout(dropout)
    gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, output, log_sums, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    if bias is None or not wanted[3]:
        return *gradients, None
    # The CPU's kernel has no gradient for the bias. That is the gradient of the scores, which this computes again.
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale) + bias
    weights = (scores - log_sums[..., None]).exp()
    of_scores = (weights.tril() if is_causal else weights) * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True))
    return *gradients, of_scores.sum_to_size(bias.shape).to(bias.dtype)


def register() -> None:
    _library.impl("_scaled_dot_product_fused_attention_overrideable", _forward, "PrivateUse1")
    _library.impl("_scaled_dot_product_fused_attention_overrideable_backward", _backward, "PrivateUse1")
