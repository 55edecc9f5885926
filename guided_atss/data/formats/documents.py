"""The formats whose files name their own images: LabelMe, CVAT, Label Studio, CreateML and CSV tables."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ...utils.errors import UserError
from ..problems import Kind
from ..splits import DEFAULT, SCORING, role, split_in
from . import createml, csv_table, cvat, label_studio, labelme
from .folder import Folder, home_of, shallowest, stem, suffix
from .labels import Document, Entry, Sample, Split, malformed
from .reading import head_of


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    recognises: Callable[[str], bool]  # By the start of a file's text.
    parse: Callable[[str], Document]


FORMATS = (
    Format((".xml",), cvat.recognises, cvat.parse),
    Format((".json",), labelme.recognises, labelme.parse),
    Format((".json",), label_studio.recognises, label_studio.parse),
    Format((".json",), createml.recognises, createml.parse),
    Format((".csv", ".tsv"), csv_table.recognises, csv_table.parse),
)
SUFFIXES = (".xml", ".json", ".csv", ".tsv")


def read_documents(folder: Folder, paths: list[str]) -> list[Split]:
    """The splits in whichever of the formats labels the most images."""
    files: dict[Format, list[str]] = {}
    for path in paths:
        head = head_of(path)
        if kind := next((kind for kind in FORMATS if suffix(path) in kind.suffixes and kind.recognises(head)), None):
            files.setdefault(kind, []).append(path)
    readings = [_read(folder, files[kind], kind.parse) for kind in FORMATS if kind in files]
    return max(readings, key=lambda splits: sum(len(split.records) for split in splits), default=[])


def _read(folder: Folder, paths: list[str], parse: Callable[[str], Document]) -> list[Split]:
    documents = {path: _parsed(path, parse) for path in paths}
    found = {path: _located(folder, path, document.entries) for path, document in documents.items()}
    usable = [path for path in paths if any(isinstance(image, str) for image in found[path])]
    if all(len(document.entries) < 2 for document in documents.values()):  # A file for each image, at any depth.
        chosen = paths
    else:
        several = len({role(folder.split_of(path)) for path in paths} - {None}) > 1
        homes = {path: home_of(os.path.dirname(path), folder.root, several) for path in paths}
        top = {homes[path] for path in shallowest(usable or paths, homes.__getitem__)}
        foreign = {path for path in paths if documents[path].entries and not role(folder.split_of(path))} - {*usable}
        chosen = [path for path in paths if homes[path] in top and not (usable and path in foreign)]

    names = {
        path: [_split_name(folder, path, *pair) for pair in zip(documents[path].entries, found[path], strict=True)]
        for path in chosen
    }
    present = {name for own in names.values() for name in own}
    merged = DEFAULT in present and not any(role(name) in SCORING for name in present)  # "train" beside "bus".
    splits: dict[str, Split] = {}

    def split_named(name: str, path: str) -> Split:
        name = DEFAULT if merged and role(name) not in SCORING else name
        split = splits.setdefault(name, Split(name))
        if split.files[-1:] != [path]:
            split.files.append(path)
            split.declare([(label, number) for number, label in enumerate(documents[path].classes, 1)], path)
        return split

    for path in chosen:
        if fault := documents[path].fault:
            split_named(folder.split_of(path), path).note(Kind.BAD_LABELS, fault)
        for entry, image, name in zip(documents[path].entries, found[path], names[path], strict=True):
            _add(split_named(name, path), entry, image)
    for split in splits.values():
        split.name_by_path_if_needed(folder.relative)
    return list(splits.values())


def _parsed(path: str, parse: Callable[[str], Document]) -> Document:
    try:
        with malformed(path):
            return parse(path)
    except UserError as error:
        return Document([], fault=str(error))


def _located(folder: Folder, path: str, entries: list[Entry]) -> list[str | UserError]:
    near, split = os.path.dirname(path), folder.split_of(path)
    locators = {}
    for subset in {entry.subset for entry in entries}:
        names = [entry.names[0] for entry in entries if entry.subset == subset]
        locators[subset] = folder.images.locator(names, near, subset or split)

    def image_of(entry: Entry) -> str | UserError:
        for name in entry.names[:-1]:
            with suppress(UserError):
                return locators[entry.subset](name)
        try:
            return locators[entry.subset](entry.names[-1])
        except UserError as error:
            return error

    return list(map(image_of, entries))


def _split_name(folder: Folder, path: str, entry: Entry, image: str | UserError) -> str:
    """That which the entry states, else that of its file, else that of its image's folder."""
    home = os.path.dirname(image) if isinstance(image, str) else ""
    own = os.path.dirname(path) if isinstance(image, str) and stem(image) == stem(path) else path
    names = [split_in(entry.subset), folder.split_of(own), folder.split_of(home)]
    return next((name for name in names if name != DEFAULT), DEFAULT)


def _add(split: Split, entry: Entry, image: str | UserError) -> None:
    if isinstance(image, UserError):
        return split.note(Kind.BAD_IMAGE, f"{entry.where}: {image}", entry.names[-1])
    with split.noting(Kind.BAD_LABELS, image=image), malformed(entry.where):
        sample = Sample(entry.where, image, stem(image))
        entry.fill(sample)
        for box in sample.boxes:
            if not box.corners:
                split.note(Kind.SHAPES, f"{box.where}: {box.name}", image)
        sample.boxes = [box for box in sample.boxes if box.corners]
        split.add(sample)
