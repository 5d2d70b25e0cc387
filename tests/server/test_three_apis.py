"""Tools, reasoning and formats in each chat API. The weights are random, so a grammar determines the output."""

import json
from dataclasses import dataclass, field
from itertools import groupby

import httpx
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from lowbit.core.batch import BLOCK_TOKENS
from tests.server.process import serving
from tests.support.chat_model import TOOL_TEMPLATE

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
NAMES = ("sun", "rain")
QUESTION = [{"role": "user", "content": "Well?"}]
CHAT_TOOLS = [{"type": "function", "function": {"name": n, "description": "", "parameters": CITY}} for n in NAMES]
RESPONSES_TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in NAMES]
MESSAGES_TOOLS = [{"name": name, "input_schema": CITY} for name in NAMES]
MESSAGES_EVENT, RESPONSES_EVENT = TypeAdapter(RawMessageStreamEvent), TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(chat_directory):
    with serving(
        chat_directory, "--served-model-name", "tiny", "--threads", 1, "--chat-template", TOOL_TEMPLATE
    ) as run:
        yield run
        assert "Traceback" not in run.log.read_text()


@pytest.fixture(scope="module")
def clients(server):
    with server.client() as openai, server.anthropic() as anthropic:
        yield openai, anthropic


@dataclass
class ParsedOutput:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    finish_reason: str = "stop"


def call_chat(clients, stream, *, choice="auto", parallel=True, schema=None, **extra):
    forced = {"type": "function", "function": {"name": choice}} if choice in NAMES else choice
    options = {"tools": CHAT_TOOLS, "tool_choice": forced, "parallel_tool_calls": parallel, "extra_body": extra}
    if schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    if stream:
        with clients[0].chat.completions.stream(model="tiny", messages=QUESTION, **options) as events:
            for event in events:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            response = events.current_completion_snapshot
    else:
        response = clients[0].chat.completions.create(model="tiny", messages=QUESTION, **options)
        ChatCompletion.model_validate(response.to_dict())
    message, finish_reason = response.choices[0].message, response.choices[0].finish_reason
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    assert (finish_reason == "tool_calls") == bool(calls)
    return ParsedOutput(
        getattr(message, "reasoning", "") or "", message.content or "", calls, "stop" if calls else finish_reason
    )


def call_responses(clients, stream, *, choice="auto", parallel=True, schema=None, **extra):
    forced = {"type": "function", "name": choice} if choice in NAMES else choice
    options = {"tools": RESPONSES_TOOLS, "tool_choice": forced, "parallel_tool_calls": parallel, "extra_body": extra}
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    response = clients[0].responses.create(model="tiny", input="Well?", stream=stream, **options)
    if stream:
        events = [RESPONSES_EVENT.validate_python(event.to_dict()) for event in response]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    Response.model_validate(response.to_dict())
    return ParsedOutput(
        "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
        response.output_text,
        [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"],
        {"completed": "stop", "incomplete": "length"}[response.status],
    )


def call_messages(clients, stream, *, choice="auto", parallel=True, schema=None, max_tokens=500, **extra):
    forced = {"type": "tool", "name": choice} if choice in NAMES else {"type": choice.replace("required", "any")}
    options = {"model": "tiny", "messages": QUESTION, "max_tokens": max_tokens, "tools": MESSAGES_TOOLS}
    options |= {"tool_choice": forced | {"disable_parallel_tool_use": not parallel}, "extra_body": extra}
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if stream:
        with clients[1].messages.stream(**options) as events:
            response = events.get_final_message()
    else:
        response = clients[1].messages.create(**options)
        Message.model_validate(response.to_dict())
    calls = [(block.name, block.input) for block in response.content if block.type == "tool_use"]
    assert (response.stop_reason == "tool_use") == bool(calls)
    return ParsedOutput(
        "".join(block.thinking for block in response.content if block.type == "thinking"),
        "".join(block.text for block in response.content if block.type == "text"),
        calls,
        "length" if response.stop_reason == "max_tokens" else "stop",
    )


API_MODES = [(api, stream) for api in (call_chat, call_responses, call_messages) for stream in (False, True)]
for_each_api_mode = pytest.mark.parametrize(("api", "stream"), API_MODES)


def make_forced_output(reasoning, text, calls):
    tags = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': values})}\n</tool_call>" for name, values in calls]
    return {"choice": [(f"<think>{reasoning}</think>" if reasoning else "") + text + "\n".join(tags)]}


def allow_prefixes(forced):
    """Allow every prefix of the text, since a stop string applies only where the grammar is satisfied."""
    [text] = forced["choice"]
    return {"structured_outputs": {"choice": [text[: n + 1] for n in range(len(text))]}, "logit_bias": {2: -100}}


short_texts = st.text('aé🙂<"\\', max_size=5)
call_lists = st.lists(st.tuples(st.sampled_from(NAMES), st.fixed_dictionaries({"city": short_texts})), max_size=2)


@settings(max_examples=10)
@given(reasoning=short_texts, text=short_texts, calls=call_lists, seed=st.integers(0, 99))
def test_all_apis_parse_output_identically(clients, reasoning, text, calls, seed):
    """The seed determines the tokenization of the text."""
    text = text or "a"
    forced = make_forced_output(reasoning, text, calls)
    for api, stream in API_MODES:
        assert api(clients, stream, structured_outputs=forced, seed=seed) == ParsedOutput(reasoning, text, calls)


@for_each_api_mode
def test_stop_string_ends_output_before_tool_call(clients, api, stream):
    forced = make_forced_output("hm", "so 🙂 END no", [("sun", {})])
    assert api(clients, stream, stop=["🙂 END"], **allow_prefixes(forced)) == ParsedOutput("hm", "so ")


@for_each_api_mode
@pytest.mark.parametrize("choice", ["required", "rain"])
def test_tool_choice_forces_call(clients, api, stream, choice):
    output = api(clients, stream, choice=choice, parallel=False)
    [(name, arguments)] = output.calls
    assert name in (NAMES if choice == "required" else [choice])
    assert (arguments["city"] in ("Oslo", "Köln"), output.text) == (True, "")


@for_each_api_mode
def test_tool_choice_none_returns_call_as_text(clients, api, stream):
    forced = make_forced_output("", "", [("sun", {})])
    assert api(clients, stream, choice="none", structured_outputs=forced) == ParsedOutput(text=forced["choice"][0])


@for_each_api_mode
def test_schema_still_allows_tool_call(clients, llm, api, stream):
    def generate_starting_with(letter):
        [token] = llm.get_tokenizer().encode(letter, add_special_tokens=False)
        return api(clients, stream, schema=CITY, parallel=False, logit_bias={token: 100})

    assert json.loads(generate_starting_with("{").text)["city"] in ("Oslo", "Köln")
    assert len(generate_starting_with("<").calls) == 1


@for_each_api_mode
def test_truncated_output_reports_length(clients, api, stream):
    output = api(clients, stream, structured_outputs=make_forced_output("a" * 50, "b", []), max_tokens=20)
    assert (set(output.reasoning), output.text, output.finish_reason) == ({"a"}, "", "length")


def test_schema_waits_for_reasoning_opened_by_prompt(clients, llm):
    [token] = llm.get_tokenizer().encode("z", add_special_tokens=False)
    output = call_chat(clients, False, schema=CITY, reasoning_effort="low", logit_bias={token: 100}, max_tokens=5)
    assert output == ParsedOutput("zzzzz", finish_reason="length")


def test_reasoning_can_be_omitted(clients):
    forced = make_forced_output("hm", "so", [])
    assert call_chat(clients, True, structured_outputs=forced, include_reasoning=False) == ParsedOutput(text="so")


def test_sdk_clients_parse_structured_output(clients):
    class Forecast(BaseModel):
        sunny: bool

    openai, anthropic = clients
    forecasts = [
        openai.chat.completions.parse(model="tiny", messages=QUESTION, response_format=Forecast)
        .choices[0]
        .message.parsed,
        openai.responses.parse(model="tiny", input="a", text_format=Forecast).output_parsed,
        anthropic.messages.parse(model="tiny", messages=QUESTION, max_tokens=300, output_format=Forecast).parsed_output,
    ]
    with openai.responses.stream(model="tiny", input="a", text_format=Forecast) as events:
        forecasts.append(events.get_final_response().output_parsed)
    assert [type(forecast) for forecast in forecasts] == [Forecast] * 4


def test_each_api_renders_history_to_same_prompt(clients, http):
    openai, anthropic = clients
    first = {
        "model": "tiny",
        "extra_body": {"structured_outputs": make_forced_output("hm", "so", [("sun", {"city": "Oslo"})])},
    }
    message = openai.chat.completions.create(messages=QUESTION, tools=CHAT_TOOLS, **first).choices[0].message
    items = openai.responses.create(input="Well?", tools=RESPONSES_TOOLS, **first).output
    blocks = anthropic.messages.create(messages=QUESTION, tools=MESSAGES_TOOLS, max_tokens=200, **first).content

    turns = [{"role": "developer", "content": "Be brief."}, *QUESTION, message.to_dict()]
    turns.append({"role": "tool", "tool_call_id": "7", "content": "dry"})
    tokens = http.post("/tokenize", json={"messages": turns, "tools": CHAT_TOOLS}).json()["tokens"]
    prompt = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    call = '<tool_call>{"name": "sun", "arguments": {"city": "Oslo"}}</tool_call>'
    assert f"system: Be brief.</s>\n<|turn|>user: Well?</s>\n<|turn|>assistant: <think>hm</think>so{call}" in prompt
    assert prompt.endswith("tool: 7dry</s>\n<|turn|>assistant: ")
    openai.chat.completions.create(model="tiny", messages=turns, tools=CHAT_TOOLS, max_tokens=1)

    # The prefix cache hits all of a prompt's full blocks only if its tokens are the same.
    result = {"type": "function_call_output", "call_id": "7", "output": "dry"}
    usage = openai.responses.create(
        model="tiny",
        instructions="Be brief.",
        input=[*QUESTION, *items, result],
        tools=RESPONSES_TOOLS,
        max_output_tokens=1,
    ).usage
    cached = usage.input_tokens_details.cached_tokens
    assert (usage.input_tokens, len(tokens) - cached <= BLOCK_TOKENS) == (len(tokens), True)

    result = {"type": "tool_result", "tool_use_id": "7", "content": "dry"}
    turns = [*QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    again = {"model": "tiny", "system": "Be brief.", "messages": turns, "tools": MESSAGES_TOOLS}
    assert anthropic.messages.count_tokens(**again).input_tokens == len(tokens)
    usage = anthropic.messages.create(**again, max_tokens=1).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (cached, len(tokens) - cached)


def test_messages_stream_matches_sdk_event_types(clients):
    extra = {"structured_outputs": make_forced_output("hm", "so", [("sun", {})])}
    stream = clients[1].messages.create(
        model="tiny", messages=QUESTION, tools=MESSAGES_TOOLS, max_tokens=200, stream=True, extra_body=extra
    )
    kinds = [MESSAGES_EVENT.validate_python(event.to_dict()).type for event in stream]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [kind for kind, _ in groupby(kinds)] == ["message_start", *block * 3, "message_delta", "message_stop"]


def test_messages_continues_assistant_turn_and_reports_stop_sequence(clients, http):
    turns = [*QUESTION, {"role": "assistant", "content": "It is"}]
    extra = allow_prefixes(make_forced_output("", "a,b", []))
    response = clients[1].messages.create(
        model="tiny", messages=turns, max_tokens=9, stop_sequences=[","], extra_body=extra
    )
    assert (response.content[0].text, response.stop_reason, response.stop_sequence) == ("a", "stop_sequence", ",")
    open_ended = {"prompt": "<|turn|>user: Well?</s>\n<|turn|>assistant: It is", "add_special_tokens": False}
    count = http.post("/tokenize", json=open_ended).json()["count"]
    assert response.usage.input_tokens + response.usage.cache_read_input_tokens == count


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_unenforceable_strict_tool_is_refused(server, route):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    for strict, status in ((False, 200), (True, 400)):
        tool = {"type": "function", "name": "f", "parameters": schema, "strict": strict}
        body = {
            "chat/completions": {"messages": QUESTION, "tools": [{"function": tool}]},
            "responses": {"input": QUESTION, "tools": [tool]},
            "messages": {"messages": QUESTION, "tools": [{"name": "f", "input_schema": schema, "strict": strict}]},
        }[route]
        response = httpx.post(f"{server.url}/v1/{route}", json=body | {"max_tokens": 2}, timeout=60)
        assert response.status_code == status
    assert "uniqueItems" in response.json()["error"]["message"]


def test_reasoning_ends_at_token_budget(clients, llm):
    [token] = llm.get_tokenizer().encode("z", add_special_tokens=False)
    options = {"choice": "none", "logit_bias": {token: 100}, "max_tokens": 30}
    for output in (
        call_messages(clients, False, thinking={"type": "enabled", "budget_tokens": 4}, **options),
        call_chat(clients, True, reasoning_effort="low", thinking_token_budget=4, **options),
    ):
        assert (output.reasoning, set(output.text)) == ("zzzz", {"z"})
    assert call_chat(clients, False, thinking_token_budget=4, **options).text == "z" * 30


@pytest.mark.parametrize(
    "structured_outputs",
    [{"json": CITY, "disable_any_whitespace": True}, {"json": json.dumps(CITY)}, {"json": CITY, "regex": None}],
)
def test_json_format_allows_call_or_content(clients, llm, structured_outputs):
    def call_with_bias(text):
        token_id = llm.get_tokenizer().encode(text, add_special_tokens=False)[0]
        options = {"structured_outputs": structured_outputs, "logit_bias": {token_id: 100}}
        return call_chat(clients, False, parallel=False, **options)

    assert len(call_with_bias("<tool_call>").calls) == 1
    assert json.loads(call_with_bias("{").text)["city"] in ("Oslo", "Köln")


def test_json_object_schema_is_enforced(clients):
    output = call_chat(clients, False, choice="none", response_format={"type": "json_object", "schema": CITY})
    assert json.loads(output.text)["city"] in ("Oslo", "Köln")
