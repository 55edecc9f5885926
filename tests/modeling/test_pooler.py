import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_boxes

from guided_atss.modeling import Pooler


@given(st.integers(0, 999), st.sampled_from([(32, 32), (96, 640), (480, 352)]), st.sampled_from([7, 14]))
def test_values_and_gradients_equal_detectron2s(seed, size, bins):
    torch.manual_seed(seed)
    strides, (height, width) = (4, 8, 16, 32), size
    maps = [torch.randn(3, 2, height // s, width // s, requires_grad=True) for s in strides]
    awkward = torch.tensor([[0, 0, width, height], [0, 5, width, 6], [9, 9, 9, 9], [-40, -40, 20, 20.0]])
    boxes = [Boxes(random_boxes(9, *size)), Boxes(torch.zeros(0, 4)), Boxes(torch.cat([awkward, awkward + 30.3]))]
    results = []
    for kind in Pooler, ROIPooler:
        pooled = kind(bins, [1 / s for s in strides], 0, "ROIAlignV2")(maps, boxes)
        results.append([pooled, *torch.autograd.grad(pooled.square().sum(), maps)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
