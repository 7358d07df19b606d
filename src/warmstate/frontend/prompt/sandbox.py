"""Chat templates run in the Jinja sandbox of transformers, with checks that let a rendering be cancelled."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from jinja2 import Template, Undefined, filters, nodes
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from warmstate.frontend.cancellation import check_cancelled

DICT_ATTRIBUTES = frozenset(dir({}))


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    """Adds a check wherever a template can repeat work. The checks write nothing, so the text is the same."""
    from transformers.utils.chat_template_utils import _compile_jinja_template  # The import is slow.

    sandbox = _compile_jinja_template("").environment.overlay()
    # The check is a filter, because the sandbox makes a function call several times as costly.
    sandbox.filters = sandbox.filters | {"check_cancelled": lambda _: check_cancelled()}
    # Filters such as `select` and `map` call these two for each item.
    sandbox.call_test = partial(_call_checked, sandbox.call_test)
    sandbox.call_filter = partial(_call_checked, sandbox.call_filter)
    sandbox.getattr = partial(_get_attribute, sandbox.getattr, sandbox.undefined)
    # These two loop as often as an argument says. No prompt needs the random filler text of `lipsum`.
    sandbox.filters["slice"] = _checked_slices
    sandbox.globals = {name: value for name, value in sandbox.globals.items() if name != "lipsum"}

    tree = sandbox.parse(source)
    check = nodes.Filter(nodes.ContextReference(), "check_cancelled", [], [], None, None)
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))):
        node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test:  # The body never runs for an item that fails the test.
            node.test = nodes.Or(check, node.test, lineno=node.lineno)
    template: Template = sandbox.from_string(tree.set_environment(sandbox))
    return template


def _get_attribute(
    checked: Callable[[Any, str], Any], undefined: type[Undefined], holder: Any, name: str
) -> Any:
    """Reads at once what the sandbox always allows, since its checks are most of a rendering's cost."""
    kind = type(holder)
    if kind is dict and name not in DICT_ATTRIBUTES:
        return holder[name] if name in holder else undefined(obj=holder, name=name)
    if issubclass(kind, (LoopContext, Namespace)) and not name.startswith("_"):
        value = getattr(holder, name, None)
        if type(value) in (bool, int, str, dict):
            return value
    return checked(holder, name)


def _call_checked(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    check_cancelled()
    return function(*arguments, **options)


def _checked_slices(*arguments: Any, **options: Any) -> Iterator[list[Any]]:
    for piece in filters.sync_do_slice(*arguments, **options):
        check_cancelled()
        yield piece
