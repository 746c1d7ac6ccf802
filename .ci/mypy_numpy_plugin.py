"""A mypy plugin that removes the overloads of `ndarray.__getitem__` that apply only to arrays of known rank.

NumPy 2.6 has over fifty, and mypy binds each one at every subscript, which takes most of a cold run. Our
arrays are annotated without a rank, and the overloads that remain accept the same indices.
"""

from collections.abc import Callable

from mypy.nodes import Decorator, OverloadedFuncDef
from mypy.plugin import ClassDefContext, Plugin

# The annotations of `self` in the overloads for any rank: none, an unknown rank, and a structured array.
ANY_RANK_MARKERS = ("None", "_JustND", "void")


def accepts_any_rank(overload: Decorator) -> bool:
    annotation = str(overload.func.arguments[0].type_annotation)
    return any(marker in annotation for marker in ANY_RANK_MARKERS)


def remove_ranked_overloads(context: ClassDefContext) -> None:
    for member in context.cls.defs.body:
        if isinstance(member, OverloadedFuncDef) and member.name == "__getitem__":
            member.items = list(filter(accepts_any_rank, member.items))
            member.unanalyzed_items = list(filter(accepts_any_rank, member.unanalyzed_items))


class NumpyPlugin(Plugin):
    def get_customize_class_mro_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return remove_ranked_overloads if fullname == "numpy.ndarray" else None


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls."""
    return NumpyPlugin
