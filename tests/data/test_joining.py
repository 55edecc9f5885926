"""Several data sets as one."""

import json

import pytest
from label_files import PHOTOS, boxes_of, kinds, write, write_coco, write_voc
from test_holdout import add_scenes, scored, stems, train  # noqa: F401

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.data.dataset import load_dataset
from guided_atss.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("blank_charts")

OWLS = {"x": [("owl", 1, 1, 9, 9), ("dog", 20, 20, 30, 30)]}


def test_classes_join_by_name_and_splits_by_purpose(tmp_path, capsys):
    write_coco(tmp_path / "pets/train2017")
    write_coco(tmp_path / "pets/valid", {"v": PHOTOS["a"]})
    write_coco(tmp_path / "birds/training", OWLS, ["owl", "dog"])
    write_voc(tmp_path / "last/test", {"t": OWLS["x"]})
    sources = [str(tmp_path / name) for name in ("pets", "birds", "last")]
    dataset = load_dataset(sources)
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog", "owl"], [1, 2, 3])
    expected = dict(train=PHOTOS | OWLS, val={"v": PHOTOS["a"]}, test={"t": OWLS["x"]})
    assert {name: boxes_of(dataset, name) for name in dataset.splits} == expected
    for key in "image_id", "source_id":
        assert len({record[key] for record in dataset.split("train")}) == 3
    assert kinds(dataset) == ["CLASSES"] * 3 and "pets: has no class 'owl'" in dataset.problems[0].message

    main(["check", *sources, "--json", f"--sheet={tmp_path / 'sheet.jpg'}"])
    assert json.loads(capsys.readouterr().out)["splits"]["train"]["boxes_per_class"] == dict(cat=1, dog=3, owl=1)
    with pytest.raises(UserError, match=r"both label .*a\.jpg"):
        load_dataset([sources[0], tmp_path / "pets/train2017"])
    write(tmp_path / "birds/training/_annotations.coco.json", "{")
    with pytest.raises(UserError, match="not valid JSON"):
        load_dataset(sources).split("train")


def test_a_set_with_no_validation_split_gives_its_tenth(tmp_path, scored):  # noqa: F811
    first, second = tmp_path / "a, ${b}", add_scenes(tmp_path / "second", range(20, 40))
    write(add_scenes(first / "train", range(4)) / "classes.txt", "cat")
    add_scenes(first / "val", [9])
    write(second / "classes.txt", "owl")
    expected = {"009"} | stems(load_dataset(second).training_splits()[1])

    final = train(first, tmp_path / "run", f"--data={second}")
    main(["train", str(final.with_name("config.yaml")), "--resume", "train.max_iter=3"])
    main(["eval", str(final), f"--data={first}", f"--data={second}"])
    assert Checkpoint.load(final).spec.classes == ["cat", "owl"] and scored[-1] == expected
    with pytest.raises(SystemExit, match="inside the data folder"):
        train(first, second / "run", f"--data={second}")
