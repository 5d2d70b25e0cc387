"""The structure that the Responses and Messages APIs share: a sequence of blocks, each started, extended and ended."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lowbit.engine.messages import EngineRequest, Update
from lowbit.server.apis.conversation import ConversationBody, ServedModel
from lowbit.server.apis.schemas import Json
from lowbit.server.errors import HttpError, to_json
from lowbit.text.parsers.syntax import CallArguments, CallStart, Content, OutputDelta

BlockKind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockResponseBuilder(ABC):
    """A subclass formats each event. A non-streaming response goes through the same events."""

    is_slow = False

    def __init__(self, served_model: ServedModel, body: ConversationBody, model: str) -> None:
        request, [self.reader] = served_model.prepare_chat(body)
        self.requests: Sequence[EngineRequest] = [request]
        self.model = model
        self.id = uuid.uuid4().hex
        self.prompt_tokens = len(request.prompt_token_ids)
        self.output_tokens = self.thinking_tokens = 0
        self.blocks: list[Block] = []
        self.last_update = Update(request.request_id, 0)
        self._has_started = False

    @abstractmethod
    def build_result(self) -> Json:
        """Return the response so far."""

    @abstractmethod
    def make_start_events(self) -> list[Json]: ...

    @abstractmethod
    def make_block_start_events(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def make_delta_event(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def make_block_end_events(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def make_end_events(self, error: HttpError | None) -> list[Json]: ...

    def format_event(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {to_json(event)}\n\n"

    def build_response(self, updates: list[Update]) -> Json:
        for _ in self._process_updates(updates):
            pass
        return self.build_result()

    def iter_events(self, updates: list[Update]) -> Iterator[str]:
        return map(self.format_event, self._process_updates(updates))

    def format_final_events(self, error: HttpError | None) -> str:
        return "".join(
            map(
                self.format_event,
                [*([] if self._has_started else self.make_start_events()), *self.make_end_events(error)],
            )
        )

    def _process_updates(self, updates: list[Update]) -> Iterator[Json]:
        for update in updates:
            if not self._has_started:
                self._has_started = True
                self.last_update.num_cached_tokens = update.num_cached_tokens
                yield from self.make_start_events()
            for piece in self.reader.parse_update(update):
                yield from self._add_piece(piece)
            self.last_update = update
            self.output_tokens += len(update.token_ids)
            if self.blocks and self.blocks[-1].kind == "thinking":
                self.thinking_tokens = self.output_tokens
            if update.finish_reason:
                if not self.blocks:
                    yield from self._start_block("text")
                yield from self.make_block_end_events(self.blocks[-1])

    def _add_piece(self, piece: OutputDelta) -> Iterator[Json]:
        if isinstance(piece, CallStart):
            yield from self._start_block("call", piece.id, piece.name)
            return
        if not isinstance(piece, CallArguments):
            kind: BlockKind = "text" if isinstance(piece, Content) else "thinking"
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._start_block(kind)
        self.blocks[-1].texts.append(piece.text)
        yield self.make_delta_event(self.blocks[-1], piece.text)

    def _start_block(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.make_block_end_events(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        yield from self.make_block_start_events(self.blocks[-1])
