"""The request fields that all routes share, and the refusal of unsupported ones."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, create_model, field_validator

from lowbit.core.validation import get_declarations
from lowbit.engine.sampling_params import TRANSFORMERS_FIELDS, SamplingParams
from lowbit.server.apis.fields import check_unknown_fields
from lowbit.server.errors import HttpError

MAX_N = 128
MAX_STOPS = 64
MAX_MESSAGES = 10_000

_Item = TypeVar("_Item")
Json = dict[str, Any]
Items = Annotated[list[_Item], Field(fail_fast=True)]
MessageList = Annotated[list[_Item], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]
FormatType = Literal["text", "json_object", "json_schema"]
TokenIds = Items[StrictInt]
Stops = Annotated[list[str], Field(fail_fast=True, max_length=MAX_STOPS)]


class CheckedModel(BaseModel):
    """A request object whose undeclared fields are checked. An absent or null field takes the default."""

    model_config = ConfigDict(extra="allow")

    def check_fields(self) -> None:
        """Refuse undeclared fields that would change the result, here and in the `CheckedModel` fields."""
        fields = type(self).model_fields
        check_unknown_fields(self.model_extra or {}, fields)
        for name in fields:
            if isinstance(value := getattr(self, name), CheckedModel):
                value.check_fields()


class Body(CheckedModel):
    model: str | None = None


def _declare_sampling_fields() -> dict[str, Any]:
    """Return an optional field for each keyword of `SamplingParams`, which validates the parsed values."""
    fields = {}
    for name, declaration in get_declarations(SamplingParams).items():
        field_type = declaration.constraint.input_type
        if get_origin(field_type) is list:
            field_type = TokenIds if field_type == list[int] else Items[str]
        if name not in (*_ROUTE_SPECIFIC_PARAMS, *TRANSFORMERS_FIELDS):
            fields[name] = (field_type | None, None)
    return fields


# Only some routes take these, under their API's meaning, or the server sets them.
_ROUTE_SPECIFIC_PARAMS = ("n", "logprobs", "prompt_logprobs", "grammar_after", "keep_special_tokens")
_SAMPLING_FIELDS = _declare_sampling_fields()

if TYPE_CHECKING:

    class SamplingFields(BaseModel):
        structured_outputs: Json | None = None

else:
    SamplingFields = create_model("SamplingFields", **_SAMPLING_FIELDS)


class GenerationBody(Body, SamplingFields):
    stop: Stops | None = None
    """The server's limit on entries is lower than that of `SamplingParams`."""
    stream: bool | None = None
    cache_salt: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _convert_stop_to_list(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else None

    @property
    def num_sequences(self) -> int:
        return 1

    def get_sampling_keywords(self) -> Json:
        """Return the keywords of `SamplingParams` that the request sets."""
        return drop_none_values({name: getattr(self, name) for name in _SAMPLING_FIELDS})

    def merge_response_format(self, response_format: Json | None) -> Json:
        """Return the `structured_outputs` keyword. `response_format` comes from the API's own response format field."""
        if response_format and self.structured_outputs:
            raise HttpError(400, "Pass structured_outputs or a response format, not both.")
        return {"structured_outputs": response_format or self.structured_outputs or None}


def drop_none_values(values: Mapping[str, Any]) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def convert_response_format(type_name: FormatType, schema: Json | None) -> Json | None:
    """Convert one of OpenAI's response formats to `structured_outputs`."""
    if type_name == "text":
        return None
    if schema is None and type_name == "json_schema":
        raise HttpError(400, "The format json_schema needs a schema. Give one.")
    return {"json_object": True} if schema is None else {"json": schema}


def wrap_string_as_part(type_name: str) -> BeforeValidator:
    """Return a validator that converts a string to a list of one content part of type `type_name`."""
    return BeforeValidator(lambda value: [{"type": type_name, "text": value}] if isinstance(value, str) else value)
