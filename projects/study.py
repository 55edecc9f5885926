#!/usr/bin/env python
"""Run a paper's table on any data set, over seeds, and write it beside the published figures.

Finished runs are kept and unfinished ones resumed, so the same command can be given again. See projects/README.md.
"""

import argparse
import hashlib
import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from omegaconf import DictConfig
from study_claims import HEADER, Claim
from study_readme import write_section
from study_recipes import RECIPES, scale_geometry, with_recipe
from study_runs import find_run, is_study_file
from study_table import Results, markdown, write_table

from guided_atss import UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.commands.evaluate import evaluate
from guided_atss.commands.proposals import save_proposals
from guided_atss.commands.train import train
from guided_atss.config.overrides import apply_overrides, literal
from guided_atss.config.settings import DataSettings, read_settings
from guided_atss.engine.run_folder import RunFolder
from guided_atss.utils.allocator import keep_freed_memory
from guided_atss.utils.console import logger, show_messages
from guided_atss.utils.errors import did_you_mean, exit_on_user_error
from guided_atss.utils.outputs import OutputFolder


@dataclass
class Row:
    name: str
    config: str  # a shipped name, or a path from the study's file
    overrides: list[str] = field(default_factory=list)
    published: float | None = None
    recipe: str | None = None  # in place of the command's
    matched: bool = True  # false is short for the recipe "own"
    rescore: list[str] | None = None  # overrides that need no new training; such a row is also timed
    proposals_from: str | None = None  # the row whose proposals Fast R-CNN trains on
    weights_from: str | None = None  # the row to fine-tune


class Study:
    def __init__(self, path: Path, args: argparse.Namespace) -> None:
        self.path, self.args = path, args
        self._folders: dict[tuple[str, int], RunFolder] = {}
        try:
            content = yaml.safe_load(path.read_bytes())
            self.content = {"title": str(content["title"]), "metrics": list(content["metrics"])} | content
            self.rows = {row["name"]: Row(**row) for row in content["rows"]}
            self.claims = [Claim(**claim) for claim in content.get("claims", [])]
        except (yaml.YAMLError, KeyError, TypeError) as error:
            raise UserError(f"{path}: needs a title, metrics and rows, as in projects/README.md ({error}).") from None
        named = [name for claim in self.claims for name in (claim.row, claim.over)]
        named += [name for row in self.rows.values() for name in (row.proposals_from, row.weights_from) if name]
        for name in (name for name in named if name not in self.rows):
            raise UserError(f"{path}: has no row '{name}'.{did_you_mean(str(name), self.rows)}")
        for recipe in {row.recipe for row in self.rows.values()} - {None, *RECIPES}:
            raise UserError(f"{path}: there is no recipe '{recipe}'. Choose from {', '.join(RECIPES)}.")
        self.readme = path.resolve().parents[1] / "README.md"

    def run(self, seed: int) -> None:
        for row in self.rows.values():
            if self.args.only is None or row.name in self.args.only:
                self._scored(row, seed)

    def results(self) -> Results:
        results: Results = {}
        for name, row in self.rows.items():
            files = [self._scores_file(row, seed) for seed in self.args.seeds]
            results[name] = [json.loads(file.read_text()) for file in files if file.exists()]
        return results

    def tabulate(self) -> str:
        """With --readme, a table that has all its rows also takes the place of the README's."""
        results, name, title = self.results(), self.path.stem, self.content["title"]
        with OutputFolder(self.args.output, is_study_file) as output, output.writing() as scratch:
            table = write_table(self.content, results, scratch / name)
        if self.args.readme and all(results.values()):
            shutil.copyfile(self.args.output / f"{name}.png", self.readme.with_name(f"{name}.png"))
            write_section(self.readme, name, f"### {title}\n\n{method(self.args)}\n\n{table}\n\n![{title}]({name}.png)")
        return f"{title}\n{table}"

    def judged_claims(self) -> list[list[str]]:
        results = self.results()
        return [claim.judged(self.content, results) for claim in self.claims]

    def runs(self) -> set[Path]:
        return {self._folder(row, seed).path for row in self.rows.values() for seed in self.args.seeds}

    def config(self, row: Row, seed: int) -> DictConfig:
        local = self.path.parent / row.config
        cfg = load_config(local if local.is_file() else row.config)
        recipe = (row.recipe or self.args.recipe) if row.matched else "own"
        cfg = with_recipe(cfg, recipe)
        if self.args.size:
            apply_overrides(cfg, [f"data.size={self.args.size}"])
        if self.args.epochs:  # fine-tuning stays a quarter as long as training
            cfg.train.update(epochs=self.args.epochs / (4 if row.weights_from else 1), min_iter=0)
        own = [
            f"data.source={self.args.data}",
            f"train.seed={seed}",
        ]
        apply_overrides(cfg, [*own, "train.eval_period=0", *self.args.overrides, *row.overrides])
        if recipe == "scaled":
            scale_geometry(cfg)
        if row.weights_from:
            cfg.train.init_checkpoint = literal(str(self._folder(self.rows[row.weights_from], seed).final))
        if row.proposals_from:
            cfg.data.proposals = literal(str(self._folder(self.rows[row.proposals_from], seed).path / "proposals"))
        return cfg

    def _folder(self, row: Row, seed: int) -> RunFolder:
        if (row.name, seed) not in self._folders:
            cfg, runs = self.config(row, seed), self.args.output / "runs"
            self._folders[row.name, seed] = RunFolder(find_run(runs, Path(row.config).stem, cfg))
        return self._folders[row.name, seed]

    def _scores_file(self, row: Row, seed: int) -> Path:
        folder = self._folder(row, seed)
        return folder.scores if row.rescore is None else folder.path / f"rescored{_digest(row.rescore)}.json"

    def _scored(self, row: Row, seed: int) -> None:
        if self._scores_file(row, seed).exists():
            return
        cfg, folder = self._trained(row, seed)
        if not self._scores_file(row, seed).exists():
            checkpoint, data = Checkpoint.load(folder.final), read_settings(DataSettings, cfg)
            checkpoint.spec = checkpoint.spec.overridden(row.rescore or [])
            started = time.perf_counter()
            scores = evaluate(checkpoint, data, device=cfg.train.device, precision=cfg.train.precision)
            scores["time"] = {"seconds": time.perf_counter() - started}
            with folder:
                folder.write_text(self._scores_file(row, seed).name, json.dumps(scores))

    def _trained(self, row: Row, seed: int) -> tuple[DictConfig, RunFolder]:
        cfg, folder = self.config(row, seed), self._folder(row, seed)
        cfg.train.output_dir = literal(str(folder.path))
        if row.weights_from:
            self._trained(self.rows[row.weights_from], seed)
        if row.proposals_from:
            self._proposals(self.rows[row.proposals_from], seed)
        if not (folder.final.exists() and folder.scores.exists()):
            logger.info(f"== {row.name}, seed {seed}")
            train(cfg, resume=folder.holds_run)
        return cfg, folder

    def _proposals(self, row: Row, seed: int) -> None:
        cfg, folder = self._trained(row, seed)
        done = folder.path / "proposals"
        if not done.exists():
            data, partial = read_settings(DataSettings, cfg), folder.path / "proposals.partial"
            data.val_split = None  # every split
            save_proposals(Checkpoint.load(folder.final), data, partial, cfg.train.device, cfg.train.precision)
            partial.rename(done)


def _digest(changes: list[str]) -> str:
    return "-" + hashlib.sha256("\n".join(changes).encode()).hexdigest()[:8] if changes else ""


def method(args: argparse.Namespace) -> str:
    """One sentence on how the runs were made."""
    options = [f"--{name} {value:g}" for name in ("size", "epochs") if (value := getattr(args, name))] + args.overrides
    changes = f", with `{' '.join(options)}`" if options else ""
    return f"On `{Path(args.data).name}`, under the [{args.recipe} recipe](../README.md#recipes){changes}."


def write_claims(studies: list[Study], args: argparse.Namespace) -> None:
    """A table for each project, of the claims of its given studies."""
    for readme in dict.fromkeys(study.readme for study in studies):
        if lines := [line for study in studies if study.readme == readme for line in study.judged_claims()]:
            table = markdown([HEADER, *lines])
            print(f"{table}\n")
            if args.readme:
                write_section(readme, "claims", f"{method(args)}\n\n{table}")


def claim_output(args: argparse.Namespace, tables: list[str]) -> None:
    """One folder holds one data set and one recipe, so that its tables compare.

    It is locked only while written, as is each run, so that several seeds can train at once.
    """
    path = args.output / "settings.json"
    with OutputFolder(args.output, is_study_file) as output:
        output.check([path.name, *(f"{stem}.{suffix}" for stem in tables for suffix in ("md", "png"))])
        earlier = json.loads(path.read_text()) if path.exists() and any(args.output.glob("runs/*")) else {}
        if "paper_recipe" in earlier:
            earlier["recipe"] = "own" if earlier.pop("paper_recipe") else "matched"
        args.recipe = args.recipe or earlier.get("recipe", "scaled")
        settings = {key: getattr(args, key) for key in ("data", "size", "epochs", "recipe", "overrides")}
        if not earlier:
            output.write_text(path.name, json.dumps(settings))
        elif earlier != settings:
            raise UserError(f"{args.output} holds runs with {earlier}. Give the same settings, or another --output.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", metavar="STUDY.yaml | key=value")
    parser.add_argument("--data", required=True, help="with a training and a validation split")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--size", type=int, metavar="PX")
    parser.add_argument("--epochs", type=float, metavar="N")
    parser.add_argument("--recipe", choices=RECIPES, help="default: that of the output folder's runs, or else scaled")
    parser.add_argument("--paper-recipe", dest="recipe", action="store_const", const="own", help="as --recipe own")
    parser.add_argument("--only", nargs="*", metavar="ROW", help="run these rows alone; with none, just tabulate")
    parser.add_argument("--readme", action="store_true", help="also write tables and claims in each project's README")
    args = parser.parse_intermixed_args(argv)
    args.overrides = [text for text in args.inputs if "=" in text and not Path(text).is_file()]
    studies = [Study(Path(text), args) for text in args.inputs if text not in args.overrides]
    names = [name for study in studies for name in study.rows]
    for name in set(args.only or ()) - set(names):
        raise UserError(f"No study has a row '{name}'.{did_you_mean(name, names)}")
    claim_output(args, [study.path.stem for study in studies])
    runs = set().union(*(study.runs() for study in studies))
    logger.info(f"Distinct runs: {len(runs)}, of which {sum(RunFolder(run).scores.exists() for run in runs)} are done.")
    for seed in args.seeds:  # seed by seed, so that every table stands early
        for study in studies:
            study.run(seed)
            table = study.tabulate()
            if seed == args.seeds[-1]:
                print(f"{table}\n")
    write_claims(studies, args)


if __name__ == "__main__":
    keep_freed_memory()
    show_messages()
    with exit_on_user_error():
        main()
