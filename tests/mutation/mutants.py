"""Every mechanical change to one expression of the portable Triton kernels."""

import ast
import re
from copy import deepcopy
from pathlib import Path
from random import Random
from typing import NamedTuple

import attnlib.backends.triton

KERNELS = Path(attnlib.backends.triton.__file__).parent
FILES = ["attention", "softmax", "mask", "output", "schedule", "query_masks", "numerics", "sharing/merge"]

_SWAPS = {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Eq: ast.NotEq, ast.Add: ast.Sub}
_SWAPS |= {new: old for old, new in _SWAPS.items()}
_OPPOSITES = {"tl.minimum": "tl.maximum", "tl.maximum": "tl.minimum"}
_MASK_ARGUMENT = {"tl.load": 1, "tl.store": 2, "tl.where": 0}
# Their arguments are shapes or axes, and with others the kernel would not compile.
_SHAPES = {"tl.arange", "tl.full", "tl.zeros", "tl.program_id", "tl.num_programs", "tl.static_range"}
# Branches that only a GPU takes.
_NOT_INTERPRETED = re.compile(r"use_pdl|hardware|late_splits > 1|same_head|kv_heads_per_cta > 1")
# The cache's write, bfloat16, and PTX.
_LEFT_OUT = {"encode_fp8", "as_float16", "recast", "_convert_two", "_prefetch", "_prefetch_vectors"}


class Mutant(NamedTuple):
    file: str
    function: str
    place: tuple[int, int, int, int]
    old: str
    new: str
    nth: int = 0
    """Among the function's equal changes."""

    @property
    def name(self):
        """It has no line number, so it outlasts edits elsewhere."""
        return f"{self.file}.{self.function}: {self.old} => {self.new}" + f" ({self.nth + 1})" * bool(self.nth)


def source_of(file):
    return (KERNELS / f"{file}.py").read_text()


def every_mutant():
    found = []
    for file in FILES:
        for function in ast.parse(source_of(file)).body:
            if isinstance(function, ast.FunctionDef) and function.name not in _LEFT_OUT:
                changes = [(node, new) for node in _reachable(function.body) for node, new in _changes(node)]
                texts = [(ast.unparse(node), new) for node, new in changes]
                for i, ((node, _), text) in enumerate(zip(changes, texts, strict=True)):
                    found.append(Mutant(file, function.name, _place(node), *text, texts[:i].count(text)))
    return found


def sample(count, seed):
    """A larger sample begins with the smaller one."""
    return sorted(every_mutant(), key=lambda mutant: Random(f"{seed} {mutant.name}").random())[:count]


def rewritten(file, replacements):
    """The file's source. `replacements` maps a place to a function from the expression there to its new text."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node):
            replace = replacements.get(_place(node)) if isinstance(node, ast.expr) else None
            node = self.generic_visit(node)
            return ast.parse(replace(ast.unparse(node)), mode="eval").body if replace else node

    return ast.unparse(Rewriter().visit(ast.parse(source_of(file))))


def _place(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _reachable(nodes):
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If) and _NOT_INTERPRETED.search(ast.unparse(node.test)):
            children = node.orelse
        elif isinstance(node, ast.Subscript | ast.AnnAssign):
            children = [node.value]
        elif (callee := _callee(node)) in _SHAPES:
            children = []
        elif callee in ("tl.max", "tl.sum"):
            children = node.args[:1]
        elif callee == "tl.load":
            children = node.args[:2]
        yield node
        yield from _reachable(children)


def _callee(node):
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def _changes(node):
    """Pairs of an expression, this node or one of its operands, and the text to put in its place."""
    twin, callee = deepcopy(node), _callee(node)
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _SWAPS:
        twin.ops[0] = _SWAPS[type(node.ops[0])]()
        yield node, ast.unparse(twin)
    elif isinstance(node, ast.BinOp) and type(node.op) in _SWAPS:
        twin.op = _SWAPS[type(node.op)]()
        yield node, ast.unparse(twin)
        yield node, f"{ast.unparse(node)} + 1"
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value + 1 != node.value:
        yield node, repr(node.value + 1)
    elif callee in _OPPOSITES:
        yield node, ast.unparse(node).replace(callee, _OPPOSITES[callee], 1)
    elif callee in _MASK_ARGUMENT:
        yield from map(_dropped, node.args[_MASK_ARGUMENT[callee] :][:1])
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (_dropped(each) for each in (node.left, node.right) if isinstance(each, ast.Compare))
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitAnd):
        yield _dropped(node.value)


def _dropped(mask):
    return mask, f"({ast.unparse(mask)}) | True"
