"""Jinja's sandbox, with shortcuts for what a template does for every message.

Each shortcut gives what the sandbox itself would, without the checks and copies that dominate the
cost of rendering a long history.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES = {
    dict: frozenset(["get", "items", "keys", "values"]),
    str: frozenset(["startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"]),
    LoopContext: frozenset(["index", "index0", "first", "last", "length"]),
}
# These make text that is marked as HTML, and `+` escapes whatever is added to such text.
_MARKUP_FILTERS = frozenset(["safe", "e", "escape", "forceescape"])


class _Compiler(CodeGenerator):
    """Writes a message's look-ups in place, and a chain of `+` on strings as one join."""

    _may_join = False

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        names = {each.name for each in node.find_all(nodes.Filter)}
        names |= {str(each.value) for each in node.find_all(nodes.Const)}  # `map` takes a name.
        has_autoescape = node.find(nodes.EvalContextModifier) is not None
        self._may_join = names.isdisjoint(_MARKUP_FILTERS) and not has_autoescape
        super().visit_Template(node, frame)

    def visit_Add(self, node: nodes.Add, frame: Frame) -> None:  # type: ignore[override]
        terms = _terms_of(node)
        # With one string among the terms, `+` fails unless they all are strings, as `join` does.
        if self._may_join and len(terms) > 2 and any(map(_string_in, terms)):
            self.write("''.join(")
            self.visit(nodes.Tuple(terms, "load"), frame)
            self.write(")")
        else:
            super().visit_Add(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and (key := _string_in(node.arg)):
            self._write_look_up(node.node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and node.attr not in _DICT_ATTRIBUTES:
            self._write_look_up(node.node, node.attr, "getattr", frame)
        else:
            super().visit_Getattr(node, frame)

    def _write_look_up(self, name: nodes.Name, key: str, usual_way: str, frame: Frame) -> None:
        self.write(f"(found[{key!r}] if type(found := ")
        self.visit(name, frame)
        self.write(f") is dict and {key!r} in found else environment.{usual_way}(found, {key!r}))")


def _terms_of(node: nodes.Expr) -> list[nodes.Expr]:
    return [*_terms_of(node.left), node.right] if isinstance(node, nodes.Add) else [node]


def _string_in(node: nodes.Expr) -> str | None:
    return node.value if isinstance(node, nodes.Const) and type(node.value) is str else None


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if value is not None and not callable(value):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = type(function.__self__) if type(function) is BuiltinMethodType else None
        if owner and function.__name__ in _HARMLESS_ATTRIBUTES.get(owner, ()):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)
