"""Encode values as what JSON and TOML hold, and decode them by their type hints."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Optional, TypeVar, Union, get_args, get_origin

T = TypeVar("T")
_Reader = Callable[[Any], Any]

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_LARGEST = 1 << 65
_readers: dict[tuple[Any, bool], _Reader] = {}


class ShapeError(ValueError):
    """The data does not fit the type. `path` holds the keys that lead to the place."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path)}: {self.args[0]}" if self.path else str(self.args[0])


class UnknownKey(ShapeError):
    """Raised only by a strict decode."""


def stored_as(
    upgrade: Optional[Callable[[dict[str, Any]], dict[str, Any]]] = None, **keys: str
) -> Callable[[type[T]], type[T]]:
    """Give a NamedTuple's attributes the keys under which a release stored them.

    A property named here is written, and not read. upgrade() completes an older release's data.
    """

    def decorate(kind: Any) -> Any:
        kind._stored_keys = {name: name for name in kind._fields} | keys
        kind._stored_names = {key: name for name, key in kind._stored_keys.items()}
        kind._upgrade = upgrade
        return kind

    return decorate


def encode(value: Any) -> Any:
    """Return the value as plain dicts, lists and scalars."""
    if isinstance(value, (tuple, list)):
        plain: Any = value
        if hasattr(value, "_stored_keys"):
            return {key: encode(getattr(value, name)) for name, key in plain._stored_keys.items()}
        if hasattr(value, "from_text"):
            return str(value)
        items = [encode(item) for item in value]
        fields = getattr(value, "_fields", None)
        return items if fields is None else dict(zip(fields, items))
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return value


def decode(kind: type[T], data: Any, strict: bool = False) -> T:
    """Build a value of this type.

    Absent keys take their defaults, so an older release's data opens.
    """
    value: T = _reader(kind, strict)(data)
    return value


def _reader(kind: Any, strict: bool) -> _Reader:
    if (kind, strict) not in _readers:
        _readers[kind, strict] = _make_reader(kind, strict)
    return _readers[kind, strict]


def _make_reader(kind: Any, strict: bool) -> _Reader:
    if kind is Any:
        return lambda data: data
    if kind in _TYPE_NAMES:
        return lambda data: _scalar(kind, data)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return lambda data: _choice(arguments, data)
    if origin is Union:
        present = _reader(arguments[0], strict)
        return lambda data: None if data is None else present(data)
    if origin is tuple:
        item = _reader(arguments[0], strict)
        return lambda data: tuple(
            _at(str(place), item, value) for place, value in enumerate(_list(data))
        )
    if origin is Mapping:
        item = _reader(arguments[1], strict)
        return lambda data: {key: _at(key, item, value) for key, value in _table(data).items()}
    if hasattr(kind, "from_text"):
        return lambda data: kind.from_text(_scalar(str, data))
    readers: dict[str, _Reader] = {}  # of the fields met so far; hashing a type hint is slow
    return lambda data: _record(kind, _table(data), strict, readers)


def _record(kind: Any, data: dict[str, Any], strict: bool, readers: dict[str, _Reader]) -> Any:
    hints = kind.__annotations__
    values = {}
    names, upgrade = getattr(kind, "_stored_names", {}), getattr(kind, "_upgrade", None)
    try:
        data = upgrade(data) if upgrade else data
    except TypeError:
        raise ShapeError("a value of the wrong type") from None
    for key, item in data.items():
        name = names.get(key, key)
        if name in hints:
            if name not in readers:
                readers[name] = _reader(hints[name], strict)
            values[name] = _at(key, readers[name], item)
        elif strict:
            error = UnknownKey("unknown key")
            error.path.append(key)
            raise error
    try:
        return kind(**values)
    except TypeError:
        missing = [key for key in hints if key not in values and key not in kind._field_defaults]
        raise ShapeError(f"{missing[0]} is missing") from None


def _at(key: str, read: _Reader, data: Any) -> Any:
    try:
        return read(data)
    except ShapeError as error:
        error.path.insert(0, key)
        raise


def _scalar(kind: Any, data: Any) -> Any:
    if type(data) in ((int, float) if kind is float else (kind,)):
        if kind is str or -_LARGEST < data < _LARGEST:  # NaN fails this too
            return data
        raise ShapeError("the number is out of range")
    raise _expected(_TYPE_NAMES[kind], data)


def _choice(choices: tuple[Any, ...], data: Any) -> Any:
    if data in choices and type(data) is type(choices[0]):
        return data
    raise _expected("one of " + ", ".join(map(repr, choices)), data)


def _list(data: Any) -> list[Any]:
    if isinstance(data, list):
        return data
    raise _expected("a list", data)


def _table(data: Any) -> dict[str, Any]:
    if isinstance(data, dict):
        return data
    raise _expected("a table", data)


def _expected(wanted: str, data: Any) -> ShapeError:
    containers: dict[type, str] = {dict: "a table", list: "a list"}
    found = containers.get(type(data)) or repr(data)[:40]
    return ShapeError(f"expected {wanted}, found {found}")
