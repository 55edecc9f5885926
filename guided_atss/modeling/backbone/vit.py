"""timm's plain vision transformers, and a light pyramid that makes one a detector's backbone."""

from itertools import pairwise
from typing import Any

import torch
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.attention import attention
from ...utils.errors import did_you_mean
from ..layers import conv_block

TAPS = 4  # evenly spaced blocks whose tokens the pyramid reads
PLAIN_ATTENTION = {"qkv", "q_norm", "k_norm", "attn_drop", "norm", "proj", "proj_drop"}  # timm's layers
DETAIL_CHANNELS = (3, 16, 32, 64, 64)  # of the image, and at strides 2, 4, 8 and 16


def plain_vits() -> list[str]:
    """timm's architectures that keep one grid of tokens throughout."""
    import timm  # slow to import, and needed only here

    return timm.list_models(module=["vision_transformer", "deit", "eva"])


class ViT(nn.Module):
    """A plain ViT of timm with random weights, for images of any size. It gives one map: the tokens of four blocks.

    Args:
        name: an architecture, such as "vit_small_patch14_dinov2". Its weights come from ``train.init_checkpoint``.
        stride: pixels per token: 8, 16 or 32. The image is resized to make it so, whatever the patch size.
        trained_blocks: how many blocks train, counted from the last. None trains the embeddings too.
        layer_decay: each block's learning rate, relative to that of the block after it.
        drop_path_rate: of stochastic depth.
    """

    network: Any

    def __init__(
        self,
        *,
        name: str,
        stride: int = 16,
        trained_blocks: int | None = 0,
        layer_decay: float = 0.8,
        drop_path_rate: float = 0.0,
    ) -> None:
        import timm

        super().__init__()
        if name not in (known := plain_vits()):
            raise ValueError(
                f"name must be a plain ViT of timm, with no source, path or tag of weights, not {name!r}."
                f"{did_you_mean(str(name), known)}"
            )
        if stride not in (8, 16, 32):
            raise ValueError(f"stride must be 8, 16 or 32, not {stride!r}")
        if not 0 < layer_decay <= 1:
            raise ValueError(f"layer_decay must be above 0 and at most 1, not {layer_decay!r}")
        network: Any = timm.create_model(
            name, pretrained=False, num_classes=0, dynamic_img_size=True, drop_path_rate=drop_path_rate
        )
        network.attn_pool = network.fc_norm = None  # a classifier's
        for block in network.blocks:
            layers = getattr(block, "attn", None)
            if type(layers) is timm.layers.Attention and set(dict(layers.named_children())) == PLAIN_ATTENTION:
                block.attn = _Attention(layers)
        self.network, depth = network, len(network.blocks)
        if trained_blocks is not None and not 0 <= trained_blocks <= depth:
            raise ValueError(f"trained_blocks must be from 0 to {name}'s {depth}, or null, not {trained_blocks!r}")
        self.timm_name, self.stride, self.layer_decay = name, stride, layer_decay
        self.taps = sorted({(depth * tap - 1) // TAPS for tap in range(1, TAPS + 1)})
        self.channels: int = network.embed_dim * len(self.taps)
        if trained_blocks is not None:
            self.network.requires_grad_(False)
            self.network.blocks[depth - trained_blocks :].requires_grad_(True)

    def forward(self, images: Tensor) -> Tensor:
        patch = self.network.patch_embed.patch_size[0]
        if patch != self.stride:
            size = [side // self.stride * patch for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        maps = self.network.forward_intermediates(images, indices=self.taps, norm=True, intermediates_only=True)
        return torch.cat(maps, 1).contiguous(memory_format=torch.channels_last)

    def rename_from_timm(self, name: str) -> str | None:
        """Our name for a tensor of timm's classifier, or None if it serves only to classify."""
        return None if name.startswith(("head", "attn_pool.", "fc_norm.")) else f"network.{name}"

    def lr_factors(self) -> dict[nn.Parameter, float]:
        """Each parameter's learning rate, relative to the last block's."""
        blocks = self.network.blocks
        factors = dict.fromkeys(self.parameters(), self.layer_decay ** len(blocks))
        for from_last, block in enumerate(reversed(blocks)):
            factors |= dict.fromkeys(block.parameters(), self.layer_decay**from_last)
        return factors | dict.fromkeys(self.network.norm.parameters(), 1.0)


class _Attention(nn.Module):
    """The layers of timm's plain attention, under their own names, round our operator. There is no dropout."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.num_heads = layers.num_heads
        self.qkv, self.q_norm, self.k_norm = layers.qkv, layers.q_norm, layers.k_norm
        self.norm, self.proj = layers.norm, layers.proj

    def forward(self, tokens: Tensor, attn_mask: None = None, is_causal: bool = False) -> Tensor:
        parts = self.qkv(tokens).unflatten(2, (3, self.num_heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        attended = attention(self.q_norm(query).to(value.dtype), self.k_norm(key).to(value.dtype), value)
        return self.proj(self.norm(attended.transpose(1, 2).flatten(2)))


class ViTPyramid(Backbone):
    """Maps "p2" to "p7" at strides 4 to 128, or some of them, from a ViT's one map.

    Coarser levels are convolved from the tokens. Finer ones unfold each token into four cells, and add the detail that
    a few narrow convolutions find in the image.

    Args:
        finest, coarsest: the numbers of the first and last level.
    """

    pretrained_part = "bottom_up"

    def __init__(self, *, bottom_up: ViT, out_channels: int = 256, finest: int = 3, coarsest: int = 7) -> None:
        super().__init__()
        middle = bottom_up.stride.bit_length() - 1
        if not 2 <= finest <= middle <= coarsest <= 7:
            raise ValueError(f"finest must be from 2 to {middle} and coarsest from {middle} to 7")
        self.bottom_up = bottom_up
        hidden = 3 * out_channels
        widths = DETAIL_CHANNELS[:middle] if finest < middle else ()
        self.mix = conv_block(bottom_up.channels, hidden, 1)
        self.middle = conv_block(hidden, out_channels, 1)
        self.coarser = nn.ModuleList(conv_block(out_channels, out_channels, 3, 2) for _ in range(middle, coarsest))
        self.detail = nn.ModuleList(conv_block(a, b, 3, 2) for a, b in pairwise(widths))
        self.finer = nn.ModuleList(
            _Finer(hidden if level == middle - 1 else out_channels, widths[level], out_channels, 3 if level > 2 else 1)
            for level in range(middle - 1, finest - 1, -1)
        )
        self._out_feature_strides = {f"p{level}": 2**level for level in range(finest, coarsest + 1)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, out_channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.mix(self.bottom_up(images))
        maps, details = [self.middle(x)], [images]
        for block in self.coarser:
            maps.append(block(maps[-1]))
        for block in self.detail:
            details.append(block(details[-1]))
        for step in self.finer:
            x = step(x, details.pop())
            maps.insert(0, x)
        return dict(zip(self._out_features, maps, strict=True))


class _Finer(nn.Module):
    """From one level to the next finer one."""

    def __init__(self, in_channels: int, detail_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.unfold = nn.Conv2d(in_channels, 4 * out_channels, 1)
        self.lateral = nn.Conv2d(detail_channels, out_channels, 1, bias=False)
        self.output = conv_block(out_channels, out_channels, kernel_size)

    def forward(self, coarse: Tensor, detail: Tensor) -> Tensor:
        return self.output(self.lateral(detail) + F.pixel_shuffle(self.unfold(coarse), 2))
