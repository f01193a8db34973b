"""Frozen dataclasses to and from JSON values.

Written on the standard library because a host that only evaluates has no pydantic. Decoding checks
types, since the data may come from an imported archive, and skips keys that it does not know.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Decoder = Callable[[Any], Any]


def to_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value]


def from_json(kind: type[T], data: Any) -> T:
    """Raises ValueError where `data` does not have the form of `kind`."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(data))


def _expect(kind: type) -> Decoder:
    def decode(data: Any) -> Any:
        if type(data) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {data!r:.60}")
        return data

    return decode


def _number(data: Any) -> float:
    if type(data) is float and math.isfinite(data):
        return data
    if type(data) is int and abs(data) < 2**63:
        return float(data)
    raise ValueError(f"expected a finite number, found {data!r:.60}")


_as_list, _as_dict = _expect(list), _expect(dict)


@cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if kind is float:
        return _number
    if kind in (str, int, bool):
        return _expect(kind)
    if origin is typing.Literal:  # any text passes: later releases may add values
        return _expect(str)
    if origin in (types.UnionType, typing.Union):
        (present,) = (_decoder(argument) for argument in arguments if argument is not types.NoneType)
        return lambda data: None if data is None else present(data)
    if origin is tuple:
        item = _decoder(arguments[0])
        return lambda data: tuple(map(item, _as_list(data)))
    if origin in (dict, Mapping):
        value = _decoder(arguments[1])
        return lambda data: {key: value(entry) for key, entry in _as_dict(data).items()}
    return _dataclass_decoder(kind)


def _dataclass_decoder(kind: Any) -> Decoder:
    hints = typing.get_type_hints(kind)
    fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}

    def decode(data: Any) -> Any:
        try:
            return kind(**{key: fields[key](value) for key, value in _as_dict(data).items() if key in fields})
        except TypeError as missing:
            raise ValueError(str(missing)) from None

    return decode
