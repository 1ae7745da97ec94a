"""Lists a folder tree, and what in it cannot be entered."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.names import is_volume

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|7z|rar|tar\.\w+)$", re.IGNORECASE)


@dataclass
class Tree:
    root: Path  # a folder, also if one file was asked for
    folders: dict[Path, list[Path]] = field(default_factory=dict)  # each with its visible files
    unreachable: dict[Path, str] = field(default_factory=dict)  # links and folders, each with the cause
    repeated: dict[Path, Path] = field(default_factory=dict)  # second ways into a folder, each with the first

    @property
    def archives(self) -> list[Path]:
        return [path for files in self.folders.values() for path in files if _ARCHIVE.search(path.name)]

    def images(self) -> Iterator[tuple[Path, list[Path]]]:
        for folder, files in self.folders.items():
            yield folder, [path for path in files if is_volume(path.name)]


def list_tree(root: Path) -> Tree:
    """Links are followed, each target once, and a folder's own name is preferred to a link's."""
    root = Path(os.path.abspath(root))
    if not root.exists():
        raise InputError(f"{root} does not exist.")
    if root.is_file():
        return Tree(root.parent, {root.parent: [root]})
    tree, pending = Tree(root), [root]
    seen: dict[str, Path] = {}
    links: list[Path] = []
    while pending or links:
        folder = pending.pop() if pending else links.pop(0)
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            tree.repeated[folder] = first
            continue
        try:
            children = sorted(folder / name for name in os.listdir(folder) if _is_visible(name))
        except OSError as error:
            tree.unreachable[folder] = f"cannot be listed ({error.strerror})"
            continue
        tree.folders[folder] = []
        for child in children:
            if os.path.isdir(child):
                (links if os.path.islink(child) else pending).append(child)
            elif os.path.exists(child) or re.fullmatch(r"\.[A-Za-z]{2,4}", child.suffix):
                tree.folders[folder].append(child)
            else:
                tree.unreachable[child] = "is a link that leads nowhere, or cannot be entered"
    tree.folders = dict(sorted(tree.folders.items()))
    return tree


def walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each visible folder with its image files."""
    tree = list_tree(root)
    for path, cause in tree.unreachable.items():
        if os.path.isdir(path):
            raise InputError(f"{path} {cause}.")
    return tree.images()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "lost+found")
