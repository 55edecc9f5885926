from pathlib import Path

import pytest
from detectron2.config import LazyConfig
from tiny import ATSS

from guided_atss import UserError, load_config
from guided_atss.cli import build_parser, main
from guided_atss.config.settings import DataSettings, TrainSettings, read_settings


def settings(*overrides, name=ATSS):
    cfg = load_config(name, overrides)
    return read_settings(DataSettings, cfg), read_settings(TrainSettings, cfg)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_itr=5", "Did you mean 'train.max_iter'"),
        ("model.head.num_clases=3", "Did you mean 'model.head.num_classes'"),
        ("model.assigner.topk=many", "Give a number"),
        ("model.head.centerness=2", "true or false"),
        ("model.anchor_generator.ratios=0.5,1", "a list"),
        ("train.epochs", "Write key=value"),
        ("train.max_iter=soon", "train.max_iter is 'soon'"),
        ("train.epochs=0", "at least"),
        ("train.precision=half", "Choose from auto"),
        ("data.size=100000", "from 32 to 16384"),
        ("data.batch_size=2.5", "Give int"),
        ("optimizer.lr=[", "Cannot read"),
        ("+model.coder.stds.x=1", "Cannot read"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        settings(override)


@pytest.mark.parametrize(
    "path", ["2024", "café (new)/a=b,c", "x[0]", "${oc.env:HOME}", r"C:\runs\1", "true", "a\\${b}", "???"]
)
def test_a_path_stays_as_typed(path):
    assert settings(f"train.output_dir={path}")[1].output_dir == path


def test_values_lists_and_arguments_that_the_config_leaves_out():
    overrides = ["optimizer.lr=1e-3", "model.coder.stds.2=0.5", "model.anchor_generator.ratios=[0.5,2]"]
    cfg = load_config(
        ATSS, [*overrides, "model.assigner.match_every_object=true", "train.clip_norm=None", "+note.by=me"]
    )
    assert (cfg.optimizer.lr, cfg.model.coder.stds[2], cfg.model.head.anchor_generator.ratios) == (0.001, 0.5, [0.5, 2])
    assert (cfg.model.assigner.match_every_object, cfg.train.clip_norm, cfg.note.by) == (True, None, "me")


def test_a_misspelt_class_is_named():
    with pytest.raises(UserError, match="Adamw' cannot be imported"):
        load_config(ATSS, ["optimizer._target_=torch.optim.Adamw", "optimizer.lr=1"])


def test_a_typo_in_a_config_file_is_refused(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(f"import guided_atss\nglobals().update(guided_atss.load_config('{ATSS}'))\ntrain.max_itr = 5")
    with pytest.raises(UserError, match="Did you mean 'max_iter'"):
        settings(name=path)


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'quick/atss_R_18'"):
        load_config("quick/atss_r18")


def test_the_cap_on_the_longer_side_keeps_its_proportion():
    cfg = load_config(ATSS, ["data.size=480"])
    assert (cfg.data.size, cfg.data.max_size) == (480, 800)


def test_a_piece_that_a_config_imports_does_not_spoil_saving_it(tmp_path):
    cfg = load_config(Path(__file__).parents[1] / "projects/GuidedAnchoring/rpn_location.py")
    LazyConfig.save(cfg, str(tmp_path / "config.yaml"))
    assert load_config(tmp_path / "config.yaml").model.proposal_generator.guide.location.channels == 256


@pytest.mark.parametrize(("folder", "name"), [("projects/ATSS", "fcos.py"), ("projects/ATSS/studies", "../fcos.py")])
def test_a_config_loads_by_any_relative_path(monkeypatch, folder, name):
    monkeypatch.chdir(Path(__file__).parents[1] / folder)
    assert load_config(name).model.assigner._target_.__name__ == "FCOSAssigner"


def test_an_option_and_an_override_may_not_disagree():
    with pytest.raises(SystemExit, match=r"train\.output_dir is a by an option and b by an override"):
        main(["train", "quick/default", "--output=a", "train.output_dir=b"])


def test_a_home_folder_is_expanded_where_the_shell_leaves_it():
    args = build_parser()[0].parse_args(["predict", "model.pth", "a.jpg", "--output=~/found"])
    assert args.output == Path.home() / "found"
