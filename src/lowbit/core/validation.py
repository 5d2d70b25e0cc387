"""Constraints on settings, declared once for Python keywords, command-line flags and HTTP fields.

A setting is a dataclass field of type `Annotated[type, constraint, flag]`, where the flag is optional. Constraints are
pydantic core schemas. They are written as plain dictionaries, so `--help` imports no validator, and they run on
`pydantic_core`, which takes a quarter of the time of `pydantic` to import.
"""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from lowbit.core.errors import LowbitError

if TYPE_CHECKING:
    from pydantic_core import SchemaValidator

MAX_INT64 = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Constraint:
    description: str
    """Completes the sentence "<name> must be ..."."""
    input_type: Any
    """The type that a flag or an HTTP field is parsed as, before validation."""
    schema: Mapping[str, Any]

    def with_converter(self, convert: Callable[[Any], Any]) -> "Constraint":
        """Return a constraint that applies `convert` to a value before it validates the result."""
        function = {"type": "no-info", "function": convert}
        return replace(self, schema={"type": "function-before", "function": function, "schema": self.schema})

    def make_optional(self) -> "Constraint":
        return replace(self, schema={"type": "nullable", "schema": self.schema})


@dataclass(frozen=True)
class Flag:
    """The command-line flag of a setting. Its name is the field's, with dashes."""

    help: str
    metavar: str = "N"
    short_name: str | None = None


@dataclass(frozen=True)
class Declaration:
    constraint: Constraint
    flag: Flag | None = None


def _unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to the Python scalar."""
    return value.item() if getattr(value, "shape", None) == () else value


def _convert_boolean(value: Any) -> Any:
    value = _unwrap_scalar(value)
    return bool(value) if isinstance(value, int) and value in (0, 1) else value


BOOLEAN = Constraint("true or false", bool, {"type": "bool", "strict": True}).with_converter(_convert_boolean)


def require_integer(minimum: int, maximum: int | None = None) -> Constraint:
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    schema = {"type": "int", "strict": True, "ge": minimum, "le": MAX_INT64 if maximum is None else maximum}
    return Constraint(f"an integer {bounds}", int, schema).with_converter(_unwrap_scalar)


def require_number(minimum: float, maximum: float = 1e30, *, exclude_minimum: bool = False) -> Constraint:
    description = f"a number {'above' if exclude_minimum else 'of at least'} {minimum:g} and at most {maximum:g}"
    bounds = {"gt" if exclude_minimum else "ge": minimum, "le": maximum}
    schema = {"type": "float", "strict": True, "allow_inf_nan": False, **bounds}
    return Constraint(description, float, schema).with_converter(_unwrap_scalar)


def require_string(max_length: int) -> Constraint:
    schema = {"type": "str", "strict": True, "min_length": 1, "max_length": max_length}
    return Constraint(f"a string of 1 to {max_length} characters", str, schema)


def require_instance(types: Any, description: str, input_type: Any = str) -> Constraint:
    return Constraint(description, input_type, {"type": "is-instance", "cls": types, "cls_repr": description})


def require_list(item: Constraint, *, min_length: int = 0, max_length: int | None = None) -> Constraint:
    """Return a constraint that copies any iterable but a string or a mapping to a list."""
    description = "a non-empty list" if min_length else "a list"
    schema = {"type": "list", "items_schema": item.schema, "min_length": min_length, "fail_fast": True}
    if max_length is not None:
        description += f" of at most {max_length} entries"
        schema["max_length"] = max_length
    return Constraint(f"{description}, each {item.description}", list[item.input_type], schema)  # type: ignore[name-defined]


def require_mapping(key: Constraint, value: Constraint, description: str) -> Constraint:
    schema = {"type": "dict", "keys_schema": key.schema, "values_schema": value.schema, "fail_fast": True}
    return Constraint(description, dict[str, Any], schema)


@cache
def get_declarations(settings_class: type) -> dict[str, Declaration]:
    """Return the declaration of each field of a dataclass. A field accepts None if its type includes None."""
    declarations = {}
    for field in fields(settings_class):
        field_type, constraint, *flags = get_args(field.type)
        if NoneType in get_args(field_type):
            constraint = constraint.make_optional()
        declarations[field.name] = Declaration(constraint, *flags)
    return declarations


def validate_fields(settings: Any, name_prefix: str = "") -> None:
    """Replace each field of the dataclass instance `settings` by its validated value, or raise `LowbitError`."""
    settings_class: type = type(settings)
    values = vars(settings)
    try:
        values.update(_get_class_validator(settings_class).validate_python(values))
    except ValueError as error:
        failure = _get_first_failure(error)
        name, *item_location = failure["loc"]
        description = get_declarations(settings_class)[name].constraint.description
        invalid_value = failure["input"] if item_location else values[name]
        raise make_value_error(name_prefix + name, description, invalid_value, is_item=bool(item_location)) from None


def validate_value(name: str, value: Any, constraint: Constraint) -> Any:
    """Return the validated `value`, or raise a `LowbitError` that names the setting."""
    try:
        return _build_validator(constraint.schema).validate_python(value)
    except ValueError:
        raise make_value_error(name, constraint.description, value) from None


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    return int(validate_value(name, value, require_integer(minimum, maximum)))


def make_value_error(name: str, description: str, value: Any, *, is_item: bool = False) -> LowbitError:
    """Return the error for an invalid value of the setting `name` or, with `is_item`, for an invalid item in it."""
    return LowbitError(f"{name} must be {description}, {'but it contains' if is_item else 'not'} {value!r:.60}.")


def refuse_keywords(owner: str, keywords: Iterable[str], supported_names: Collection[str]) -> None:
    """Raise for the first of `keywords` that is not in `supported_names`, since ignoring it might change results."""
    for name in keywords:
        if name not in supported_names:
            matches = difflib.get_close_matches(str(name)[:60], supported_names, n=1, cutoff=0.75)
            hint = f"Did you mean '{matches[0]}'?" if matches else "Leave it out."
            raise LowbitError(f"{owner} does not support {name!r:.60}. {hint}")


@cache
def _get_class_validator(settings_class: type) -> "SchemaValidator":
    field_schemas = {
        name: {"type": "typed-dict-field", "schema": declaration.constraint.schema}
        for name, declaration in get_declarations(settings_class).items()
    }
    return _build_validator({"type": "typed-dict", "fields": field_schemas})


def _build_validator(schema: Any) -> "SchemaValidator":
    from pydantic_core import SchemaValidator

    return SchemaValidator(schema)


def _get_first_failure(error: ValueError) -> Mapping[str, Any]:
    from pydantic_core import ValidationError

    if not isinstance(error, ValidationError):
        raise error
    return error.errors(include_url=False)[0]
