"""The tool call formats and reasoning markers of model families, for both the parser and the grammar."""

from dataclasses import dataclass
from enum import Enum, auto


class Slot(Enum):
    """An element of a call that the model generates freely."""

    OBJECT = auto()  # a JSON object that holds both the name and the arguments
    NAME = auto()
    ARGUMENTS = auto()


Words = tuple[str, ...]

ONE_LINE_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""llguidance's options for whitespace as templates write it, so that a forced call cannot loop on whitespace."""


@dataclass(frozen=True)
class ToolCallFormat:
    """A list of calls: an opening, one or more `call`s separated by `between`, and `closing`.

    The whitespace is that of the training data. The parser accepts any, or none, between two literals.
    """

    openings: tuple[Words, ...]  # a forced call uses the first
    call: tuple[str | Slot, ...]
    between: Words
    closing: Words = ()
    bare: Words | None = None  # an opening with no marker, which is valid only at the start of the content
    arguments_key: str = "arguments"
    id_marker: str | None = None  # may follow the name, before an id that the model generates
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def words(self) -> Words:
        elements = (*sum(self.openings, ()), *self.call, *self.between, *self.closing, self.id_marker)
        return tuple(element for element in elements if isinstance(element, str))


@dataclass(frozen=True)
class ReasoningMarkers:
    start: str
    end: str


HERMES = ToolCallFormat((("<tool_call>",),), ("\n", Slot.OBJECT, "\n", "</tool_call>"), ("\n", "<tool_call>"))
LLAMA = ToolCallFormat(((), ("<|python_tag|>",)), (Slot.OBJECT,), ("; ",), bare=(), arguments_key="parameters")
GRANITE = ToolCallFormat((("<|tool_call|>", "["), ("<tool_call>", "[")), (Slot.OBJECT,), (", ",), ("]",), bare=("[",))
# Mistral's templates refuse any id but nine letters and digits.
MISTRAL_LIST = ToolCallFormat((("[TOOL_CALLS]", "["),), (Slot.OBJECT,), (", ",), ("]",), id_prefix="", id_length=9)
MISTRAL = ToolCallFormat(
    openings=(("[TOOL_CALLS]",),),
    call=(Slot.NAME, "[ARGS]", Slot.ARGUMENTS),
    between=("[TOOL_CALLS]",),
    id_marker="[CALL_ID]",
    id_prefix="",
    id_length=9,
)

_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
DEEPSEEK_V3 = ToolCallFormat(
    openings=((_CALLS_BEGIN,),),
    call=(_CALL_BEGIN, "function", _SEP, Slot.NAME, "\n```json\n", Slot.ARGUMENTS, "\n```", _CALL_END),
    between=("\n",),
    closing=(_CALLS_END,),
)
DEEPSEEK_V31 = ToolCallFormat(
    ((_CALLS_BEGIN,),), (_CALL_BEGIN, Slot.NAME, _SEP, Slot.ARGUMENTS, _CALL_END), (), (_CALLS_END,)
)
# The format that is forced on a model whose template has none.
PLAIN_LIST = ToolCallFormat((("[",),), (Slot.OBJECT,), (", ",), ("]",))

TOOL_CALL_FORMATS = {
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "mistral": MISTRAL,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "granite": GRANITE,
    "granite4": HERMES,
}

_THINK = ReasoningMarkers("<think>", "</think>")
REASONING_MARKERS = {
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "qwen3": _THINK,
    "mistral": ReasoningMarkers("[THINK]", "[/THINK]"),
    "granite": ReasoningMarkers("Here is my thought process:", "Here is my response:"),
}


def detect_tool_call_format(template: str) -> ToolCallFormat | None:
    """Return the tool call format that a chat template's source uses, or None."""
    if _CALL_BEGIN in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if "[TOOL_CALLS]" in template:
        return MISTRAL if "[ARGS]" in template else MISTRAL_LIST
    if "<|tool_call|>" in template or ("<|start_of_role|>" in template and "<tool_call>" not in template):
        return GRANITE
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # those hold XML, not JSON
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA
    return None


def detect_reasoning_markers(template: str) -> ReasoningMarkers | None:
    return next(
        (markers for markers in REASONING_MARKERS.values() if markers.start in template or markers.end in template),
        None,
    )
