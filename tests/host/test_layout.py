"""The shape of the workspace: what the worker depends on, and that imports form no circle."""

import graphlib
import re

from harness import ROOT, run

COMMENT = re.compile(r"//.*")
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*", re.MULTILINE | re.DOTALL)
PATH = re.compile(r"\b(crate|super)::((?:\w+::)*(?:\{[^;]*\}|\w+))")
REEXPORT = re.compile(r"^(?:pub(?:\(\w+\))? )?use (?:self::)?(\w+::[^;]*);", re.MULTILINE)


def test_the_worker_depends_on_no_async_runtime_or_command_line_parser():
    tree = run("cargo", "tree", "--locked", "-p", "worker", "-e", "normal", "--prefix", "none", cwd=ROOT)
    crates = {line.split()[0] for line in tree.stdout.splitlines()}
    assert "proxycore" in crates
    assert not crates & {"tokio", "tonic", "clap"}


def paths_in(tree):
    """Expands `a::{b, c::d}` into `[("a", "b"), ("a", "c", "d")]`. A name after `as` is left out."""
    paths, prefixes, path = [], [()], ()
    for token in re.findall(r"\w+|[{},]", re.sub(r" as \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in "},":
            path += (token,)
            continue
        elif path:
            paths.append(prefixes[-1] + path)
        if token == "}":
            prefixes.pop()
        path = ()
    return paths


def sibling_imports(sources):
    """For each module, the siblings that it or its children use."""
    reexports = {
        (*module, path[-1]): module + path
        for module, code in sources.items()
        for tree in REEXPORT.findall(code)
        for path in paths_in(tree)
        if (*module, path[0]) in sources
    }
    graph = {}
    for module, code in sources.items():
        for start, tree in PATH.findall(code):
            for path in paths_in(tree):
                target = () if start == "crate" else module[:-1]
                for name in path:
                    target = target[:-1] if name == "super" else (*target, name)
                    target = reexports.get(target, target)
                pairs = enumerate(zip(module, target, strict=False), 1)
                depth = next((depth for depth, (own, other) in pairs if own != other), 0)
                if depth and target[:depth] in sources:
                    graph.setdefault(module[:depth], set()).add(target[:depth])
    return graph


def circle_in(sources):
    try:
        graphlib.TopologicalSorter(sibling_imports(sources)).prepare()
    except graphlib.CycleError as error:
        return ["::".join(module) for module in error.args[1]]
    return None


def modules_of(directory):
    sources = {}
    for file in directory.rglob("*.rs"):
        module = tuple(name for name in file.relative_to(directory).with_suffix("").parts if name != "mod")
        if "tests" not in module:
            sources[() if module == ("lib",) else module] = COMMENT.sub(
                "", UNIT_TESTS.sub("", file.read_text())
            )
    return sources


def test_a_circle_is_found_through_a_reexport():
    sources = {(): "pub use a::A;", ("a",): "", ("a", "x"): "use crate::{b::B, C};", ("b",): "use super::A;"}
    assert set(circle_in(sources)) == {"a", "b"}
    assert circle_in(sources | {("b",): ""}) is None


def test_no_modules_import_each_other():
    circles = {source.parent.name: circle_in(modules_of(source)) for source in ROOT.glob("*/src")}
    assert "worker" in circles
    assert {crate: circle for crate, circle in circles.items() if circle} == {}
