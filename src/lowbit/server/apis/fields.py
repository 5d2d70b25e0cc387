"""The refusal of undeclared request fields that would change the result if they were ignored."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from lowbit.server.errors import HttpError

MAX_UNKNOWN_FIELDS = 64

_EMPTY: tuple[Any, ...] = ("", [], {})

# Fields of the APIs of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, Ollama, TGI, Gemini and OpenRouter, under the
# values that leave the result unchanged. A model that declares one of them applies it.
_FIELDS_BY_NEUTRAL_VALUES: list[tuple[tuple[Any, ...], str]] = [
    (
        (),
        "audio web_search_options moderation container chat_template previous_response_id conversation prompt "
        "messages input inputs contents input_ids do_sample thinking think reasoning effort task_budget compaction "
        "thread num_ctx n_keep n_discard n_indent t_max_predict_ms truncate",
    ),
    (
        _EMPTY,
        "tools functions documents mcp_servers structural_tag vllm_xargs media_io_kwargs system instructions suffix "
        "images image_data audio_data video_data multi_modal_data options extra_body parameters model_kwargs "
        "output_config generation_config generationConfig config custom_params template context input_prefix "
        "input_suffix input_extra previous_input_messages kv_transfer_params ec_transfer_params session_params "
        "adapter_id plugins transforms search_parameters data_sources nvext choice choices json ebnf image "
        "input_examples transformations experimental context_management negative_prompt "
        "system_prompt preamble prefill response_fields post_sampling_probs",
    ),
    (
        (False,),
        "use_beam_search echo add_special_tokens background logprobs top_logprobs mirostat top_a dry_multiplier "
        "xtc_probability dynatemp_range smoothing_factor epsilon_cutoff eta_cutoff n_probs min_keep raw watermark "
        "watermarking continue_final_message no_stop_trim safe_prompt enable_search early_stopping defer_loading "
        "return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text return_full_text "
        "return_weight_versions return_hidden_states return_logprob enable_response_messages with_pieces "
        "no_repeat_ngram_size penalty_alpha ban_eos_token token_healing",
    ),
    (
        (1,),
        "n best_of num_beams num_return_sequences n_cmpl length_penalty repeat_penalty typical_p typical tfs tfs_z "
        "guidance_scale encoder_repetition_penalty",
    ),
    ((True,), "add_generation_prompt parallel_tool_calls include_reasoning add_special parse_special add_bos_token"),
    ((-1, 0), "top_n_sigma"),
    ((-1,), "repeat_last_n"),
    (("none", "auto"), "tool_choice function_call"),
    (({"type": "text"},), "response_format"),
    (({}, {"format": {"type": "text"}}), "text"),
    (({"type": "disabled"},), "resumption"),
    ((["text"],), "modalities"),
    (("disabled",), "truncation"),
    (("medium",), "verbosity"),
]
_NEUTRAL_VALUES = {name: values for values, names in _FIELDS_BY_NEUTRAL_VALUES for name in names.split()}

# Any other name with one of these words is taken for a generation setting.
_SETTING_NAME = re.compile(
    r"penal|temperature|sampl|logit|logprob|grammar|schema|regex|guided|constrain|structured|think|reasoning|"
    r"(^|_)(stops?|seed|format|bias|beams?|lora|tokens|length|predict|embeds|eos|json|repetition|banned|bad)(_|$)|"
    r"^(top|min)_"
)
# These have such a word or resemble a declared name, but leave the result unchanged.
_IGNORED_FIELDS = frozenset(["spaces_between_special_tokens", "output_schema", "speed"])

_HINTS = {
    "extra_body": "Put its fields at the top level of the body.",
    "options": "Give its settings as top-level fields, such as max_tokens.",
}


def check_unknown_fields(unknown: Mapping[str, Any], declared: Collection[str]) -> None:
    """Raise for a field that would change the result, or that is nearly a `declared` name. Others pass, as in vLLM."""
    if len(unknown) > MAX_UNKNOWN_FIELDS:
        raise HttpError(400, f"An object has {len(unknown)} unknown fields, and the limit is {MAX_UNKNOWN_FIELDS}.")
    for full_name, value in unknown.items():
        name = full_name[:60]
        if value is None or name in _IGNORED_FIELDS or _is_noop_context_edit(name, value):
            continue
        if name in _NEUTRAL_VALUES:
            if value not in _NEUTRAL_VALUES[name]:
                raise make_unsupported_error(name, _HINTS.get(name, "Leave it out."))
            continue
        snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
        if nearest := difflib.get_close_matches(snake_case_name, declared, n=1, cutoff=0.85):
            raise HttpError(400, f"{name!r} is not a field. Did you mean '{nearest[0]}'?", param=name)
        if _SETTING_NAME.search(snake_case_name) and value not in _EMPTY:
            raise make_unsupported_error(
                name, "Use structured_outputs." if name.startswith("guided_") else "Leave it out."
            )


def make_unsupported_error(name: str, hint: str = "Leave it out.") -> HttpError:
    return HttpError(400, f"{name:.80} is not supported. {hint}", param=name[:80], code="unsupported_parameter")


def _is_noop_context_edit(name: str, value: Any) -> bool:
    """Claude Code sends `context_management` with one edit, which keeps all thinking and so removes nothing."""
    edits = value.get("edits") if name == "context_management" and isinstance(value, dict) else None
    return isinstance(edits, list) and all(
        isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits
    )
