"""Imports a file as the module of its package that it is, or else as a script beside its neighbours."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

INIT = "__init__.py"
SOURCE_FOLDER = "src"

log = logging.getLogger("agentserve")


def import_file(path: Path, top: Path | None = None, as_package: bool = False) -> ModuleType:
    """`path` is absolute. `top` is the folder of its outermost package, if the caller knows that.

    `as_package` says that the file's folder is a package, whatever the file imports.
    """
    given = path = path.parent.resolve() / path.name if ".." in path.parts else path
    script_name = _free_name(path.stem, path)
    if script_name in sys.modules:
        return sys.modules[script_name]
    imports = _Imports(path)
    named = top
    if top is None:
        path = imports.home_of(path)
        top, named = imports.outermost(path), imports.named(path)
    in_package = top is not None or as_package  # it cannot be run as a script
    if top is None or top != named:
        top = _enclosing(path, top or (path.parent if as_package else None))
    rival = _rival(top, path, in_package) if top else None
    if top is None or (rival and not in_package):
        search_first(path.parent, Path.cwd())
        return _execute(script_name, path)

    if in_package:
        # Its neighbours come last, or a `shop/email.py` would hide the library of that name.
        is_project = top.parent.is_relative_to(Path.cwd()) or _installed(top.name) is not None
        search_first(Path.cwd(), *([top.parent] if is_project and not rival else []))
    else:
        search_first(path.parent, Path.cwd())
    search_last(*([] if rival else [top.parent]), path.parent, given.parent)
    load_once(top)
    try:
        package = _import_package(top, path.parent, f"{top.name}_" if rival else top.name)
    except Exception as error:
        if named or path.name == INIT:
            raise
        search_first(path.parent, Path.cwd())
        try:
            module = _execute(script_name, path)  # its relative imports may have a fallback
        except ImportError:
            raise error from None
        log.warning("%s is served without its package, whose import failed: %r", path, error)
        return module
    module = package if path.name == INIT else _import_member(package, path)
    if script_name != given.stem:  # stored tasks may name its classes by this, which no search would find
        sys.modules.setdefault(script_name, module)
    return module


def search_first(*folders: Path) -> None:
    """Put the folders at the start of the Python path."""
    sys.path[:0] = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path[:2]]


def search_last(*folders: Path) -> None:
    """Put the folders at the end of the Python path, unless they are on it."""
    sys.path += [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]


def load_once(folder: Path) -> None:
    """From now on a file in the folder is one module, whether it is imported as `prices` or `shop.prices`."""
    if _ONCE not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _ONCE)
    _ONCE.add(folder)


class _Imports:
    """What a file's own import statements say of the package that it is in."""

    def __init__(self, path: Path) -> None:
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
        except (OSError, SyntaxError, ValueError):  # importing it will say so
            nodes = []
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in froms if not node.level for alias in node.names]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        self._level = max((node.level for node in froms), default=0)
        self._absolute = [name.split(".")[:2] for name in names if "." in name]

    def named(self, path: Path) -> Path | None:
        """The nearest folder around the file that an absolute import names, along with a module in it."""
        for folder in path.parents:
            members = (folder / member for package, member in self._absolute if package == folder.name)
            if any(member.is_dir() or member.with_suffix(".py").is_file() for member in members):
                return None if (folder / folder.name / INIT).is_file() else folder
        return None

    def outermost(self, path: Path) -> Path | None:
        """The outermost folder that the imports need to be a package."""
        reached = [folder for folder in path.parents[: self._level] if folder.name]
        return min(filter(None, [self.named(path), *reached]), key=lambda one: len(one.parts), default=None)

    def home_of(self, path: Path) -> Path:
        """Where a link leads, if the imports make sense only there."""
        real = path.resolve()
        if self.named(real) and not self.named(path):
            return real
        return real if self._level and _is_package(real.parent) and not _is_package(path.parent) else path


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and os.path.isfile(folder / INIT)


def _enclosing(path: Path, top: Path | None) -> Path | None:
    """Widens `top` to the packages around it."""
    here = Path.cwd()
    # A stray __init__.py does not make a package of the working folder, whose name may change with each deploy.
    inside = top is not None and here.is_relative_to(top)
    for folder in (top or path).parents:
        is_root = folder.name == SOURCE_FOLDER or (top is not None and folder.name == top.name)
        if is_root or not _is_package(folder) or (here.is_relative_to(folder) and not inside):
            break
        top = folder
    return top


def _installed(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def _rival(top: Path, path: Path, in_package: bool) -> bool:
    """Whether the package's name already stands for another module, which the file may well import."""
    name = top.name
    if "." in name:
        return True
    if name in sys.modules:
        return not _includes(getattr(sys.modules[name], "__path__", ()), top)
    nearby = PathFinder.find_spec(name, [str(path.parent), os.getcwd()])
    spec = nearby if nearby and nearby.origin else _installed(name) or nearby
    if spec is None:
        return False
    if spec.submodule_search_locations is None:  # as shop/shop.py is, to a script beside it
        return not (in_package and _includes([os.path.dirname(spec.origin or "")], path.parent))
    folders = [Path(folder) for folder in spec.submodule_search_locations]
    if _includes(folders, top) or not any(_modules_in(folder) for folder in folders):
        return False
    is_copy = (folders[0] / path.relative_to(top)).is_file() and _modules_in(folders[0]) <= _modules_in(top)
    return not (in_package and is_copy)


def _includes(folders: Iterable[str | Path], folder: Path) -> bool:
    return os.path.realpath(folder) in map(os.path.realpath, folders)


def _modules_in(folder: Path) -> set[Path]:
    return {file.relative_to(folder) for pattern in ("*.py", f"*/{INIT}") for file in folder.glob(pattern)}


def _import_package(top: Path, folder: Path, name: str) -> ModuleType:
    """The package of `folder`. The outermost is loaded from its place, whatever a search would find first."""
    name = name.replace(".", "_")
    while name in sys.modules and not _includes(getattr(sys.modules[name], "__path__", ()), top):
        name += "_"
    if name not in sys.modules:
        if (top / INIT).is_file():
            _execute(name, top / INIT)
        else:
            spec = _installed(name)  # a namespace package may have parts elsewhere
            if spec is None or not _includes(spec.submodule_search_locations or (), top):
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [str(top)]
            sys.modules[name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(".".join([name, *folder.relative_to(top).parts]))


def _import_member(package: ModuleType, path: Path) -> ModuleType:
    name = f"{package.__name__}.{path.stem}"
    if "." not in path.stem and not _is_package(path.with_suffix("")):
        return importlib.import_module(name)
    name = _free_name(f"{package.__name__}.{path.stem.replace('.', '_')}_", path)  # no import can name it
    return sys.modules.get(name) or _execute(name, path)


def _free_name(name: str, path: Path) -> str:
    """The name, unless a module that was loaded from another file has it."""
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    return name


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _ONCE.names[_place(path)] = name
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _place(file: str | Path) -> str:
    """Only the folder is resolved, since some tools make links of equal files, such as empty ones."""
    return os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))


class _OnceFinder:
    """Stands in for `PathFinder`, and gives a file's module again when it is asked for by a second name."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # by `_place`
        self._folders: tuple[str, ...] = ()

    def add(self, folder: Path) -> None:
        self._folders = (*{*self._folders, f"{folder}{os.sep}", f"{folder.resolve()}{os.sep}"},)
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if isinstance(file, str) and file.startswith(self._folders) and name != "__main__":
                self.names.setdefault(_place(file), name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and spec.origin.startswith(self._folders) and target is None:
            file = _place(spec.origin)
            first = self.names.get(file, name)
            if first != name and _place(getattr(sys.modules.get(first), "__file__", None) or "") == file:
                return ModuleSpec(name, _AliasLoader(sys.modules[first]), origin=spec.origin)
            self.names[file] = name
        return spec


class _AliasLoader(Loader):
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module  # an import returns what it finds there


_ONCE = _OnceFinder()
