import json
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit import LowbitError
from lowbit.text import grammar as grammar_module
from lowbit.text.grammar import MAX_GRAMMAR_CHARACTERS, MAX_WHITESPACE, GrammarCompiler
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer

PADDED_VOCAB_SIZE = 600
END_IDS = [2, 3]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 3, "maximum": 90}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param()))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, PADDED_VOCAB_SIZE, END_IDS)


def matches_schema(text):
    value = json.loads(text)
    return list(value) == ["name", "age"] and len(value["name"] + "") <= 5 and value["age"] in range(3, 91)


def generate_random_match(grammar, tokenizer, seed):
    rng = random.Random(seed)
    text = b""
    while len(tokens := np.flatnonzero(grammar.get_allowed_mask(PADDED_VOCAB_SIZE))):
        assert 3 < tokens[0] <= tokens[-1] < 512, "no special token, and no padding"
        token = int(rng.choice(tokens))
        assert grammar.accept_token(token)
        text += tokenizer.token_bytes(token)
    assert grammar.is_satisfied
    return text.decode()


def find_token(tokenizer, piece):
    return next(token for token in range(512) if tokenizer.token_bytes(token) == piece)


@settings(max_examples=15)
@given(st.integers(0, 999), st.booleans())
def test_grammar_output_matches_schema(compiler, tokenizer, seed, one_line):
    text = generate_random_match(compiler.compile("json", SCHEMA, one_line=one_line), tokenizer, seed)
    assert matches_schema(text)
    assert not one_line or text.startswith('{"name": "')


@settings(max_examples=25)
@given(st.lists(st.text(max_size=4), min_size=1, max_size=4), st.integers(0, 999))
def test_grammar_output_is_one_of_choices(compiler, tokenizer, choices, seed):
    assert generate_random_match(compiler.compile("choice", choices), tokenizer, seed) in choices


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("regex", r"(no|yes)/[0-9]{2}"),
        ("grammar", '\ufeff# answer\r\nroot ::= word "/" [0-9] [0-9]\r\nword ::= "no" | "yes"\r\n'),
        ("grammar", '?start: word "/" /[0-9]{2}/\nword: "no" | "yes"'),
    ],
)
def test_grammar_supports_each_notation(compiler, tokenizer, form, value):
    assert re.fullmatch(r"(no|yes)/[0-9]{2}", generate_random_match(compiler.compile(form, value), tokenizer, 0))


def test_grammar_bounds_whitespace_despite_schema_options(compiler, tokenizer):
    grammar = compiler.compile("json", {"type": "object", "x-guidance": {"whitespace_pattern": " +"}})
    assert grammar.accept_token(find_token(tokenizer, b"{"))
    space = find_token(tokenizer, b" ")
    assert sum(grammar.accept_token(space) for _ in range(200)) == MAX_WHITESPACE


def test_grammar_starts_after_marker_inside_token(compiler, tokenizer):
    grammar = compiler.compile("regex", "e!", after="? th")
    assert not any(grammar.accept_token(token) for token in (*END_IDS, PADDED_VOCAB_SIZE - 1))
    assert all(grammar.accept_token(find_token(tokenizer, piece)) for piece in (b"z", b" the", b"?"))
    assert not grammar.is_satisfied
    assert grammar.accept_token(find_token(tokenizer, b" the"))
    assert generate_random_match(grammar, tokenizer, 0) == "!"


@pytest.mark.parametrize(
    ("form", "value", "message"),
    [
        ("json", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ("json", {"$ref": "#"}, "nothing satisfies"),
        ("json", {"const": {1, 2}}, "set"),
        ("json", "[]", "JSON object"),
        ("json", "{", "column"),
        pytest.param("json", "[" * 100_000, "recursion|nest|Stack|Expecting", id="nested"),
        ("json", {"title": "a" * MAX_GRAMMAR_CHARACTERS}, str(MAX_GRAMMAR_CHARACTERS)),
        pytest.param("json", {"items": {"pattern": "a?" * 9000}}, "18000 characters", id="pattern"),
        pytest.param("json", {"patternProperties": {"a?" * 9000: {}}}, "18000 characters", id="keys"),
        pytest.param("grammar", f"start: /{'a?' * 100_000}/", "too big", id="lark"),
        ("regex", "(?=a)b", "look"),
        ("regex", "\ud800", "surrogate"),
        ("grammar", "root ::= other", "other"),
    ],
)
def test_compiler_refuses_unenforceable_grammar(compiler, form, value, message):
    with pytest.raises(LowbitError, match=f"(?s)structured_outputs.{form}.*({message})"):
        compiler.compile(form, value)


def test_compiler_handles_long_reference_chain(compiler, tokenizer):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(5000)} | {"5000": {"const": 7}}
    assert generate_random_match(compiler.compile("json", {"$ref": "#/$defs/0", "$defs": chain}), tokenizer, 0) == "7"


def test_grammar_allows_literal_space_marker(compiler, tokenizer):
    grammar = compiler.compile("choice", ["▁"])
    for byte in "▁".encode():
        [token] = grammar.find_alternative_tokens().tolist()
        assert (tokenizer.token_bytes(token), grammar.accept_token(token)) == (bytes([byte]), True)
    assert grammar.is_exhausted


def test_compiler_converts_large_gbnf_in_child_process(compiler, tokenizer, monkeypatch):
    monkeypatch.setattr(grammar_module, "grammar_from", None)
    rules = "# padding\n" * 1000 + 'root ::= "é" digit\n'
    assert generate_random_match(compiler.compile("grammar", rules + 'digit ::= "7"'), tokenizer, 0) == "é7"
    with pytest.raises(LowbitError, match="'digit' not found"):
        compiler.compile("grammar", rules)
    monkeypatch.setattr(grammar_module, "MAX_GBNF_SECONDS", 0)
    with pytest.raises(LowbitError, match="takes over 0 seconds"):
        compiler.compile("grammar", rules + 'digit ::= "8"')


def test_ambiguous_grammar_fails_at_token_time_limit(compiler, tokenizer, monkeypatch):
    monkeypatch.setattr(grammar_module, "MAX_TOKEN_SECONDS", 0.002)
    grammar = compiler.compile("grammar", 'root ::= x\nx ::= x x x x | x x | "a" | ""')
    token = find_token(tokenizer, b"a")
    with pytest.raises(LowbitError, match="less ambiguous"):
        all(grammar.accept_token(token) for _ in range(1000))


def test_cache_salt_separates_compiled_grammars(compiler):
    first, second, third = (compiler.compile("regex", "a+", cache_salt=salt)._compiled for salt in (b"a", b"b", b"a"))
    assert first is third is not second


@pytest.mark.parametrize(("title_length", "is_cached"), [(10, True), (10_000, False)])
def test_compiler_caches_few_large_grammars(compiler, title_length, is_cached):
    schemas = [{"const": value, "title": "a" * title_length} for value in (1, 2, 3, 1)]
    first, *_, last = (compiler.compile("json", schema)._compiled for schema in schemas)
    assert (first is last) == is_cached
