"""The configs that come with the package. Nothing here loads PyTorch."""

import ast
from pathlib import Path

from ..utils.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package, and a checkout beside it.
ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, str]:
    """Each name, such as "quick/atss_R_18", with the first line of its docstring."""
    paths = sorted(path for path in ROOT.glob("*/*.py") if path.parent.name != "common")
    docstrings = {path: ast.get_docstring(ast.parse(path.read_bytes())) or "" for path in paths}
    return {f"{path.parent.name}/{path.stem}": text.partition("\n")[0] for path, text in docstrings.items()}


def config_file(name: str) -> str:
    """The path of a shipped config, such as "yacs/atss_R_50_FPN_1x.yaml", wherever the package is installed."""
    return str(find_config(name).resolve())


def find_config(name: str | Path) -> Path:
    """A path as it is, or the file of a shipped name, which may start with "configs/"."""
    shipped = str(name).removeprefix("configs/")
    for path in Path(name), ROOT / shipped, ROOT / f"{shipped}.py":
        if path.is_file():
            return path
    hint = did_you_mean(str(name), shipped_configs())
    raise UserError(f"{name}: neither a config file nor a name that `guided-atss configs` lists.{hint}")
