"""Users' own trainers and networks. Their code is imported only where they name it, and never for a model."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType

from nnunet_gmln.errors import InputError

VARIABLE = "NNUNET_GMLN_MODULES"

_loaded: dict[str, ModuleType] = {}


def load_modules(names: Iterable[str | PathLike[str]] = ()) -> list[ModuleType]:
    """Imports these Python files or modules, and those that the variable lists. Returns all loaded so far."""
    for name in filter(None, [*os.environ.get(VARIABLE, "").split(os.pathsep), *map(str, names)]):
        name = str(Path(name).expanduser().resolve()) if name.endswith(".py") else name
        if name not in _loaded:
            _loaded[name] = _imported(name)
    return list(_loaded.values())


def for_children() -> dict[str, str]:
    """The variable that gives another process the same modules."""
    return {VARIABLE: os.pathsep.join(_loaded)} if load_modules() else {}


def _imported(name: str) -> ModuleType:
    file = Path(name) if name.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"The module {file} does not exist.")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)  # its neighbours can then be imported too, also by worker processes
    try:
        module = import_module(file.stem if file else name)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The module {name} cannot be imported. {type(error).__name__}: {error}") from None
    if file and Path(module.__file__ or "").resolve() != file:
        raise InputError(f"Another module is called {file.stem} too. Rename {file}.")
    return module
