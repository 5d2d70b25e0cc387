"""Finding the source files that kernels depend on, so that an edit to any of them invalidates the kernel cache."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

# Parsing with `ast` would slow every start. A false match, as in a docstring, can only add a file.
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)


def find_imported_sources(roots: Iterable[Path], package: Path) -> list[Path]:
    """Return `roots` and every file in the directory `package` that they import, recursively, sorted."""
    sources: set[Path] = set()
    visited_names: set[str] = set()
    pending = list(roots)
    while pending:
        source = pending.pop()
        if source in sources:
            continue
        sources.add(source)
        for name in set(_read_imported_names(source, package)) - visited_names:
            visited_names.add(name)
            top_level, *submodules = name.split(".")
            if top_level == package.name:
                path = package.joinpath(*submodules)
                pending += filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
    return sorted(sources)


def _read_imported_names(source: Path, package: Path) -> Iterator[str]:
    """Yield absolute names. `from a import b` gives both `a` and `a.b`, since `b` may be a module."""
    parent_name = ".".join(source.parent.relative_to(package.parent).parts)
    for module, targets in _IMPORT.findall(source.read_text("utf-8")):
        names = re.findall(r"\w+(?:\.\w+)*", targets)
        if module:
            module = resolve_name(module, parent_name)
            names = [module, *(f"{module}.{name}" for name in names)]
        yield from names
