"""/tokenize and /detokenize, in vLLM's format."""

from array import array
from functools import partial

from lowbit.core.quota import get_quota
from lowbit.server.apis.chat import ChatBody
from lowbit.server.apis.conversation import ServedModel
from lowbit.server.apis.schemas import Body, Json, MessageList, TokenIds
from lowbit.server.body_size import MAX_BODY_BYTES
from lowbit.server.encoding import map_lazily
from lowbit.server.errors import HttpError

MAX_TEXT_CHARACTERS = 4 << 20

_MEMORY_PER_TEXT_BYTE = 10  # the string, and its escaped JSON
_DECODE_BYTES_PER_TOKEN = 128  # two lists, and the buffer record that `bytes.join` makes for each item


class TokenizeBody(ChatBody):
    """Has either `prompt` or `messages`."""

    prompt: str | None = None
    messages: MessageList[Json] = []  # noqa: RUF012
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def check_fields(self) -> None:
        super().check_fields()
        if (self.prompt is None) == (not self.messages):
            raise HttpError(400, "Give either prompt or messages.")
        if len(self.prompt or "") > MAX_TEXT_CHARACTERS:
            raise HttpError(400, f"The prompt is over the limit of {MAX_TEXT_CHARACTERS} characters. Send it in parts.")
        if self.messages and self.add_special_tokens:
            raise HttpError(400, "The chat template writes the special tokens. Leave out add_special_tokens.")


class DetokenizeBody(Body):
    tokens: TokenIds


def tokenize(served_model: ServedModel, body: TokenizeBody) -> Json:
    tokenizer = served_model.llm.get_tokenizer()
    if body.prompt is None:
        chunks = served_model.iter_token_ids(body)
    else:
        add_special_tokens = body.add_special_tokens is not False
        chunks = served_model.llm.iter_token_ids(body.prompt, None, add_special_tokens=add_special_tokens)
    tokens = array("I")
    for chunk in chunks:
        get_quota().charge_bytes(len(chunk) * tokens.itemsize)
        tokens.extend(chunk)
    token_strings = None
    if body.return_token_strs:
        token_strings = map_lazily(lambda token: tokenizer.token_bytes(token).decode(errors="backslashreplace"), tokens)
    limit = served_model.llm.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": token_strings}


def detokenize(served_model: ServedModel, body: DetokenizeBody) -> Json:
    llm = served_model.llm
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < llm.vocab_size:
        raise HttpError(400, f"Token ids must be from 0 to {llm.vocab_size - 1}.", param="tokens")
    tokenizer = llm.get_tokenizer()
    quota = get_quota()
    text_bytes = quota.run_work("text", 0, lambda: sum(map(len, map(tokenizer.token_bytes, body.tokens))))
    if text_bytes > MAX_BODY_BYTES:
        message = f"The tokens decode to {text_bytes} bytes, and the limit is {MAX_BODY_BYTES}. Send fewer."
        raise HttpError(400, message, param="tokens")
    quota.charge_bytes(text_bytes * _MEMORY_PER_TEXT_BYTE)
    workspace_bytes = len(body.tokens) * _DECODE_BYTES_PER_TOKEN
    return {"prompt": quota.run_work("text", workspace_bytes, partial(tokenizer.decode, body.tokens))}
