"""Self-attention that uses a CPU's bfloat16 units, which PyTorch's fused operator does only where there is AMX."""

import torch
from torch import Tensor
from torch.nn import functional as F

CACHED_SCORES = 2**19  # of the heads that are computed together
MAX_SCORES = 2**26  # held at once; beyond this the fused operator runs, which holds none


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """``scaled_dot_product_attention`` of three ``(N, heads, tokens, channels)`` tensors."""
    if not _products_are_faster(query):
        return F.scaled_dot_product_attention(query, key, value)
    heads_together = max(1, CACHED_SCORES * torch.get_num_threads() // query.shape[2] ** 2)
    key = key - key.mean(2, keepdim=True)  # the softmax stays, and smaller scores lose less to rounding
    groups = (x.flatten(0, 1).split(heads_together) for x in (query * query.shape[3] ** -0.5, key, value))
    return torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*groups, strict=True)]).view(query.shape)


def _products_are_faster(query: Tensor) -> bool:
    if torch.compiler.is_compiling() or not query.is_cpu or query.dtype != torch.bfloat16:
        return False
    images, heads, tokens, _ = query.shape
    held_heads = images * heads if query.requires_grad else 1
    return held_heads * tokens**2 <= MAX_SCORES and not torch.cpu._is_amx_tile_supported()
