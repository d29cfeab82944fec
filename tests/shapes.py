"""Checks the source's jaxtyping annotations, which mypy cannot see, on every call that the tests make.

Only shapes and dtypes are checked. A general type checker would reject the bad arguments that the tests
pass on purpose, before jaxspec could refuse them with its own message.
"""

import dataclasses
import functools
import inspect
import types
import typing

import jaxtyping
from jaxtyping import AbstractArray, jaxtyped

_SKIPPED = ("State", "Proposal")  # the plan checks these, and the tests need to see it do so


@functools.cache
def _fields(kind):
    """The annotations of a named tuple or a dataclass."""
    is_record = isinstance(kind, type) and (
        issubclass(kind, tuple) or dataclasses.is_dataclass(kind)
    )
    return inspect.get_annotations(kind) if is_record and kind.__name__ not in _SKIPPED else {}


def _is_array(annotation):
    return isinstance(annotation, type) and issubclass(annotation, AbstractArray)


def _has_shape(annotation):
    if typing.get_origin(annotation) in (tuple, typing.Union, types.UnionType):
        return any(map(_has_shape, typing.get_args(annotation)))
    if not isinstance(annotation, type):
        return False
    return _is_array(annotation) or any(map(_has_shape, _fields(annotation).values()))


def _check(name, value, annotation):
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and isinstance(value, tuple) and ... not in options:
        for index, pair in enumerate(zip(value, options, strict=True)):
            _check(f"{name}[{index}]", *pair)
    elif origin in (typing.Union, types.UnionType):
        for option in options:
            _check(name, value, option)
    elif _is_array(annotation):
        any_array = annotation.dtype[
            typing.Any, annotation.dim_str
        ]  # NumPy's and abstract ones too
        if hasattr(value, "dtype") and not isinstance(value, any_array):
            found = f"{value.dtype}{list(value.shape)}"
            jaxtyping.print_bindings()
            raise TypeError(f"{name} is {found}, but is annotated as {annotation.__name__}.")
    elif isinstance(annotation, type) and type(value) is annotation:
        for field, kind in _fields(annotation).items():
            _check(f"{name}.{field}", getattr(value, field), kind)


def checked(function):
    """Within one call, an axis name must stand for one size, in the arguments and in the result."""
    if not inspect.isfunction(function):
        return function
    shaped = {name: x for name, x in function.__annotations__.items() if _has_shape(x)}
    if not shaped:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        with jaxtyped("context"):
            for name in filter(shaped.__contains__, given):
                _check(f"{function.__qualname__}: {name}", given[name], shaped[name])
            result = function(*arguments, **options)
            _check(f"{function.__qualname__}: the result", result, shaped.get("return"))
        return result

    return call


def install():
    """Call this before jaxspec is imported."""
    # The hook would wrap every function, and so shift the `stacklevel` of jaxspec's warnings.
    jaxtyping.jaxtyped = lambda typechecker: typechecker
    jaxtyping.install_import_hook(["jaxspec", "pallas_kernels"], "tests.shapes.checked")
