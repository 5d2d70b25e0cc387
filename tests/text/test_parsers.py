import json
import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.errors import LowbitError
from lowbit.text.detokenizer import IncrementalDetokenizer
from lowbit.text.grammar import GrammarCompiler
from lowbit.text.parsers.syntax import CallArguments, CallStart, Content, OutputSyntax, Reasoning
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer

BEGIN_ALL, BEGIN, SEP, END, END_ALL = (
    "<|tool calls begin|>,<|tool call begin|>,<|tool sep|>,<|tool call end|>,<|tool calls end|>".translate(
        {ord("|"): "\uff5c", ord(" "): "▁"}
    ).split(",")
)
MARKERS = [BEGIN_ALL, BEGIN, SEP, END, END_ALL, "<think>", "</think>", "<tool_call>", "</tool_call>"]
MARKERS += ["<|python_tag|>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]

# The template text that identifies a family; then the text before the calls, each call, the separator and the suffix.
FAMILIES = {
    "hermes": ("<tool_call>", "", '<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', "\n", ""),
    "llama": ("<|start_header_id|>ipython", "<|python_tag|>", '{"name": "NAME", "parameters": JSON}', "; ", ""),
    "granite": ("<|tool_call|>", "<|tool_call|>[", '{"name": "NAME", "arguments": JSON}', ", ", "]"),
    "granite 3.1": ("<|tool_call|>", "<tool_call>[", '{"arguments":JSON,"name":"NAME"}', ",", "]"),
    "mistral 7B": ("[TOOL_CALLS]", "[TOOL_CALLS] [", '{"name": "NAME", "arguments": JSON, "id": "a1"}', ", ", "]"),
    "mistral 3.2": ("[TOOL_CALLS][ARGS]", "", "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]JSON", "", ""),
    "ministral": ("[TOOL_CALLS][ARGS]", "", "[TOOL_CALLS]NAME[ARGS]JSON", "", ""),
    "deepseek 3": (f"{BEGIN}```json", BEGIN_ALL, f"{BEGIN}function{SEP}NAME\n```json\nJSON\n```{END}", "\n", END_ALL),
    "deepseek 3.1": (BEGIN, BEGIN_ALL, f"{BEGIN}NAME{SEP}JSON{END}", "", END_ALL),
}
SCHEMAS = {
    "get": None,
    "get_day": {
        "properties": {"day": {"$ref": "#/$defs/day"}},
        "required": ["day"],
        "additionalProperties": False,
        "$defs": {"day": {"enum": ["Mon", "土 🙂"]}},
    },
}
VALID_CALLS = [("get", {}), ("get_day", {"day": "Mon"}), ("get_day", {"day": "土 🙂"})]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
NAMED_CHOICE = {"type": "function", "function": {"name": "get_day"}}


def make_text_strategy(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=7).map("".join)


PROSE = make_text_strategy("a", "the ferry", " ", "\n", "🙂", "é", "<", "<tool", "</th", "[TOOL", '"', "{", "\\")
DATA = make_text_strategy(*MARKERS, '"', "\\", "}", "]", "{", "```", "\n", "🙂", "a")
NOISE = make_text_strategy(
    *MARKERS, *'{}[]",:;\\ \n<`a', '{"name": "get"', '{"name":"get","arguments":{', '"arguments": ', "get"
)
VALUES = st.recursive(DATA | st.floats(-9, 9) | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=3)
CALLS = st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), st.dictionaries(DATA, VALUES, max_size=2)), max_size=3)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Return a tokenizer that has the markers as special tokens, and one that encodes them as text."""
    marked = byte_level_tokenizer()
    marked.add_special_tokens(MARKERS)
    pipelines = (marked, sentencepiece_tokenizer())
    return [Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), pipeline)) for pipeline in pipelines]


@cache
def get_output_format(tokenizer, family):
    signature = FAMILIES[family][0] if family else ""
    return OutputSyntax.detect(tokenizer.with_template("{{ messages }}</think>" + signature))


def format_calls(family, calls):
    _, before, form, between, after = FAMILIES[family]
    formatted_calls = (
        form.replace("NAME", name).replace("JSON", json.dumps(data, ensure_ascii=False)) for name, data in calls
    )
    return before + between.join(formatted_calls) + after if calls else ""


def parse_reply(output_format, chunks, tool_choice="auto", tail="", **options):
    """Return the reasoning, the content, and each call's name and arguments."""
    parser = output_format.make_parser(TOOLS, tool_choice, tail, **options)
    text_by_type = {Reasoning: "", Content: ""}
    calls = []
    for piece in [piece for chunk in chunks for piece in parser.push(chunk)] + parser.finish():
        if isinstance(piece, CallStart):
            assert piece.index == len(calls)
            calls.append((piece.name, ""))
        elif isinstance(piece, CallArguments):
            assert piece.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
        else:
            text_by_type[type(piece)] += piece.text
    return text_by_type[Reasoning], text_by_type[Content], calls


def decode_arguments(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def split_text(text, cuts):
    ends = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


CUTS = st.lists(st.integers(0, 999), max_size=8)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(reasoning_text=PROSE, opened=st.booleans(), prose=PROSE, calls=CALLS, cuts=CUTS)
def test_parser_recovers_reply_for_any_chunking(tokenizers, family, reasoning_text, opened, prose, calls, cuts):
    output_format, tail = get_output_format(tokenizers[0], family), "<think>\n" if opened else ""
    text = f"{'' if opened else '<think>'}\n{reasoning_text}\n</think>\n\n{prose}{format_calls(family, calls)}"
    for chunks in ([text], text, split_text(text, cuts)):
        reasoning, content, actual_calls = parse_reply(output_format, chunks, tail=tail)
        assert (reasoning, content) == (reasoning_text.strip(), prose.strip() if calls else prose.lstrip())
        assert decode_arguments(actual_calls) == calls


@settings(max_examples=500)
@given(family=st.sampled_from(list(FAMILIES)), before=NOISE, calls=CALLS, corruption=NOISE, cuts=CUTS, data=st.data())
def test_parser_is_chunking_invariant_on_corrupt_reply(tokenizers, family, before, calls, corruption, cuts, data):
    text = format_calls(family, calls)
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    text = before + text[:start] + corruption + text[end:]
    output_format = get_output_format(tokenizers[0], family)
    expected = parse_reply(output_format, [text])
    assert parse_reply(output_format, text) == parse_reply(output_format, split_text(text, cuts)) == expected
    if not expected[2] and not text.lstrip().startswith("<think>"):
        assert expected[1] == text


@settings(max_examples=200)
@given(
    tokenizer_index=st.integers(0, 1),
    family=st.sampled_from(list(FAMILIES)),
    reasoning_text=PROSE,
    prose=PROSE,
    calls=CALLS,
    stops=st.lists(st.sampled_from(["🙂a", "ferry\n", "k>\n", '": [', "_call>", "é<", "_day", "}}"]), max_size=2),
    cuts=CUTS,
)
def test_parser_reads_token_stream_up_to_stop_string(
    tokenizers, tokenizer_index, family, reasoning_text, prose, calls, stops, cuts
):
    tokenizer = tokenizers[tokenizer_index]
    output_format = get_output_format(tokenizer, family)
    text = f"<think>{reasoning_text}</think>\n{prose}{format_calls(family, calls)}"
    ids = [token for part in split_text(text, cuts) for token in tokenizer.encode(part, add_special_tokens=False)]
    hidden = {tokenizers[0].encode(marker, False)[0] for marker in MARKERS if marker not in output_format.markers}
    text = tokenizer.decode(token for token in ids if tokenizer_index or token not in hidden)
    _, start = min(((text.find(s) + len(s), text.find(s)) for s in stops if s in text), default=(0, len(text)))

    stream = IncrementalDetokenizer(tokenizer, [], stop=stops, keep=output_format.markers)
    chunks = [*map(stream.push, [*ids, tokenizer.eos_token_id]), stream.flush()]
    assert parse_reply(output_format, chunks) == parse_reply(output_format, [text[:start]])


GET = ("get", '{"a": 1}')


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("llama", ' {"type": "function", "name": "get", "parameters": {"a": 1}}\n', "", [GET]),
        ("granite", '[{"name": "get", "arguments": {"a": 1}}]', "", [GET]),
        ("hermes", '<tool_call>{"name": "get"}</tool_call>', "", [("get", "{}")]),
        ("hermes", '<tool_call>{"name": "get", "arguments": null}', "", [("get", "{}")]),
        ("hermes", r'<tool_call>{"name": "get", "arguments": "{\"a\": 1}"}</tool_call>', "", [GET]),
        ("hermes", 'So.\n<tool_call>{"name": "get", "arguments": {"a": 1}\n</tool_call>\nDone.', "So.\nDone.", [GET]),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": 1</tool_call>', "", [("get", '{"a": 1')]),
        ("hermes", '<tool_call><tool_call>{"name": "get", "arguments": {"a": 1}}', "<tool_call>", [GET]),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": "cut', "", [("get", '{"a": "cut')]),
        ("hermes", '<tool_call>{"name": "put", "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "ge', None, []),
        ("hermes", " Write <tool_call> and then <think> ", None, []),
        ("llama", '{"name": "get", "description": "a tool", "parameters": {}}', None, []),
        ("llama", 'Send {"name": "get", "parameters": {}}', None, []),
        ("granite", "[1, 2]", None, []),
    ],
)
def test_parser_tolerates_format_deviations(tokenizers, family, text, content, calls):
    assert parse_reply(get_output_format(tokenizers[0], family), text) == (
        "",
        text if content is None else content,
        calls,
    )


def test_parser_streams_arguments_and_content(tokenizers):
    parser = get_output_format(tokenizers[0], "hermes").make_parser(TOOLS, None, "")
    assert parser.push("One <b> <tool") == [Content("One <b>")]
    start, arguments = parser.push('_call>{"name": "get", "arguments": {"a": "b')
    assert (start.name, arguments) == ("get", CallArguments(0, '{"a": "b'))
    assert parser.push("c") == [CallArguments(0, "c")]


@pytest.mark.parametrize(
    ("start", "more"), [("<think>", "a"), ("a", " "), ("", "<"), ('<tool_call>{"arguments": ["', "\\")]
)
def test_parser_does_not_rescan_text(tokenizers, start, more):
    parser = get_output_format(tokenizers[0], "hermes").make_parser(TOOLS, None, "")
    for chunk in (start, *more * 999):
        parser.push(chunk)
    assert len(parser._scanner._text) < 20


def test_parser_applies_tool_choice_none_and_single_call(tokenizers):
    output_format, text = get_output_format(tokenizers[0], "hermes"), format_calls("hermes", VALID_CALLS)
    assert parse_reply(output_format, text, "none") == ("", text, [])
    assert (
        parse_reply(output_format, text, parallel=False)
        == parse_reply(output_format, [text], parallel=False)
        == ("", "", [("get", "{}")])
    )


@pytest.mark.parametrize(("family", "form"), [("hermes", r"call_\w{24}"), ("mistral 7B", "[A-Za-z0-9]{9}")])
def test_parser_generates_ids_in_template_format(tokenizers, family, form):
    pieces = (
        get_output_format(tokenizers[0], family).make_parser(TOOLS, None, "").push(format_calls(family, VALID_CALLS))
    )
    assert len({piece.id for piece in pieces if isinstance(piece, CallStart) and re.fullmatch(form, piece.id)}) == 3


def test_grammar_waits_only_for_reasoning_opened_by_prompt(tokenizers):
    tails = ["assistant\n<think>\n", "<think>\n\n</think>\n\n", "What is <think>? assistant\n"]
    assert list(map(get_output_format(tokenizers[0], "hermes").get_reasoning_end, tails)) == ["</think>", None, None]


def test_parser_names_override_template(tokenizers):
    marked, plain = tokenizers
    for tokenizer, family in [(marked, "ministral"), (plain, "mistral 7B")]:
        output_format = OutputSyntax.detect(tokenizer.with_template("{{ messages }}<tool_call>"), "mistral", "mistral")
        reasoning, content, calls = parse_reply(output_format, "[THINK]Hm.[/THINK]" + format_calls(family, VALID_CALLS))
        assert (reasoning, content, decode_arguments(calls)) == ("Hm.", "", VALID_CALLS)
    assert parse_reply(OutputSyntax.detect(plain), "<think>a</think>", "none") == ("", "<think>a</think>", [])
    with pytest.raises(LowbitError, match=r"--tool-call-parser 'xml'.*hermes"):
        OutputSyntax.detect(plain, "xml")


# SentencePiece cannot encode DeepSeek's markers, since it decodes their ▁ as a space.
@pytest.mark.parametrize(
    ("tokenizer_index", "family"),
    [(0, family) for family in (*FAMILIES, None)] + [(1, "hermes"), (1, "ministral"), (1, None)],
)
def test_forced_call_grammar_allows_only_valid_calls(tokenizers, tokenizer_index, family):
    tokenizer, random = tokenizers[tokenizer_index], np.random.default_rng(0)
    output_format, size = get_output_format(tokenizer, family), tokenizer.serialize()[1]
    compiler = GrammarCompiler(tokenizer, size, [tokenizer.eos_token_id])
    for choice, parallel, allows_multiple in [
        ("required", True, True),
        ("required", False, False),
        (NAMED_CHOICE, True, False),
    ]:
        source, counts = output_format.build_constraint(TOOLS, choice, parallel=parallel)["grammar"], []
        for _ in range(12):
            grammar = compiler.compile("grammar", source)
            stream = IncrementalDetokenizer(tokenizer, [1, 99], keep=output_format.markers)
            chunks = []
            while not (grammar.is_exhausted or (grammar.is_satisfied and random.random() < 0.5)):
                token = int(random.choice(np.flatnonzero(grammar.get_allowed_mask(size))))
                assert grammar.accept_token(token), (token, chunks)
                assert len(chunks) < 2000, chunks[:60]
                chunks.append(stream.push(token))
            _, content, calls = parse_reply(output_format, chunks, choice)
            assert content == ""
            assert all(call in VALID_CALLS[choice == NAMED_CHOICE :] for call in decode_arguments(calls))
            counts.append(len(calls))
        assert min(counts) >= 1
        assert (max(counts) > 1) == allows_multiple


@pytest.mark.parametrize("family", ["hermes", "granite", "ministral", "deepseek 3", "deepseek 3.1"])
def test_forced_call_grammar_allows_canonical_tokens(tokenizers, family):
    tokenizer = tokenizers[0]
    source = get_output_format(tokenizer, family).build_constraint(TOOLS, "required")["grammar"]
    grammar = GrammarCompiler(tokenizer, 1, [tokenizer.eos_token_id]).compile("grammar", source, after="</think>")
    assert all(
        map(grammar.accept_token, tokenizer.encode("Hm.</think>\n\n" + format_calls(family, VALID_CALLS), False))
    )
    assert grammar.is_satisfied


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        (TOOLS, "auto", "--tool-call-parser"),
        (TOOLS, "any", "must be 'auto'"),
        (None, "required", "no tools"),
        (TOOLS[:1], NAMED_CHOICE, "not among the tools"),
        (TOOLS * 2, "required", "Two tools"),
        ([{"name": "get"}], "required", r"tools\[0\] must be like"),
        ([{"function": {"name": "get", "parameters": {"type": "string"}}}], "required", "type 'object'"),
    ],
)
def test_parser_refuses_invalid_tools(tokenizers, tools, choice, message):
    with pytest.raises(LowbitError, match=message):
        get_output_format(tokenizers[0], None).make_parser(tools, choice, "")


@pytest.mark.parametrize(
    ("tokenizer_index", "family"),
    [(0, family) for family in ("hermes", "llama", "granite", "ministral", "deepseek 3")] + [(1, "hermes")],
)
def test_strict_grammar_constrains_only_strict_calls(tokenizers, tokenizer_index, family):
    tokenizer, output_format = tokenizers[tokenizer_index], get_output_format(tokenizers[tokenizer_index], family)
    assert output_format.build_strict_constraint(TOOLS, "auto", parallel=True) is None
    tools = [TOOLS[0], {"function": TOOLS[1]["function"] | {"strict": True}}]
    source = output_format.build_strict_constraint(tools, "auto", parallel=True)["grammar"]
    compiled = GrammarCompiler(tokenizer, 1, [tokenizer.eos_token_id]).compile("grammar", source)

    def is_accepted(text):
        grammar = compiled.copy()
        return all(map(grammar.accept_token, tokenizer.encode(text, False))) and grammar.is_satisfied

    valid_calls, invalid_calls = (
        format_calls(family, [*VALID_CALLS, ("get", {"any": 1})]),
        format_calls(family, [("get_day", {"day": "Tue"})]),
    )
    for before in ("", "So [a] {b} <tool 🙂\n", "<think>\nHm.</think>\n\n"):
        assert (is_accepted(before), is_accepted(before + valid_calls), is_accepted(before + invalid_calls)) == (
            True,
            True,
            False,
        )
    if output_format.tool_call_format.bare is not None:
        marker = output_format.tool_call_format.openings[family == "llama"][0]
        assert (is_accepted(valid_calls.removeprefix(marker)), is_accepted(invalid_calls.removeprefix(marker))) == (
            True,
            False,
        )
