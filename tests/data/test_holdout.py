"""Scores that do not flatter: a photo keeps its side, near-duplicates share one, and a model remembers its photos."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from label_files import HEIGHT, WIDTH, write, yolo_text
from PIL import Image, ImageEnhance, ImageOps
from tiny import ATSS, shrinking

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.config.settings import DataSettings
from guided_atss.data import fingerprints
from guided_atss.data.check import check_dataset
from guided_atss.data.dataset import load_dataset
from guided_atss.data.holdout import labels_digest
from guided_atss.engine.training_data import TrainingData
from guided_atss.inference.runner import InferenceRunner
from guided_atss.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("blank_charts")

BOX = ("cat", 8, 8, 40, 32)


def scene(seed, frame=0):
    """A smooth random picture. From frame to frame, the camera moves by a hundredth and the noise changes."""
    colours = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    view = frame / 8, 0, 10 + frame / 8, 9
    pixels = np.asarray(Image.fromarray(colours).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC, view))
    noise = np.random.default_rng([seed, frame]).normal(0, 3, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def add(folder, name, picture, boxes=(BOX,)):
    write(folder / f"{name}.txt", yolo_text(boxes))
    picture.save(folder / f"{name}.png")


def add_scenes(folder, seeds):
    for seed in seeds:
        add(folder, f"{seed:03}", scene(seed))
    return folder


def stems(records):
    return {Path(record["file_name"]).stem for record in records}


def sides(folder):
    return [stems(side) for side in load_dataset(folder).training_splits()]


def test_adding_and_removing_photos_moves_no_other_scene(tmp_path):
    generator, side_of, touched = random.Random(0), {}, set()
    add_scenes(tmp_path, range(80))
    for step in range(30):
        train, val = sides(tmp_path)
        assert not {name[:3] for name in train} & {name[:3] for name in val}
        for name in train | val:
            assert name[:3] in touched or side_of.setdefault(name, name in val) == (name in val)
        side_of = {name: name in val for name in train | val}

        gone, repeated = generator.sample(sorted(train | val), 2)
        touched = {gone[:3], repeated[:3]}
        (tmp_path / f"{gone}.png").unlink()
        add(tmp_path, f"{repeated[:3]}_{step}", scene(int(repeated[:3]), frame=1))
        add_scenes(tmp_path, [100 + step])
    assert 0.03 < len(val) / len(train | val) < 0.25


def test_the_frames_of_a_clip_share_a_side_whatever_their_names(tmp_path):
    numbers = random.Random(0).sample(range(200), 200)
    for index, number in enumerate(numbers):
        add(tmp_path, str(number), scene(index // 10, index % 10), [("cat", 8 + index % 10, 8, 40, 32)])
    train, val = ({numbers.index(int(name)) // 10 for name in side} for side in sides(tmp_path))
    assert not train & val and 1 <= len(val) <= 6


def test_numbered_frames_share_a_side_though_more_moves_between_them(tmp_path):
    for clip in range(20):
        for frame in range(4):
            add(tmp_path, f"{clip:03}_{30 * frame}", scene(clip, 4 * frame))
    dataset = load_dataset(tmp_path)
    assert len(set(fingerprints.group_scenes(dataset.fingerprints(dataset.split())))) > 40  # by their looks alone
    train, val = ({name[:3] for name in side} for side in sides(tmp_path))
    assert not train & val


@pytest.mark.parametrize(
    "change",
    [
        lambda picture: picture.resize((3 * WIDTH, 3 * HEIGHT)),
        lambda picture: ImageEnhance.Brightness(picture).enhance(0.6),
        lambda picture: picture.crop((1, 1, WIDTH, HEIGHT)),
        lambda picture: picture.convert("L"),
        ImageOps.mirror,
    ],
)
def test_check_finds_near_duplicates_across_named_splits(tmp_path, change):
    add_scenes(tmp_path / "train", range(10))
    add(add_scenes(tmp_path / "val", range(10, 15)), "copy", change(scene(3)))
    problems = check_dataset(load_dataset(tmp_path), short_side=48, max_size=64).problems
    found = [problem.message for problem in problems if problem.kind.name == "DUPLICATE"]
    assert found == [f"{tmp_path}/val/copy.png: a near-duplicate of {tmp_path}/train/003.png in train"]


def test_copies_of_training_images_validate_only_on_request(tmp_path, caplog):
    add_scenes(tmp_path / "train", range(30))
    add(tmp_path / "val", "copy", scene(3).resize((2 * WIDTH, 2 * HEIGHT)))
    train, val = sides(tmp_path)
    assert len(train | val) == 30 and "copy" not in val

    add_scenes(tmp_path / "val", [50])
    assert sides(tmp_path) == [train | val, {"050"}]
    assert stems(load_dataset(tmp_path).training_splits(val="val")[1]) == {"050", "copy"}

    data = TrainingData.load(DataSettings(str(tmp_path)), False)
    swapped = TrainingData.load(DataSettings(str(tmp_path), train_split="val", val_split="train"), False)
    swapped.follow(data.state_dict(), resume=False)
    assert "trained on 30 of the 30 images of 'train', so its scores flatter" in caplog.text


def test_a_fixed_camera_is_parted_by_its_objects_and_a_still_clip_is_refused(tmp_path, caplog):
    for number in range(40):
        add(tmp_path / "still", str(number), scene(0).point(lambda v, n=number: v - n // 4))
        x, y = number % 8 * 6, number // 8 * 6
        picture = scene(0)
        picture.paste("white", (x, y, x + 4, y + 4))
        add(tmp_path / "trap", str(number), picture, [("cat", x, y, x + 4, y + 4)])
    assert 1 <= len(sides(tmp_path / "trap")[1]) <= 10 and "hold for that scene only" in caplog.text
    with pytest.raises(UserError, match="near-duplicates of each other"):
        sides(tmp_path / "still")


def test_the_search_in_blocks_finds_what_comparing_every_pair_finds():
    generator = np.random.default_rng(0)
    looks = generator.normal(0, 30, (4000, 64)).repeat(2, axis=0) + generator.normal(0, 6, (8000, 64))
    prints = generator.integers(256, size=(8000, fingerprints.WIDTH), dtype=np.uint8)
    prints[:, fingerprints.APPEARANCE] = looks.clip(-127, 127).astype(np.int8).view(np.uint8)
    assert fingerprints.group_scenes(prints).tolist() == [index // 2 * 2 for index in range(8000)]


@pytest.fixture
def scored(monkeypatch):
    """The names of the images in each scoring."""
    calls, score = [], InferenceRunner.score

    def recording(self, records, *args, **options):
        calls.append(stems(records))
        return score(self, records, *args, **options)

    monkeypatch.setattr(InferenceRunner, "score", recording)
    return calls


def train(data, output, *options):
    main(["train", ATSS, f"--data={data}", f"--output={output}", *shrinking(ATSS), "train.eval_period=0", *options])
    return output / "model_final.pth"


def test_a_run_remembers_its_photos_through_resuming_and_fine_tuning(tmp_path, scored):
    data, images = tmp_path / "data", add_scenes(tmp_path / "data/images", range(40))
    write(data / "data.yaml", "train: images\nval: images\nnames: [cat, dog]")
    trained, held = sides(data)
    first = train(data, tmp_path / "first")
    main(["eval", str(first), f"--data={data}"])
    main(["eval", str(first), f"--data={data}", "--split=val"])
    assert scored[-2:] == [held, trained | held]

    # Saved again under other names, every photo draws anew.
    for name in trained:
        add(images, f"again{name}", scene(int(name), frame=1))
        (images / f"{name}.png").unlink()
    assert sides(data)[1] - held
    main(["train", str(first.with_name("config.yaml")), "--resume", "train.max_iter=3"])
    assert Checkpoint.load(first).training["validation"] == labels_digest(
        [record for record in load_dataset(data).split("train") if stems([record]) <= held]
    )

    other = add_scenes(tmp_path / "other", range(100, 110))
    write(other / "classes.txt", "cat\ndog")
    tuned = train(other, tmp_path / "tuned", f"train.init_checkpoint={first}")
    main(["eval", str(tuned), f"--data={data}"])
    assert scored[-1] == held
    for name in held:
        (images / f"{name}.png").unlink()
    with pytest.raises(SystemExit, match="leaves nothing to score"):
        main(["eval", str(tuned), f"--data={data}"])
    with pytest.raises(SystemExit, match="were trained on before"):
        train(data, tmp_path / "third", f"train.init_checkpoint={tuned}")


# What the released version drew from scenes 0 to 39, and stored.
RELEASED_HELD = {"002", "016", "024", "026"}
RELEASED_STATE = {"validation": "3bdd89f47dea2d31a24fb21b3568af2d6e4ff02072114f60b4fe66624ed4a2ae"}


@pytest.mark.parametrize("change", ["none", "photo added", "label corrected", "photos removed"])
def test_a_run_of_the_released_version_keeps_its_split(tmp_path, change):
    add_scenes(tmp_path, range(40))
    if change == "photo added":
        add_scenes(tmp_path, [77])
    elif change == "label corrected":
        write(tmp_path / f"{min(RELEASED_HELD)}.txt", "0 .5 .5 .5 .5")
    elif change == "photos removed":
        for name in "001", "003":
            (tmp_path / f"{name}.png").unlink()
    data, again = (TrainingData.load(DataSettings(str(tmp_path)), False) for _ in range(2))
    state = RELEASED_STATE | {"recipe": {"number of training images": 36}}
    if change == "photos removed":
        with pytest.raises(UserError, match="does not record which it trained on"):
            data.follow(state, resume=True)
        return
    assert data.follow(state, resume=True) and again.follow(data.state_dict(), resume=True)
    assert stems(data.val) - {"077"} == RELEASED_HELD and stems(again.val) == stems(data.val)


def test_a_checkpoint_of_the_released_version_is_scored_on_its_split(tmp_path, scored):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/default.zip", tmp_path)
    checkpoint = Checkpoint.load(path := tmp_path / "model_final.pth")
    checkpoint.training |= RELEASED_STATE
    checkpoint.save(path)
    write(add_scenes(tmp_path / "data", range(40)) / "classes.txt", "\n".join(checkpoint.spec.classes))
    main(["eval", str(path), f"--data={tmp_path / 'data'}"])
    assert scored == [RELEASED_HELD]


def test_yolo_polygons_train_masks_and_a_repeated_object_counts_once(tmp_path):
    data = add_scenes(tmp_path / "data", range(4))
    for path in data.glob("*.txt"):
        write(path, "0 .1 .1 .8 .2 .7 .9\n" * 2)
    config = "guided_anchoring/ga_mask_rcnn_R_50_FPN_1x"
    main(["train", config, f"--data={data}", f"--output={tmp_path / 'run'}", *shrinking(config), "train.max_iter=1"])
    assert "segm" in json.loads((tmp_path / "run/scores.json").read_text())
    loaded = TrainingData.load(DataSettings(str(data)), False)
    assert {len(record["annotations"]) for record in loaded.train + loaded.val} == {1}
