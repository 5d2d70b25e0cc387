"""`LLM`: the Python API, compatible with vLLM's."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any

from lowbit.api.client import EngineClient
from lowbit.api.input_processor import Prompt
from lowbit.api.loader import load
from lowbit.api.multimodal_inputs import Media, count_item_bytes, extract_media_parts
from lowbit.api.outputs import RequestOutput, unpack_logprobs
from lowbit.api.settings import PathLike, Settings
from lowbit.api.sizing import require_memory
from lowbit.api.worker import is_worker_rank, run_worker
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota
from lowbit.core.validation import refuse_keywords
from lowbit.engine.messages import EngineRequest, Update
from lowbit.engine.sampling_params import SamplingParams
from lowbit.graph.backend import Backend, ModelRunner
from lowbit.text.tokenizer import AssistantTurn, Tokenizer

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_RESERVED_VARIABLES = ("chat_template", "messages", "self", "tokenize")
_RENDER_BYTES_PER_INPUT_BYTE = 12  # three copies of the text, at up to four bytes for each character
_MAX_RENDER_BYTES = 256 << 20


class LLM:
    """A loaded model. `model` is a directory or a Hugging Face id, and `settings` are the keywords of `Settings`.

    Calls from several threads share batches. A server passes `make_request`'s results to `client`.
    """

    def __init__(self, model: PathLike, **settings: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise LowbitError(f"model must be a directory or a Hugging Face id, not {model!r:.60}.")
        parsed_settings = Settings.from_keywords(settings)
        if is_worker_rank(parsed_settings):
            run_worker(model, parsed_settings)
            raise SystemExit(0)
        loaded = load(model, parsed_settings)
        self.runner: ModelRunner = weakref.proxy(loaded.runner)
        self.engine = loaded.engine
        self.backend: Backend = weakref.proxy(loaded.backend)  # so that `close` frees its memory
        self.max_model_len, self.vocab_size = loaded.input_processor.context_length, loaded.input_processor.vocab_size
        self._input_processor, self._defaults = loaded.input_processor, loaded.defaults
        self._close_resources = weakref.finalize(loaded.engine, loaded.resources.close)
        self.client = EngineClient(loaded.engine, loaded.get_failure)

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the threads and the memory without waiting for garbage collection."""
        self.client.close()
        self.engine.close()
        self._close_resources()

    def get_tokenizer(self) -> Tokenizer:
        return self._input_processor.require_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the defaults from generation_config.json. Unless it sets a length, `max_tokens` is None."""
        return self._defaults.clone()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Return a result for each prompt, in order. A failed one has an `error`, which is raised if all failed."""
        is_single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        prompt_list: list[Any] = [prompts] if is_single else list(prompts)
        if not is_single and prompt_list and isinstance(prompt_list[0], Integral):  # the token ids of one prompt
            prompt_list = [prompt_list]
        if sampling_params is None:
            max_tokens = self._defaults.max_tokens or SamplingParams.max_tokens
            sampling_params = self._defaults.with_overrides(max_tokens=max_tokens)
        return self._generate_outputs(prompt_list, len(prompt_list), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Complete one conversation or a list of them. `options` are those of `chat_prompt`."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if is_batch else [messages]
        prompts = (self.chat_prompt(conversation, **options) for conversation in conversations)
        params = self._defaults if sampling_params is None else sampling_params
        return self._generate_outputs(prompts, len(conversations), params, use_tqdm)

    def logits(self, prompt: Prompt) -> Array:
        """Return float32 [T, V]: the logits after each of the prompt's tokens, by the same path as generation."""
        request = self.make_request(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
        num_tokens = len(request.prompt_token_ids)
        hint = "Use prompt_logprobs, or a shorter prompt."
        require_memory(f"The logits of {num_tokens} tokens", num_tokens * self.vocab_size * 4, hint)
        [update] = self._iter_request(replace(request, returns_prompt_logits=True), is_streaming=False)
        assert update.prompt_logits is not None
        return update.prompt_logits

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Generator[Update, None, None]:
        """Yield an update for each token. Closing or dropping the iterator cancels the request."""
        request = self.make_request(prompt, self._defaults if sampling_params is None else sampling_params)
        return self._iter_request(request, is_streaming=True)

    def chat_prompt(self, messages: Conversation, *, cache_salt: str | None = None, **options: Any) -> dict[str, Any]:
        """Return the conversation as a prompt. `options` are those of `render_chat`."""
        text, media, turn = self.render_chat(messages, **options)
        # The template writes any start token itself.
        token_ids = self._input_processor.encode_text(text, media, add_special_tokens=False)
        prompt: dict[str, Any] = {"prompt": text, "prompt_token_ids": token_ids, "assistant_turn": turn}
        if media.items:
            prompt["multi_modal_data"] = media
        if cache_salt is not None:
            prompt["cache_salt"] = cache_salt
        return prompt

    def render_chat(
        self,
        messages: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> tuple[str, Media, AssistantTurn]:
        """Return a conversation's text, its decoded media, and the assistant's turn that it opens or continues."""
        refuse_keywords("chat", unknown, ())
        variables = chat_template_kwargs or {}
        if not isinstance(variables, Mapping) or any(
            not isinstance(key, str) or key in _RESERVED_VARIABLES for key in variables
        ):
            raise LowbitError(
                f"chat_template_kwargs must map names to values, and cannot set {', '.join(_RESERVED_VARIABLES)}."
            )
        options: dict[str, Any] = {
            "tools": tools,
            "add_generation_prompt": not continue_final_message
            if add_generation_prompt is None
            else add_generation_prompt,
            "continue_final_message": continue_final_message,
            **variables,
        }
        quota = get_quota()
        messages, sources = quota.run_work("text", 0, partial(extract_media_parts, messages))
        media = self._input_processor.read_media(sources, mm_processor_kwargs, urls=True)
        tokenizer = self.get_tokenizer()
        render = partial(
            tokenizer.apply_chat_template, messages, tokenize=False, chat_template=chat_template, **options
        )
        workspace_bytes = min(quota.input_bytes * _RENDER_BYTES_PER_INPUT_BYTE, _MAX_RENDER_BYTES)
        text: str = quota.run_work("text", workspace_bytes, render)
        quota.charge_bytes(sys.getsizeof(text))
        has_tools, is_continuation = options["tools"] is not None, bool(options["continue_final_message"])
        return text, media, tokenizer.describe_turn(chat_template, has_tools=has_tools, is_continuation=is_continuation)

    def encode_prompt(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize `text`, and raise as soon as it is known to exceed the context."""
        return self._input_processor.encode_text(text, Media({}), add_special_tokens=add_special_tokens)

    def iter_token_ids(self, text: str, media: Media | None, *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yield consecutive runs of the ids of `text`, which may exceed the context."""
        expanded_text = self._input_processor.expand_text(text, media) if media else text
        return self._input_processor.iter_token_ids(expanded_text, add_special_tokens=add_special_tokens)

    def make_request(self, prompt: Prompt, sampling_params: SamplingParams) -> EngineRequest:
        """Tokenize and validate a prompt, for `client`."""
        return self.make_requests([prompt], sampling_params)[0]

    def make_requests(
        self, prompts: Iterable[Prompt], sampling_params: SamplingParams, *, cache_namespace: bytes = b""
    ) -> list[EngineRequest]:
        """Return requests with one `client_id`. Only equal `cache_namespace` values share cached prefixes."""
        return list(self._input_processor.iter_requests(prompts, repeat(sampling_params), cache_namespace))

    def _generate_outputs(
        self, prompts: Iterable[Prompt], num_prompts: int, params: Params, show_progress: bool
    ) -> list[RequestOutput]:
        params_list: Sequence[Any] = params if isinstance(params, Sequence) else [params] * num_prompts
        if len(params_list) != num_prompts:
            raise LowbitError(
                f"There are {num_prompts} prompts and {len(params_list)} sampling_params. "
                "Pass one SamplingParams, or one for each prompt."
            )
        outputs: list[RequestOutput] = []
        requests = self._input_processor.iter_requests(prompts, params_list)
        num_sequences = sum(item.n for item in params_list if isinstance(item, SamplingParams))
        with _track_progress(num_sequences, show_progress) as advance_progress:
            while len(outputs) < num_prompts:
                outputs += self._run_requests(self._take_requests(requests), advance_progress)
        if outputs and all(output.error for output in outputs):
            raise LowbitError(outputs[0].error)
        return outputs

    def _take_requests(self, requests: Iterator[EngineRequest]) -> list[EngineRequest]:
        """Return the remaining requests, or fewer if their images would take too much memory."""
        selected, num_bytes = [], 0
        for request in requests:
            selected.append(request)
            num_bytes += count_item_bytes(placeholder.mm_item for placeholder in request.mm_items)
            if self._input_processor.media and num_bytes > self._input_processor.media.budget // 4:
                break
        return selected

    def _run_requests(
        self, requests: Sequence[EngineRequest], advance_progress: Callable[[], None]
    ) -> list[RequestOutput]:
        results = {request.request_id: RequestOutput.from_request(request) for request in requests}
        tokenizers = {request.request_id: self._get_logprob_tokenizer(request) for request in requests}
        with closing(self.client.iter_updates(requests, is_streaming=False)) as updates:
            for update in updates:
                unpack_logprobs(update, tokenizers[update.request_id])
                results[update.request_id].add_update(update)
                if update.finish_reason:
                    advance_progress()
        return list(results.values())

    def _iter_request(self, request: EngineRequest, *, is_streaming: bool) -> Generator[Update, None, None]:
        """Yield the updates of `request`, and raise its error."""
        tokenizer = self._get_logprob_tokenizer(request)
        with closing(self.client.iter_updates([request], is_streaming=is_streaming)) as updates:
            for update in updates:
                if update.error:
                    raise LowbitError(update.error)
                unpack_logprobs(update, tokenizer)
                yield update

    def _get_logprob_tokenizer(self, request: EngineRequest) -> Tokenizer | None:
        return self._input_processor.tokenizer if request.params.detokenize else None


@contextmanager
def _track_progress(total: int, is_enabled: bool) -> Iterator[Callable[[], None]]:
    if not (is_enabled and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task("Generating", total=total)
        yield lambda: bar.advance(task)
