"""timm's networks as Detectron2 backbones."""

from itertools import pairwise
from typing import Any

from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ...ops.packed_conv import ACTIVATIONS, PackedConv2d, can_pack
from ...utils.errors import did_you_mean

# In these, a norm or an activation that is declared after a convolution is the only reader of its output.
MOBILE_MODULES = {
    "timm.layers.conv_bn_act",
    "timm.models._efficientnet_blocks",
    "timm.models.efficientnet",
    "timm.models.mobilenetv3",
}


class TimmBackbone(Backbone):
    """A network of timm with random weights. Its maps are named as a ResNet's: "res3" at stride 8, "res4" at 16.

    A checkpoint may be untrusted, so no argument reaches timm that could make it read a file or the network.

    Args:
        name: an architecture, such as "convnext_tiny". Its weights come from ``train.init_checkpoint=timm/NAME``.
        fixed_stats: batch norms keep their statistics in training. Set false to train from scratch.
        train_depthwise: set false to keep the depthwise convolutions' weights, whose gradients are slow on a CPU.
        drop_path_rate: of stochastic depth, where the architecture has it.
        strict_img_size: set false for Swin, which otherwise takes one image size only.
    """

    def __init__(
        self,
        *,
        name: str,
        fixed_stats: bool = True,
        train_depthwise: bool = True,
        drop_path_rate: float | None = None,
        strict_img_size: bool | None = None,
    ) -> None:
        import timm  # slow to import, and needed only here

        super().__init__()
        if name not in (known := timm.list_models()):
            raise ValueError(
                f"name must be an architecture of timm, with no source, path or tag of weights, not {name!r}."
                f"{did_you_mean(str(name), known)}"
            )
        self.network = timm.create_model(
            name, pretrained=False, features_only=True, drop_path_rate=drop_path_rate, strict_img_size=strict_img_size
        )
        for module in self.network.modules():
            if not train_depthwise and isinstance(module, nn.Conv2d) and module.groups == module.in_channels:
                module.weight.requires_grad_(False)
        self.timm_name, self.fixed_stats = name, fixed_stats
        self.channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        maps: Any = self.network.feature_info
        strides, channels = maps.reduction(), maps.channels()
        if len(set(strides)) < 2:
            raise ValueError(
                f"{name} has maps at stride {strides[0]} only, as a plain ViT has, and TimmBackbone needs a pyramid. "
                "Choose a network with strides 8, 16 and 32, such as convnext_tiny"
            )
        self._names = [f"res{stride.bit_length() - 1}" for stride in strides]  # of equal strides, the last counts
        self._out_feature_strides = dict(zip(self._names, strides, strict=True))
        self._out_feature_channels = dict(zip(self._names, channels, strict=True))
        self._out_features = list(self._out_feature_strides)
        self._tensor_names = set(self.network.state_dict())
        self.train()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = [level.permute(0, 3, 1, 2) if self.channels_last else level for level in self.network(images)]
        return dict(zip(self._names, maps, strict=True))

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for module in self.modules():
            if self.fixed_stats and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def fold_norms(self) -> None:
        """For inference only: in the mobile networks, each batch norm becomes part of the convolution before it."""
        for block in self._mobile_blocks():
            for (conv_name, conv), (norm_name, norm) in pairwise(list(block.named_children())):
                if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                    setattr(block, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(block, norm_name, getattr(norm, "act", nn.Identity()))  # timm's norms hold the activation

    def pack_convolutions(self) -> None:
        """For inference on a CPU, after ``fold_norms``. It matters where there is little arithmetic."""
        for block in self._mobile_blocks():
            layers: list[tuple[str, Any]] = [
                (name, layer) for name, layer in block.named_children() if type(layer) is not nn.Identity
            ]
            layers.append(("", None))
            for (name, conv), (next_name, after) in pairwise(layers):
                if can_pack(conv) and type(after) in ACTIVATIONS:
                    setattr(block, name, PackedConv2d(conv, after))
                    setattr(block, next_name, nn.Identity())
                elif can_pack(conv):
                    setattr(block, name, PackedConv2d(conv, nn.Identity()))

    def _mobile_blocks(self) -> list[nn.Module]:
        return [module for module in self.network.modules() if type(module).__module__ in MOBILE_MODULES]

    def rename_from_timm(self, name: str) -> str | None:
        """Our name for a tensor of timm's classifier, whose feature extractors flatten, wrap or drop its modules."""
        spellings = name.replace(".", "_", 1), f"model.{name}", f"body.{name}", name
        return next((f"network.{spelling}" for spelling in spellings if spelling in self._tensor_names), None)
