"""Each request field is applied, refused by name, or known to leave the result unchanged."""

import pytest
from anthropic.types.beta import message_create_params as messages_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as responses_params

from lowbit.server.apis.chat import ChatBody
from lowbit.server.apis.completions import CompletionBody
from lowbit.server.apis.messages import MessagesBody
from lowbit.server.apis.responses import ResponsesBody
from lowbit.server.errors import HttpError

MESSAGES = {"messages": [{"role": "user", "content": "a"}]}
BASES = {ChatBody: MESSAGES, MessagesBody: MESSAGES, CompletionBody: {"prompt": "a"}, ResponsesBody: {"input": "a"}}
SDK_FIELDS = {
    *chat_params.CompletionCreateParamsBase.__annotations__,
    *completion_params.CompletionCreateParamsBase.__annotations__,
    *responses_params.ResponseCreateParamsBase.__annotations__,
    *messages_params.MessageCreateParamsBase.__annotations__,
}
VLLM_FIELDS = """
use_beam_search length_penalty watermarking truncate_prompt_tokens logprob_token_ids prompt_logprobs echo documents
add_generation_prompt continue_final_message add_special_tokens chat_template media_io_kwargs return_token_ids
return_token_offsets return_prompt_text kv_transfer_params vllm_xargs repetition_detection thinking_token_budget
include_reasoning prompt_embeds previous_input_messages enable_response_messages cache_salt guided_json
"""
OTHER_FIELDS = """
format options extra_body parameters think num_predict regex ebnf grammar json_schema dynatemp_range samplers lora_path
repeat_penalty enable_thinking generationConfig maxTokens topK max_length stop_words sampling_params do_sample
"""
NO_EFFECT_FIELDS = """
user metadata store service_tier safety_identifier prediction prompt_cache_key prompt_cache_options stream_options
prompt_cache_retention access_programs background_options storage_routing include max_tool_calls betas billing_policy
cache_control diagnostics fallback_credit_token fallbacks inference_geo server_timeout_minutes speed user_profile_id
workspace_id priority request_id session_id stream_interval client_metadata cache_prompt
"""


def check_body(body_type, fields):
    body_type.model_validate(BASES[body_type] | fields).check_fields()


@pytest.mark.parametrize("body_type", BASES)
def test_undeclared_fields_are_refused_by_name_unless_without_effect(body_type):
    no_effect_names = set(NO_EFFECT_FIELDS.split())
    names = {*SDK_FIELDS, *VLLM_FIELDS.split(), *OTHER_FIELDS.split(), *no_effect_names}
    for name in sorted(names - set(body_type.model_fields)):
        if name in no_effect_names:
            check_body(body_type, {name: 7})
        else:
            with pytest.raises(HttpError, match=name):
                check_body(body_type, {name: 7})
        check_body(body_type, {name: None})


@pytest.mark.parametrize(
    ("body_type", "fields", "name"),
    [
        (MessagesBody, {"output_config": {"task_budget": {"total": 5}}}, "task_budget"),
        (MessagesBody, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        (ResponsesBody, {"reasoning": {"max_tokens": 5}}, "max_tokens"),
        (ResponsesBody, {"text": {"grammar": "a"}}, "grammar"),
        (ChatBody, {"response_format": {"type": "text", "regex": "a"}}, "regex"),
    ],
)
def test_nested_fields_are_refused_by_name(body_type, fields, name):
    with pytest.raises(HttpError, match=name):
        check_body(body_type, fields)


@pytest.mark.parametrize(
    ("body_type", "fields"),
    [
        (MessagesBody, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
        (ResponsesBody, {"reasoning": {"effort": "low", "summary": "auto"}, "truncation": "disabled"}),
        (ChatBody, {"options": {}, "extra_body": {}, "repeat_penalty": 1, "spaces_between_special_tokens": False}),
    ],
)
def test_neutral_values_pass(body_type, fields):
    check_body(body_type, fields)
