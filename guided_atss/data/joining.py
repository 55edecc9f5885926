"""Several data sets as one, with their classes matched by name."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..utils.errors import UserError
from .formats.labels import distinct_ids
from .problems import Kind, Problem
from .splits import SCORING, in_order, role

if TYPE_CHECKING:
    from .dataset import Dataset


def join(datasets: Mapping[str, "Dataset"]) -> "Dataset":
    """Given each set by its source: the splits train, val and test, from those that each would use for that purpose."""
    known: dict = {}
    for dataset in datasets.values():
        known |= {name: i for name, i in zip(dataset.classes, dataset.category_ids, strict=True) if name not in known}
    classes = list(known)
    splits: dict[str, list[dict]] = defaultdict(list)
    problems = _class_problems(datasets, classes)
    undivided: set[str] = set()
    owners: dict[str, str] = {}  # The source of each image.

    for source, dataset in datasets.items():
        purposes = _purposes(source, dataset)
        for name, records in dataset.with_classes(classes).splits.items():
            if name not in purposes:
                if records and not any(dataset.lies_within(*p) for u in purposes for p in ((name, u), (u, name))):
                    problems.append(Problem(Kind.UNUSED, f"{source}: the split '{name}' ({len(records):,} images)"))
                continue
            for record in records:
                if (owner := owners.setdefault(record["file_name"], source)) != source:
                    raise UserError(f"{owner} and {source} both label {record['file_name']}. Give only one of them.")
            splits[purposes[name]] += records
            if purposes[name] == "train" and "val" not in purposes.values():
                undivided.update(record["file_name"] for record in records)
        kept = (problem for problem in dataset.problems if problem.split in (None, *purposes))
        problems += [problem._replace(split=problem.split and purposes[problem.split]) for problem in kept]

    image_ids = {image: number for number, image in enumerate(owners, 1)}
    for name, records in splits.items():
        together = [r for other in splits for r in splits[other] if other == name or r["file_name"] in undivided]
        distinct = len({record["source_id"] for record in together}) == len(together)
        splits[name] = [
            r | dict(image_id=image_ids[r["file_name"]], source_id=r["source_id"] if distinct else r["file_name"])
            for r in records
        ]
    ordered = {name: splits[name] for name in in_order(list(splits))}
    return replace(
        dataset,
        classes=classes,
        category_ids=distinct_ids(classes, known),
        splits=ordered,
        problems=problems,
        registered=False,
        undivided=frozenset(undivided),
    )


def _purposes(source: str, dataset: "Dataset") -> dict[str, str]:
    """The joined split that each of a set's splits goes to."""
    purposes = {name: str(role(name)) for name in dataset.splits if role(name) in SCORING}
    if len(purposes) == len(dataset.splits):
        return purposes
    try:
        names = dataset.training_split_names()
    except UserError as error:
        raise UserError(f"{source}: {error} Give its file or folder as --data.") from None
    tests = {name: "test" for name in purposes if role(name) == "test" and name not in names}
    return dict(zip(names, ("train", "val"), strict=False)) | tests


def _class_problems(datasets: Mapping[str, "Dataset"], classes: list[str]) -> list[Problem]:
    lacking = {source: [n for n in classes if n not in dataset.classes] for source, dataset in datasets.items()}
    return [
        Problem(Kind.CLASSES, f"{source}: has no class {', '.join(map(repr, names))}; any in its images is background")
        for source, names in lacking.items()
        if names
    ]
