"""Each subpackage imports only lower layers, and no modules import each other in a cycle."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"core"},
    {"iteration", "operators"},
    {"priors", "likelihoods", "noise"},
    {"problem", "optics"},
    {"solvers", "risk", "mcmc"},
    {"rules"},
    {"api", "io", "metrics"},
    {"experiments"},
    {"cli"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "torch_hbmap").rglob("*.py")
}


def find_imports(source):
    """Yield the package's modules that `source` imports, including inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULE_PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this test"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if submodule in MODULE_PATHS:
                    yield submodule
                elif node.module in MODULE_PATHS and alias.name != "__version__":
                    yield node.module


IMPORTS = {
    name: set(find_imports(path.read_text(encoding="utf-8"))) for name, path in MODULE_PATHS.items()
}


def is_allowed(importer, imported):
    source, target = importer.split(".")[1:], imported.split(".")[1:]
    if not target:
        return False
    if source[0] != target[0]:
        return LEVELS[target[0]] < LEVELS[source[0]] and (source[0], target[0]) != (
            "rules",
            "solvers",
        )
    if source[0] == "rules" and len(source) > 1:
        return target == ["rules", "base"]
    if source[0] == "operators" and len(source) > 1 and len(target) > 1:
        return not (ROOT / "torch_hbmap/operators" / target[1]).is_dir() or source[1] == target[1]
    return True


def test_imports_respect_layers():
    violations = [
        (importer, imported)
        for importer, imports in IMPORTS.items()
        for imported in imports
        if importer not in ("torch_hbmap", "torch_hbmap.__main__")
        and not is_allowed(importer, imported)
    ]
    assert violations == []


def test_imports_have_no_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULE_PATHS)


def test_function_level_import_counts_as_cycle():
    imports = set(find_imports("def add():\n    from torch_hbmap.priors.sum import Sum"))
    with pytest.raises(CycleError):
        TopologicalSorter(IMPORTS | {"torch_hbmap.priors.base": imports}).prepare()


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("core.tensors", "operators"),
        ("risk.trials", "solvers.driver"),
        ("rules.auto", "solvers"),
        ("rules.gcv", "rules.auto"),
        ("operators.ct.radon", "operators.mri.espirit"),
    ],
)
def test_forbidden_imports_are_detected(importer, imported):
    assert not is_allowed(f"torch_hbmap.{importer}", f"torch_hbmap.{imported}")
