import json

import pytest
from transformers import AutoTokenizer

from lowbit.core.errors import LowbitError
from lowbit.text import sandbox
from lowbit.text.template import ChatTemplate
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import TEMPLATE, write_tokenizer

CHAT = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Un café?", "name": None},
    {"role": "assistant", "content": "Here it is: ", "reasoning": "easy"},
]
TOOLS = [{"name": "z<é>", "about": {"b": 1, "a": None}}]
ALL_HELPERS_TEMPLATE = """\
{{ bos_token }}{{ strftime_now("%Y") }} {{ image_token }}{{ mood }}{{ documents is none }}
{% if tools %}
    {{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ "-" * 3 }}{{ 2 ** 3 + 1 }}
{% endif %}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% elif loop.index > 9 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}
    {{ seen.count }} {{ message.name }}{{ message.reasoning_content }} {{ message.content | trim }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
"""
PARTS_TEMPLATE = """\
{% for message in messages %}
{% if message.content is string %}{{ message.content }}
{% else %}{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endif %}.
{% endfor %}"""
IMAGE_TEMPLATE = """\
{% for message in messages %}{% for part in message.content %}
{{ part.text if part.type == "text" else "<" + part.type + ">" if part.type }}{% endfor %}{% endfor %}"""
DOUBLING = (
    "{{% set n = namespace(text=messages[0].content + 'a', number=3) %}}"
    "{{% for _ in range(25) %}}{{% set {}{{% endfor %}}"
)
PARTS = [{"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def assert_equals_transformers(directory, messages, **options):
    expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(messages, return_dict=False, **options)
    assert Tokenizer.load(directory).apply_chat_template(messages, **options) == expected


@pytest.mark.parametrize("template", [TEMPLATE, ALL_HELPERS_TEMPLATE], ids=["plain", "every helper"])
@pytest.mark.parametrize(
    "options",
    [{}, {"add_generation_prompt": True}, {"continue_final_message": True}, {"tools": TOOLS, "mood": "calm"}],
)
def test_ids_equal_transformers(tmp_path, template, options):
    write_tokenizer(tmp_path, chat_template=template, image_token="<|turn|>")
    assert_equals_transformers(tmp_path, CHAT, **options)


def test_template_does_not_duplicate_bos(tokenizer):
    assert tokenizer.apply_chat_template(CHAT).count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_named_templates_match_transformers(tmp_path, tools):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": ALL_HELPERS_TEMPLATE}]
    assert_equals_transformers(write_tokenizer(tmp_path, chat_template=named), CHAT, tools=tools)


def test_jinja_file_takes_precedence_and_accepts_crlf(tmp_path):
    path = write_tokenizer(tmp_path) / "chat_template.jinja"
    path.write_text(ALL_HELPERS_TEMPLATE)
    assert_equals_transformers(tmp_path, CHAT)
    expected = Tokenizer.load(tmp_path).apply_chat_template(CHAT)
    path.write_bytes(ALL_HELPERS_TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Tokenizer.load(tmp_path).apply_chat_template(CHAT) == expected


def test_template_loads_from_chat_template_json(tmp_path, tokenizer):
    write_tokenizer(tmp_path, chat_template=None)
    with pytest.raises(LowbitError, match=r"no chat template.*--chat-template"):
        Tokenizer.load(tmp_path).apply_chat_template(CHAT)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert Tokenizer.load(tmp_path).apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)


@pytest.mark.parametrize(
    ("config", "tools", "expected"),
    [({}, None, "own"), ({"vision_config": {}}, None, "processor"), ({"vision_config": {}}, TOOLS, "own")],
)
def test_vision_model_uses_processor_template_except_for_tools(tmp_path, config, tools, expected):
    write_tokenizer(tmp_path, chat_template="{% if messages or tools %}own{% endif %}")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages and 'processor' }}"}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Tokenizer.load(tmp_path).apply_chat_template(CHAT, tools=tools, tokenize=False) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a chat template"),
        ("Entry not found", "not a chat template"),
        ("version https://git-lfs.github.com/spec/v1\n", r"chat_template\.jinja is a Git LFS pointer"),
    ],
)
def test_corrupt_template_file_is_refused(tmp_path, text, message):
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_text(text)
    with pytest.raises(LowbitError, match=message):
        Tokenizer.load(tmp_path).apply_chat_template(CHAT)


@pytest.mark.parametrize("options", [{}, {"continue_final_message": True}])
def test_content_parts_reach_template_that_supports_them(tmp_path, options):
    assert_equals_transformers(write_tokenizer(tmp_path, chat_template=PARTS_TEMPLATE), PARTS, **options)


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ '' + m.content }}", "{{ m.content if m.content is string else '' }}"]
)
def test_content_parts_are_joined_for_text_template(tokenizer, body):
    custom_tokenizer = tokenizer.with_template("{% for m in messages %}" + body + "{% endfor %}")
    assert custom_tokenizer.apply_chat_template(PARTS, tokenize=False) == "one\ntwo"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ("Hello", "list"),
        (["Hello"], r"messages\[0\]"),
        ([{"role": "wizard", "content": "a"}], "Unknown role: wizard"),
        ([{"role": "user", "content": 3}], "text or a list"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        ([{"role": "user", "content": [{"type": "image"}]}], "takes only text"),
        ([{"role": "assistant", "tool_calls": "get"}], "must be a list"),
        ([{"role": "assistant", "tool_calls": [{"name": "get"}]}], r"tool_calls\[0\] must be like"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "get", "arguments": "{"}}]}], "not valid JSON"),
    ],
)
def test_invalid_conversation_is_refused(tokenizer, messages, message):
    with pytest.raises(LowbitError, match=message):
        tokenizer.apply_chat_template(messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages * 10**9 }}", "more than"),
        ("{{ messages | length ** (10 ** 9) }}", "more than"),
        ("{% for _ in range(99999) %}{{ messages[0].content * 999 }}{% endfor %}", "more than"),
        (DOUBLING.format("n.text = n.text ~ n.text %}"), "more than .* characters"),
        (DOUBLING.format("n.text %}{{ n.text }}{{ n.text }}{% endset %}"), "more than .* characters"),
        (DOUBLING.format("n.text = n.text.replace('a', 'aa') %}"), "more than .* characters"),
        (DOUBLING.format("n.text = [n.text, n.text] | join %}"), "more than .* characters"),
        (DOUBLING.format("n.number = n.number * n.number %}"), "more than .* characters"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("chatml.jinja", "not a chat template"),
    ],
)
def test_sandbox_enforces_limits(tokenizer, source, message):
    with pytest.raises(LowbitError, match=message):
        tokenizer.with_template(source).apply_chat_template(CHAT)


@pytest.mark.parametrize(
    "source",
    [
        "{% set all = range(99999) %}{% for _ in all %}{% for _ in all if false %}{% endfor %}{% endfor %}",
        "{% macro twice(n) %}{% if n %}{{ twice(n - 1) }}{{ twice(n - 1) }}{% endif %}{% endmacro %}{{ twice(60) }}",
    ],
)
def test_sandbox_times_out_without_output(tokenizer, monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(LowbitError, match="seconds"):
        tokenizer.with_template(source + "{{ messages }}").apply_chat_template(CHAT)


def test_image_parts_reach_template(tmp_path):
    parts = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "video"}]
    write_tokenizer(tmp_path, chat_template=IMAGE_TEMPLATE)
    assert_equals_transformers(tmp_path, [{"role": "user", "content": parts}])
    with pytest.raises(LowbitError, match="ends in an image"):
        Tokenizer(tmp_path).apply_chat_template([{"role": "user", "content": parts}], continue_final_message=True)


def test_string_content_reaches_parts_only_template(tokenizer):
    custom_tokenizer = tokenizer.with_template(IMAGE_TEMPLATE)
    assert custom_tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False) == "Hello"


def make_tool_conversation(arguments, content=None, call_id="a1b2c3d4e"):
    call = {"id": call_id, "type": "function", "function": {"name": "get", "arguments": arguments}}
    return [
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Sunny"},
    ]


CALLS_AS_JSON = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
ARGUMENTS = '{"town": "Zürich", "days": [1, 2]}'


@pytest.mark.parametrize(
    ("body", "content"),
    [
        ("{{ m.content }}" + CALLS_AS_JSON, None),
        ("{{ m.content is defined }}" + CALLS_AS_JSON, None),
        ("{{ m.content.strip() }}" + CALLS_AS_JSON, ""),
        ("{{ m.role + m.content }}", ""),
    ],
)
def test_tool_call_history_matches_transformers(tmp_path, body, content):
    write_tokenizer(tmp_path, chat_template="{% for m in messages %}" + body + "{{ m.tool_call_id }}{% endfor %}")
    native = make_tool_conversation(json.loads(ARGUMENTS), content)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(native)["input_ids"]
    for messages in (make_tool_conversation(ARGUMENTS), native):
        assert Tokenizer(tmp_path).apply_chat_template(messages) == expected


def test_tool_call_history_supports_string_arguments_and_null_content(tokenizer):
    body = "{% if m.content is none %}{% set f = m.tool_calls[0].function %}{{ f.name + f.arguments }}{% endif %}"
    custom_tokenizer = tokenizer.with_template("{% for m in messages %}" + body + "{% endfor %}")
    for messages in (make_tool_conversation(ARGUMENTS), make_tool_conversation(json.loads(ARGUMENTS), "")):
        assert custom_tokenizer.apply_chat_template(messages, tokenize=False) == "get" + ARGUMENTS


def test_granite_tool_calls_render_as_content(tokenizer):
    custom_tokenizer = tokenizer.with_template("{# <|tool_call|> #}{{ '' + messages[1].content }}")
    text = custom_tokenizer.apply_chat_template(make_tool_conversation(ARGUMENTS), tokenize=False)
    assert text == '<|tool_call|>[{"name": "get", "arguments": ' + ARGUMENTS + "}]"


def test_call_ids_are_normalized_for_mistral(tokenizer):
    custom_tokenizer = tokenizer.with_template(
        "[TOOL_CALLS] {{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    )
    _, call_id, result_id = custom_tokenizer.apply_chat_template(
        make_tool_conversation("", call_id="toolu_01"), tokenize=False
    ).split()
    assert (call_id, len(call_id), call_id.isalnum()) == (result_id, 9, True)
    assert (
        custom_tokenizer.apply_chat_template(make_tool_conversation(""), tokenize=False)
        == "[TOOL_CALLS] a1b2c3d4e a1b2c3d4e"
    )


@pytest.mark.parametrize("source", ["{{ messages }}{% if %}", "{{ messages[0].nothing.here }}"])
def test_broken_template_reports_its_own_error(source):
    with pytest.raises(LowbitError, match=r"not valid Jinja|cannot render"):
        ChatTemplate(source, {}).render([{"role": "user", "content": [{"type": "image"}]}], {})
