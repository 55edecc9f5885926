"""Rules for the package as a whole. Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import importlib.util
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports():
    """For each of our modules, those of ours that it imports, also inside functions or only for typing."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("guided_atss/**/*.py")}
    found = {}
    for module, path in paths.items():
        package, names = module.rpartition(".")[0], set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for name in (f"{base}.{alias.name}" for alias in node.names):
                    candidates = name, f"{name}.__init__", base, f"{base}.__init__"
                    names.add(next((own for own in candidates if own in paths), None))
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names} & paths.keys()
        found[module] = names - {None}
    return found


def test_no_package_imports_one_above_it():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    order = ["__main__", "__init__", *re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)]
    upward = [
        f"{module} imports {other}"
        for module, others in imports().items()
        for other in others
        if order.index(other.split(".")[1]) < order.index(module.split(".")[1])
    ]
    assert not upward


def test_every_package_is_installed():
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("guided_atss/**/__init__.py")}
    assert packages <= set((ROOT / "setup.cfg").read_text().split())


def test_only_commands_change_the_allocator():
    """Its settings would outlive a ``Predictor`` or a ``Trainer`` in the user's program."""
    paths = [
        path for path in ROOT.glob("guided_atss/**/*.py") if re.search("keep_freed_memory|mallopt", path.read_text())
    ]
    assert {path.name for path in paths if path.parent.name != "commands"} == {"allocator.py", "cli.py"}


def test_every_dependency_has_a_lower_bound():
    tool = runpy.run_path(str(ROOT / "tools/lowest_bounds.py"))
    pinned = dict(line.partition(";")[0].strip().split("==") for line in tool["pip_requirements"]())
    assert int(pinned["hotcoco"].partition(".")[0]) >= 1  # 0.5 scores perfect boxes at 20.8
    assert not any(">" in line for line in tool["conda_environment"]())
