"""The package is light to import, its core names no framework, and imports run one way."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest
from backends import need
from scripts import run_python

import xattn

PACKAGE = Path(xattn.__file__).parent
# A module may import from its own part of the package and from lower layers.
LAYERS = [
    {"_text", "_memo"},
    {"_core", "_backends"},
    {"_compile"},
    {"_kernels"},
    {"_frameworks"},
    {"_api"},
    {"conformance", "_cache", "cost", "_ring"},
    {"cli", "integrations"},
]
LAYER = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def sources(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert paths, f"xattn has no {part}"
    return paths


def imports(path):
    """Yield the dotted name of all that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_numpy_users_load_no_framework():
    assert (
        run_python("""
        import sys
        import numpy as np, xattn
        x = np.ones((3, 2))
        xattn.attention_vjp(x, x, x, causal=True)[1](x)
        print([name for name in ("torch", "jax", "transformers", "flax") if name in sys.modules])
    """)
        == "[]"
    )


@pytest.mark.parametrize(("used", "other"), [("torch", "jax"), ("jax.numpy", "torch")])
@pytest.mark.slow
def test_one_framework_does_not_load_the_other(used, other):
    need(used)
    assert (
        run_python(f"""
        import sys
        import xattn, {used}
        x = {used}.ones((3, 2))
        xattn.attention(x, x, x, causal=True)
        print("{other}" in sys.modules)
    """)
        == "False"
    )


def test_numpy_needs_no_optional_package():
    assert (
        run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "ml_dtypes", "array_api_strict"]))
        import numpy as np, xattn
        x = np.ones((1, 1), np.float16)
        print(xattn.attention(x, x, x).tolist())
    """)
        == "[[1.0]]"
    )


def test_the_core_names_no_framework():
    for path in sources("_core"):
        named = {part for name in imports(path) for part in name.split(".")}
        assert not named & {"numpy", "torch", "jax", "cupy", "ml_dtypes", "llvmlite"}, path


@pytest.mark.parametrize("part", sorted(LAYER))
def test_imports_run_one_way(part):
    for path in sources(part):
        for name in imports(path):
            top, target, *_ = [*name.split("."), None]
            if top == "xattn" and target in LAYER:
                assert LAYER[target] <= LAYER[part], f"{path} imports {name}"


def test_the_reference_shares_no_code_with_the_library():
    names = imports(PACKAGE / "conformance" / "_reference.py")
    assert not [name for name in names if name.startswith("xattn")]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def import_graph():
    """For each module, the others that it imports: for annotations and inside functions too."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    return {
        module: {x if x in paths else x.rpartition(".")[0] for x in imports(path)} & paths.keys()
        for module, path in paths.items()
    }


# The imports that close a circle, for each module that they name. None runs while a module loads.
WAYS_BACK = {
    # For annotations: these objects hold, or are given, the one that made them.
    "xattn._frameworks.base": ["xattn._frameworks.execution"],
    "xattn._compile.user.namespace": [
        f"xattn._compile.user.{x}"
        for x in ("elementwise", "pytorch", "special", "symbols", "tables")
    ],
    # On demand: PyTorch calls our operators, which look their framework up again.
    "xattn._frameworks.torch": ["xattn._frameworks.lookup"],
    # On demand: it loads the whole of torch.compile.
    "xattn._frameworks.torch.compiled": ["xattn._frameworks.torch.modes"],
}


def test_the_package_has_no_other_import_circle():
    graph = import_graph()
    for imported, modules in WAYS_BACK.items():
        for module in modules:
            graph[module].remove(imported)
    graphlib.TopologicalSorter(graph).prepare()  # it raises, and names the circle
