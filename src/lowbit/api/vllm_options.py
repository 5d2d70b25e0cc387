"""The options of vLLM that lowbit ignores or refuses, for both the command's flags and `LLM`'s keywords."""

_CHUNKED = "long prompts are always prefilled in chunks, with the same result"
_NOT_LOGGED = "requests are not logged"

IGNORED_SWITCHES = {
    "trust_remote_code": "no code from a model's directory is ever run",
    "enable_chunked_prefill": _CHUNKED,
    "enable_auto_tool_choice": "the model may always choose to call a tool",
    "enable_prompt_tokens_details": "cached tokens are always counted",
    "disable_uvicorn_access_log": _NOT_LOGGED,
    "disable_log_requests": _NOT_LOGGED,
    "enable_log_requests": _NOT_LOGGED,
}
"""Boolean options, each with the reason why it has no effect."""

IGNORED_OPTIONS = {
    "swap_space": "a preempted request is computed again, not swapped",
    "block_size": "the size of cache blocks is fixed",
    "uvicorn_log_level": _NOT_LOGGED,
    "distributed_executor_backend": "ranks are always plain processes",
}
"""The same for options that take a value."""

REFUSED_SWITCHES = ("enable_lora",)
"""Boolean options that are refused when true."""

REFUSED_OPTIONS = {
    "data_parallel_size": ("1",),
    "load_format": ("auto", "safetensors"),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
    "lora_modules": (),
    "ssl_ca_certs": (),
    "ssl_cert_reqs": ("0",),
}
"""Options that are refused unless their value, as text, is one of these."""


def get_refusal_hint(name: str) -> str:
    accepted_values = REFUSED_OPTIONS.get(name)
    return f"Use {' or '.join(accepted_values)}." if accepted_values else "Leave it out."


def is_refused(name: str, value: object) -> bool:
    if name in REFUSED_SWITCHES:
        return bool(value)
    if name not in REFUSED_OPTIONS or value is None:
        return False
    accepted_values = REFUSED_OPTIONS[name]
    return str(value) not in accepted_values if accepted_values else bool(value)
