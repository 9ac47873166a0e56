"""Imports run one way. The graph is read from the source, so late and TYPE_CHECKING imports count."""

import ast
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import networkx
import pytest
from support import REPO

LAYERS = [
    {"errors"},
    {"topology"},
    {"planning"},
    {"runtime", "_native"},
    {"report", "doctor", "trials"},
    {"torch", "mpi", "testing"},
    {"cli"},
    {"__main__"},
]
ADAPTERS = ("p2ptree.torch", "p2ptree.mpi")

FILES = {
    ".".join(path.relative_to(REPO).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "*.pyi")
    for path in sorted((REPO / "p2ptree").rglob(pattern))
}


class Import(NamedTuple):
    importer: str
    module: str
    name: str | None  # what is taken from the module, unless that is the module itself
    line: int

    def __str__(self):
        what = f"{self.name} from {self.module}" if self.name else self.module
        return f"{FILES[self.importer].relative_to(REPO)}:{self.line} imports {what}"


@cache
def syntax_of(module):
    return ast.parse(FILES[module].read_text())


def calls(node, *functions):
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in functions


def imports_of(importer):
    """`from package import submodule` imports the submodule. The packages above a module do not count."""
    for node in ast.walk(syntax_of(importer)):
        if isinstance(node, ast.Import):
            yield from (Import(importer, alias.name, None, node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{FILES[importer]} has a relative import"
            for alias in node.names:
                if (submodule := f"{node.module}.{alias.name}") in FILES:
                    yield Import(importer, submodule, None, node.lineno)
                else:
                    yield Import(importer, node.module, alias.name, node.lineno)
        elif calls(node, "import_module", "__import__") and not isinstance(node.args[0], ast.Name):
            # An f-string imports whatever it could name.
            parts = getattr(node.args[0], "values", node.args[:1])
            pattern = "".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)
            modules = [module for module in FILES if fnmatchcase(module, pattern)] or [pattern]
            yield from (Import(importer, module, None, node.lineno) for module in modules)


@cache
def all_imports():
    return [found for importer in FILES for found in imports_of(importer)]


def own_imports():
    own = [found for found in all_imports() if within(found.module, "p2ptree")]
    assert len(own) > 100
    assert_none(found for found in own if found.module not in FILES)
    return own


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def assert_none(offenders):
    if text := "\n".join(map(str, offenders)):
        pytest.fail(text, pytrace=False)


def cycles(edges):
    """A cycle from each tangle of (source, target, import) edges, as the imports that make it."""
    graph = networkx.DiGraph((source, target, {"cause": cause}) for source, target, cause in edges)
    for tangle in map(graph.subgraph, networkx.strongly_connected_components(graph)):
        if tangle.edges:
            steps = (str(graph.edges[edge]["cause"]) for edge in networkx.find_cycle(tangle))
            yield "\n  ".join([f"among {', '.join(sorted(tangle))}:", *steps])


def between_siblings(found):
    """An import as an edge between two members of the innermost package that holds both of its ends."""
    ends = [f"{module}.__init__".split(".") for module in (found.importer, found.module)]
    depth = next((n for n in range(1, len(ends[0])) if ends[0][:n] != ends[1][:n]), len(ends[0]))
    return *(".".join(end[:depth]) for end in ends), found


def test_no_cycle_among_modules():
    assert_none(cycles((found.importer, found.module, found) for found in own_imports()))


def test_no_cycle_among_the_members_of_a_package():
    assert_none(cycles(map(between_siblings, own_imports())))


def test_no_layer_imports_a_higher_one():
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}

    def height_of(module):
        return len(LAYERS) if module == "p2ptree" else height[module.split(".")[1]]

    assert_none(found for found in own_imports() if height_of(found.module) > height_of(found.importer))


def test_nothing_imports_the_virtual_gpus():
    assert_none(found for found in all_imports() if within(found.module, "virtual_gpus"))


def test_the_adapters_import_only_what_the_runtime_exports():
    from p2ptree import runtime

    exported = [name for name in runtime.__all__ if not name.startswith("_")]
    used = [
        found
        for found in own_imports()
        if within(found.importer, *ADAPTERS) and within(found.module, "p2ptree.runtime", "p2ptree._native")
    ]
    assert used
    assert_none(found for found in used if found.module != "p2ptree.runtime" or found.name not in exported)


def attributes_in(syntax):
    """Each use of a private attribute, as (the object's source text, the attribute, the line)."""
    for node in ast.walk(syntax):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif calls(node, "getattr", "setattr", "hasattr") and isinstance(node.args[1], ast.Constant):
            owner, name = node.args[0], node.args[1].value
        else:
            continue
        if name.startswith("_") and not name.endswith("__"):
            yield ast.unparse(owner), name, node.lineno


def members_of(module):
    """The names that a module's classes define or keep on themselves."""
    for node in ast.walk(syntax_of(module)):
        if isinstance(node, ast.ClassDef):
            yield from (name for owner, name, _ in attributes_in(node) if owner in ("self", "cls"))
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member.name
                elif isinstance(member, ast.Assign | ast.AnnAssign):
                    yield from map(ast.unparse, getattr(member, "targets", None) or [member.target])


def foreign_attributes(module):
    """Private attributes, except on objects that are plainly of the module's own classes.

    Those are the classes themselves, their `self`, and parameters annotated with one. A class that
    derives from the runtime's is not the module's own.
    """
    body = syntax_of(module).body
    tainted = {i.name for i in all_imports() if i.importer == module and within(i.module, "p2ptree.runtime")}
    classes = set()
    for node in body:
        if isinstance(node, ast.ClassDef):
            (tainted if tainted & set(map(ast.unparse, node.bases)) else classes).add(node.name)
    for node in body:
        own = classes | ({"self", "cls"} if getattr(node, "name", None) in classes else set())
        parameters = (each for each in ast.walk(node) if isinstance(each, ast.arg) and each.annotation)
        own |= {each.arg for each in parameters if ast.unparse(each.annotation) in classes}
        yield from (use for use in attributes_in(node) if use[0] not in own)


def test_the_adapters_touch_no_private_attribute_of_the_runtime():
    """It goes by name, so a private attribute of torch's counts too if the runtime has its namesake."""
    members = {name for module in FILES if within(module, "p2ptree.runtime") for name in members_of(module)}
    assert "all_reduce" in members
    assert_none(
        f"{FILES[module].relative_to(REPO)}:{line} uses {owner}.{name}"
        for module in FILES
        if within(module, *ADAPTERS)
        for owner, name, line in foreign_attributes(module)
        if name in members
    )
