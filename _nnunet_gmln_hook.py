"""Makes nnU-Net's search for a trainer find those of nnunet-gmln.

Every interpreter of the environment runs this at start-up, so it imports nothing until nnU-Net's
search module is loaded, and then answers for our own trainers and for those in modules that the user has named.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than the whole hook
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

TRAINER_PREFIXES = ("nnUNetTrainerGMLN", "nnUNetTrainerHMNet", "nnUNetTrainerFastUNet", "nnUNetTrainerStock")

_SEARCH_MODULE = "nnunetv2.utilities.find_class_by_name"
_SEARCH_FUNCTION = "recursive_find_python_class"
_TRAINER_PACKAGE = "nnunetv2.training.nnUNetTrainer"


def install() -> None:
    """Extends the search now or when nnU-Net loads it. Calling it again changes nothing."""
    if any(isinstance(finder, _SearchWatcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _SearchWatcher())
    if _SEARCH_MODULE in sys.modules:
        _extend_search(sys.modules[_SEARCH_MODULE])


def _extend_search(search_module: "ModuleType") -> None:
    from functools import wraps
    from importlib import import_module

    stock_search = getattr(search_module, _SEARCH_FUNCTION, None)
    if stock_search is None:  # an nnU-Net that we do not know keeps working without us
        return

    @wraps(stock_search)
    def search(
        folder: str, class_name: str, current_module: "str | None", *args: "Any", **kwargs: "Any"
    ) -> "Any":
        has_modules = os.environ.get("NNUNET_GMLN_MODULES") or "nnunet_gmln.user_modules" in sys.modules
        if current_module == _TRAINER_PACKAGE and (has_modules or class_name.startswith(TRAINER_PREFIXES)):
            trainer = import_module("nnunet_gmln.trainers").find_trainer(class_name)
            if trainer is not None:
                return trainer
        return stock_search(folder, class_name, current_module, *args, **kwargs)

    # Modules that imported the function by name hold their own reference to it.
    for name, module in tuple(sys.modules.items()):
        if name.startswith("nnunetv2.") and getattr(module, _SEARCH_FUNCTION, None) is stock_search:
            setattr(module, _SEARCH_FUNCTION, search)


class _SearchWatcher:
    """An import finder that lets the search module load as usual, then extends it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != _SEARCH_MODULE:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_extend(module: "ModuleType") -> None:
            load(module)
            _extend_search(module)

        spec.loader.exec_module = load_and_extend  # type: ignore[method-assign]
        return spec
