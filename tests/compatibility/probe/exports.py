"""What `stepring` and its documented subpackages export, with signatures and public members."""

import ast
import dataclasses
import inspect
from inspect import Parameter

import stepring

# These need Ray or vLLM to be imported, so they are read from their source.
PLUGINS = ("stepring.ray", "stepring.vllm")
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def describe(checkout):
    items = {}
    for name in stepring.__all__:
        items |= _imported(f"stepring.{name}", getattr(stepring, name))
    counters = inspect.get_annotations(stepring.Scheduler.counters.fget)["return"]
    items["stepring.Scheduler.counters"] += [each.name for each in dataclasses.fields(counters)]
    for package in PLUGINS:
        for name, definition in _definitions(checkout, package):
            items |= _parsed(f"{package}.{name}", definition)
    return items


def _imported(name, export):
    if hasattr(export, "DESCRIPTOR"):
        return {name: [f"message {export.DESCRIPTOR.full_name}"]}
    if not inspect.isclass(export):
        return {name: _function(export)}
    ours = [each for each in export.__mro__ if each.__module__.startswith("stepring.")]
    attributes = {a for each in ours for a in _attributes(ast.parse(inspect.getsource(each)))}
    items = {name: ["class", *(f"attribute {each}" for each in sorted(attributes))]}
    items[name] += ["an Exception"] * issubclass(export, Exception)
    for member in sorted({member for each in ours for member in vars(each)} - attributes):
        if _is_public(member):
            value = getattr(export, member)
            items[f"{name}.{member}"] = _function(value) if callable(value) else ["attribute"]
    return items


def _function(function):
    is_async = inspect.iscoroutinefunction(function)
    parameters = inspect.signature(function).parameters.values()
    return _signature(is_async, [(p.name, p.kind, _default(p)) for p in parameters])


def _default(parameter):
    return None if parameter.default is Parameter.empty else repr(parameter.default)


def _signature(is_async, parameters):
    traits = ["async def" if is_async else "def"]
    named = (each for each in parameters if each[0] not in ("self", "cls"))
    for position, (name, kind, default) in enumerate(named, 1):
        if kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            traits.append("*args" if kind == Parameter.VAR_POSITIONAL else "**kwargs")
            continue
        traits.append(name if kind == Parameter.KEYWORD_ONLY else f"{position}: {name}")
        traits.append(f"requires {name}" if default is None else f"{name}={default}")
    return traits


def _attributes(tree):
    """A class's annotated fields, and what it assigns to `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            names = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            yield from filter(_is_public, names)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            is_own = ast.unparse(node.value) == "self"
            if is_own and _is_public(node.attr):
                yield node.attr


def _is_public(name):
    return not name.startswith("_") or name in PROTOCOLS


def _definitions(checkout, package):
    def nodes(module):
        return ast.parse((checkout / f"{module.replace('.', '/')}.py").read_text())

    statements = list(ast.walk(nodes(f"{package}.__init__")))
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    homes = {alias.name: each.module for each in imports for alias in each.names}
    assignments = (each for each in statements if isinstance(each, ast.Assign))
    (names,) = (each.value for each in assignments if ast.unparse(each.targets) == "__all__")
    for name in ast.literal_eval(names):
        (found,) = (each for each in nodes(homes[name]).body if getattr(each, "name", "") == name)
        yield name, found


def _parsed(name, node):
    if not isinstance(node, ast.ClassDef):
        return {name: _parsed_function(node)}
    items = {name: ["class", *(f"attribute {each}" for each in sorted(set(_attributes(node))))]}
    for member in node.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) and _is_public(member.name):
            is_property = "property" in map(ast.unparse, member.decorator_list)
            traits = ["attribute"] if is_property else _parsed_function(member)
            items[f"{name}.{member.name}"] = traits
    return items


def _parsed_function(node):
    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = [
        (argument.arg, kind, default and ast.unparse(default))
        for kind, arguments, values in (
            (Parameter.POSITIONAL_OR_KEYWORD, positional, defaults),
            (Parameter.VAR_POSITIONAL, [given.vararg], [None]),
            (Parameter.KEYWORD_ONLY, given.kwonlyargs, given.kw_defaults),
            (Parameter.VAR_KEYWORD, [given.kwarg], [None]),
        )
        for argument, default in zip(arguments, values, strict=True)
        if argument
    ]
    return _signature(isinstance(node, ast.AsyncFunctionDef), parameters)
