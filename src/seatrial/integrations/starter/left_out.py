"""Read from source, without running it, which test files a `conftest.py` ignores and which a `-m` deselects."""

import ast
import contextlib
import fnmatch
import posixpath
from collections.abc import Iterator
from pathlib import Path

from seatrial.planning.suites.discovery import RegistrationError, parse_source


def ignore_lists(conftest: Path) -> dict[str, list[str]]:
    """Return the texts that a file always puts in each of its lists. A condition may depend on the stack."""
    lists: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, RegistrationError):
        for statement in parse_source(conftest.read_bytes()).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    lists[name] = _texts(value)
                case ast.AugAssign(ast.Name(name), ast.Add(), value) | ast.Expr(
                    ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"), [value])
                ):
                    lists.setdefault(name, []).extend(_texts(value))
    return lists


def is_ignored(path: str, conftests: dict[str, dict[str, list[str]]]) -> bool:
    """Return whether the nearest lists name a path. `conftests` has the lists of its directories, from the top down."""

    def nearest(name: str) -> list[str]:
        directory = next((one for one in reversed(conftests) if name in conftests[one]), None)
        listed = [] if directory is None else conftests[directory][name]
        return [posixpath.normpath(posixpath.join(directory or "", one)) for one in listed]

    globs = nearest("collect_ignore_glob")
    return path in nearest("collect_ignore") or any(fnmatch.fnmatchcase(path, one) for one in globs)


def is_deselected(source: bytes, expression: str) -> bool:
    """Return whether the marks that a file spells out make a `-m` expression false for all of its tests."""
    with contextlib.suppress(RegistrationError):
        match parse_source(expression.strip().encode()).body:
            case [ast.Expr(wanted)]:
                tests = list(_marks_of_tests(parse_source(source).body, set()))
                return bool(tests) and all(_value(wanted, marks) is False for marks in tests)
    return False


def _texts(value: ast.expr) -> list[str]:
    return [one.value for one in _items(value) if isinstance(one, ast.Constant) and isinstance(one.value, str)]


def _items(value: ast.expr) -> list[ast.expr]:
    return value.elts if isinstance(value, ast.List | ast.Tuple) else [value]


def _marks_of_tests(body: list[ast.stmt], marks: set[str]) -> Iterator[set[str]]:
    """Yield the marks of each test in a module or a class, and of each statement that may bring in further tests."""
    for statement in body:
        match statement:
            case ast.Assign([ast.Name("pytestmark")], value):
                marks = marks | set(_marks_in(_items(value)))
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            own = marks | set(_marks_in(statement.decorator_list))
            yield from _marks_of_tests(statement.body, own)
            yield from [own] if any(not ast.unparse(base).endswith("TestCase") for base in statement.bases) else []
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from [marks | set(_marks_in(statement.decorator_list))] if may_define_a_test(statement) else []
        elif any(map(may_define_a_test, ast.walk(statement))):
            yield marks


def may_define_a_test(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        return bool(node.bases) or node.name.startswith("Test")
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name.startswith("test")
    if isinstance(node, ast.alias):
        return (node.asname or node.name).startswith(("test", "Test", "*"))
    return isinstance(node, ast.Name) and node.id.startswith(("test", "Test", "globals"))


def _marks_in(expressions: list[ast.expr]) -> Iterator[str]:
    for one in expressions:
        match one.func if isinstance(one, ast.Call) else one:
            case ast.Attribute(ast.Attribute(_, "mark") | ast.Name("mark"), name):
                yield name


def _value(expression: ast.expr, marks: set[str]) -> bool | None:
    """Evaluate an expression. None is for unknown, as a test may have further marks from elsewhere."""
    match expression:
        case ast.Name(name) if name in marks:
            return True
        case ast.UnaryOp(ast.Not(), operand):
            return None if (found := _value(operand, marks)) is None else not found
        case ast.BoolOp(operator, operands):
            deciding, values = isinstance(operator, ast.Or), [_value(one, marks) for one in operands]
            return deciding if deciding in values else None if None in values else not deciding
    return None
