"""The places that a pickled model's classes may come from. Nothing else is imported."""

import ast
import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from torch import nn

from harness.checkpoint.rebuild.refusal import USE_A_FACTORY, CannotRebuild
from harness.checkpoint.rebuild.side_effects import contained_side_effects
from harness.checkpoint.rebuild.vetting import objection, top_package
from harness.errors import BadInput
from harness.files import StrPath
from harness.imports import found_in, put_first

# The parts of each library that hold layers and models. Other parts train, download and install.
LIBRARY_PARTS = (
    "torch.nn.modules",
    "torchvision.models",
    "torchvision.ops",
    "torchvision.transforms",
    "timm.layers",
    "timm.models",
    "ultralytics.nn.modules",
    "ultralytics.nn.tasks",
)
_LIBRARIES = set(map(top_package, LIBRARY_PARTS))
# What has moved since older versions pickled it. Ultralytics' own loader renames the same classes.
_MOVED = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
}


class Code:
    """The installed libraries, and the folder of --code. Use it inside `temporary_imports`."""

    def __init__(self, folder: StrPath | None) -> None:
        self.folder = Path(folder).resolve() if folder is not None else None
        self._classes: dict[str, type[nn.Module]] = {}
        if self.folder:
            if not self.folder.is_dir():
                raise BadInput(f"{folder}: expected a folder of code in --code, found none.")
            put_first(str(self.folder), over_installed=True)

    def module_class(self, name: str) -> type[nn.Module]:
        """Import and vet the class that a pickle names, such as models.yolo.Detect."""
        if name not in self._classes:
            self._classes[name] = self._vetted(_MOVED.get(name, name))
        return self._classes[name]

    @property
    def origins(self) -> list[str]:
        """Where the classes came from so far, for the user to read."""
        packages = self._packages()
        if packages != {"torch"}:  # every model has torch's, so it is named only by itself
            packages.discard("torch")
        return sorted({self._origin(package) for package in packages})

    @property
    def used_its_folder(self) -> bool:
        """Whether any class so far came from --code."""
        return any(map(self._is_in_folder, self._packages()))

    def _packages(self) -> set[str]:
        return {top_package(found.__module__) for found in self._classes.values()}

    def _origin(self, package: str) -> str:
        if self._is_in_folder(package):
            return f"the code in {self.folder}"
        version = getattr(sys.modules[package], "__version__", "")
        return f"{package} {version}".strip()

    def _vetted(self, name: str) -> type[nn.Module]:
        """Return the class, if it is a plain layer from a place that is allowed."""
        module_name, _, class_name = name.rpartition(".")
        self._require_importable(module_name, class_name)
        # Not getattr, which lets a module import more on demand.
        found = _imported(module_name).get(class_name)
        if found is None:
            raise CannotRebuild(
                f"{self._origin(top_package(name))} has no {name}. Install the version that "
                "trained the model, or pass a clone of it as --code DIR."
            )
        if not isinstance(found, type) or not issubclass(found, nn.Module):
            raise CannotRebuild(f"{name} is no class of nn.Module. {USE_A_FACTORY}")
        home = found.__module__  # an allowed module may have imported it from anywhere
        if not (_is_library_part(home) or self._is_in_folder(top_package(home))):
            raise CannotRebuild(f"{name} is from {home}, which is not used. {USE_A_FACTORY}")
        if reason := objection(found):
            raise CannotRebuild(f"{name} is not a plain layer: {reason}. {USE_A_FACTORY}")
        return found

    def _require_importable(self, module_name: str, class_name: str) -> None:
        """Refuse, before anything is imported, a module that is not allowed or not there."""
        name = f"{module_name}.{class_name}"
        parts = module_name.split(".")
        package = parts[0]
        if not all(part.isidentifier() for part in [*parts, class_name]):
            raise CannotRebuild(f"{name!r} is not the name of a class. {USE_A_FACTORY}")
        if "__main__" in parts:
            raise CannotRebuild(
                f"{class_name} was defined in the script that saved it, and no script is run. "
                f"{USE_A_FACTORY}"
            )
        if _is_library_part(module_name):
            if not importlib.util.find_spec(package):
                raise CannotRebuild(
                    f"it needs {package}. Run `pip install {package}`, or pass a clone of it as "
                    "--code DIR."
                )
        elif not self.folder and package in _LIBRARIES:
            raise CannotRebuild(
                f"{name} is not among that library's layers and models. If you added it, pass "
                f"your clone as --code DIR. Or: {USE_A_FACTORY}"
            )
        elif not self.folder:
            raise CannotRebuild(
                f"it needs {name}. Pass the folder of the code that trained it as --code DIR, "
                f"which holds {'/'.join(parts)}.py."
            )
        elif not _defines(self.folder, parts, class_name):
            raise CannotRebuild(
                f"expected the class {class_name} in {self.folder.joinpath(*parts)}.py, found "
                "none. Pass the top folder of the code that trained it as --code, in that version."
            )
        elif not self._is_in_folder(package):
            raise CannotRebuild(
                f"another package named {package} hides the one in {self.folder}. Give that one "
                "an __init__.py, or run from another folder."
            )

    def _is_in_folder(self, package: str) -> bool:
        return self.folder is not None and str(self.folder) in found_in(package)


def _is_library_part(module_name: str) -> bool:
    return any(_is_within(module_name, part) for part in LIBRARY_PARTS)


def _is_within(module_name: str, package: str | None) -> bool:
    """Return whether the module is that package, or lies inside it."""
    return f"{module_name}.".startswith(f"{package}.")


def _defines(folder: Path, parts: list[str], class_name: str) -> bool:
    """Return whether the module with these `parts` to its name defines the class.

    Its text is read and not imported, since a clone also has scripts that act on import.
    """
    package = folder.joinpath(*parts[:-1])
    spec = PathFinder.find_spec(parts[-1], [str(package)])
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        return False
    try:
        tree = ast.parse(Path(spec.origin).read_bytes())
    except SyntaxError as error:
        raise CannotRebuild(f"{spec.origin}, line {error.lineno}: {error.msg}.") from None
    return class_name in _subclass_names(tree)


def _subclass_names(tree: ast.Module) -> set[str]:
    """Return the names of the file's classes that have a base.

    They include the aliases that it keeps for old checkpoints, as in `Model = DetectionModel`.
    """
    names = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.bases}
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Name(id=name)) if name in names:
                names.add(alias)
    return names


def _imported(module_name: str) -> dict[str, object]:
    """Import a module and return its names. There are none if its package has no such module."""
    if module := sys.modules.get(module_name):
        return vars(module)
    try:
        with contained_side_effects():
            return vars(importlib.import_module(module_name))
    except ModuleNotFoundError as error:
        if _is_within(module_name, error.name):
            return {}
        raise CannotRebuild(
            f"{module_name} imports {error.name}, which is missing. Install the package that has "
            "it, or all of that code's requirements."
        ) from error
    except (Exception, SystemExit) as error:
        raise CannotRebuild(
            f"importing {module_name} failed with {type(error).__name__}: {error}. Install the "
            "versions that this code requires."
        ) from error
