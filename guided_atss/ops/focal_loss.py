"""The focal loss (Lin et al., ICCV 2017)."""

import torch
from torch import Tensor
from torch.nn import functional as F


def focal_loss(logits: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """Per element, for boolean targets; that spares half the passes over memory that torchvision's version makes."""
    error = torch.where(targets, -logits, logits)  # the logit of being wrong
    return torch.where(targets, alpha, 1 - alpha) * error.sigmoid().pow(gamma) * F.softplus(error)
