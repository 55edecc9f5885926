"""Our models against MMDetection's recorded answers. See docs/exactness.md."""

import pytest
import torch
from parity import peer_cases as cases
from parity.peer_errors import Comparison, as_input, compared

from guided_atss.engine.solver import WARMUP_START
from guided_atss.interop.mmdet.names import our_name

TOLERANCE = 1e-4
GUIDED = [name for name in cases.PAIRS if name.startswith("ga_")]
SAME_RECIPE = [name for name in cases.PAIRS if "fcos" not in name]


def beyond_tolerance(errors):
    return {key: error for key, error in errors.items() if not error <= TOLERANCE}


@pytest.mark.parametrize("name,batch", [(name, batch) for name, pair in cases.PAIRS.items() for batch in pair.batches])
def test_targets_losses_and_gradients(name, batch):
    unequal, losses, gradients = compared(name).training_errors(batch)
    assert not any(unequal.values()), unequal
    assert not beyond_tolerance(losses)
    assert not beyond_tolerance(gradients)


@pytest.mark.parametrize("name", cases.PAIRS)
def test_detections_and_proposals(name):
    errors = compared(name).inference_errors()
    assert errors.pop("pixels") <= 0.01
    assert not beyond_tolerance(errors)


@pytest.mark.parametrize("name", cases.PAIRS)
def test_the_same_tensors_learn(name):
    model, trained = compared(name).model, compared(name).about["trained"]
    ours = {key for key, parameter in model.named_parameters() if parameter.requires_grad}
    assert ours == {our_name(key, model) for key in trained}


@pytest.mark.parametrize("name", SAME_RECIPE)
def test_the_same_solver(name):
    cfg, theirs = compared(name).cfg, compared(name).about["settings"]
    solver, (warmup, steps) = theirs["optim_wrapper"], theirs["param_scheduler"]
    ours = {key: cfg.optimizer[key] for key in ("lr", "momentum", "weight_decay")}
    assert ours | {"type": cfg.optimizer._target_.__name__} == solver["optimizer"]
    assert cfg.train.clip_norm == solver.get("clip_grad", {}).get("max_norm")
    assert (WARMUP_START, cfg.train.warmup_iters) == (warmup["start_factor"], warmup["end"])
    assert cfg.lr_multiplier.milestones == [*steps["milestones"], theirs["train_cfg"]["max_epochs"]]
    assert list(cfg.lr_multiplier["values"]) == pytest.approx([steps["gamma"] ** power for power in range(3)])
    assert cfg.train.epochs == theirs["train_cfg"]["max_epochs"]


@pytest.mark.parametrize("name", GUIDED)
def test_the_location_filter_takes_part(name):
    model = compared(name).model.eval()
    with torch.no_grad():
        (result,) = model([as_input(cases.seeded_image(*cases.PAIRS[name].photo), model)], guidance=True)
    assert 0.02 < torch.cat([level.kept.flatten() for level in result["guidance"]]).float().mean() < 0.98


def test_a_small_fault_would_show():
    comparison = Comparison(cases.REFERENCE / "ga_rpn.npz")
    comparison.model.proposal_generator.guide.shape.beta = 0.201
    _, losses, gradients = comparison.training_errors("small")
    assert set(beyond_tolerance(losses)) == {"loss_rpn_shape"}
    assert "bbox_head.conv_shape.weight" in beyond_tolerance(gradients)
