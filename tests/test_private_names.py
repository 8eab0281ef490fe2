"""Torch's private names appear under `amppass/_torch/` alone."""

import ast
from pathlib import Path

import pytest
import torch

import amppass

ROOT = Path(amppass.__file__).parent
SOURCES = {
    path: ast.parse(path.read_text(encoding="utf-8"))
    for folder in (ROOT, ROOT / "passes")  # the second may be a link
    for path in folder.rglob("*.py")
    if "_torch" not in path.parts
}
# Public names of Python's own.
STANDARD = {"_replace", "_asdict", "_fields", "_make", "_getframe"}
# Where a name that is given as a string is looked for.
HOLDERS = torch, torch.Tensor, torch.autograd, torch.nn.Module()


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in {"_", *STANDARD}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def foreign_private_names(tree, serves_a_library=False):
    """An op of ATen's may start with an underscore, and a file may use what it defines itself."""
    own = set(defined_in(tree))
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("aten", "ir.aten"):
            is_in_torch = ast.unparse(node.value).partition(".")[0] == "torch"
            is_foreign = node.attr not in own
            if serves_a_library:  # which has private names of its own
                is_foreign &= any(hasattr(x, node.attr) for x in HOLDERS)
            names = [node.attr] if is_in_torch or is_foreign else []
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            names = [n for path in paths if path.startswith("torch") for n in path.split(".")]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_op = is_private(node.value) and hasattr(torch.ops.aten, node.value)
            names = [] if is_op else [node.value] * any(hasattr(x, node.value) for x in HOLDERS)
        yield from filter(is_private, names)


def test_the_source_has_no_private_name_of_torch_s():
    found = {
        str(path): set(foreign_private_names(tree, "integrations" in path.parts))
        for path, tree in SOURCES.items()
    }
    assert len(found) > 100 and not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch.utils import _pytree", "_pytree"),
        ("from torch._ops import OpOverload", "_ops"),
        ("torch._C.DisableTorchFunction()", "_C"),
        ("x.data._base", "_base"),
        ("getattr(module, '_buffers')", "_buffers"),
    ],
)
def test_each_way_to_reach_one_is_seen(source, name):
    assert list(foreign_private_names(ast.parse(source))) == [name]
