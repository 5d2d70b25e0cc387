"""Compiled grammars, by the specs that requests carry."""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from lowbit.engine.messages import GrammarSpec

if TYPE_CHECKING:
    from lowbit.text.grammar import Grammar, GrammarCompiler
    from lowbit.text.tokenizer import Tokenizer


class GrammarCache:
    """Keeps a grammar as long as its spec exists. Any thread may use it.

    The thread that validates a request compiles its grammar, so that the engine's thread does not have to.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self._grammars: WeakKeyDictionary[GrammarSpec, Grammar] = WeakKeyDictionary()
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def get_grammar(self, spec: GrammarSpec) -> Grammar:
        """Return the grammar in its initial state, and compile it if necessary. Each sequence needs a copy."""
        if (grammar := self._grammars.get(spec)) is None:
            source = spec.structured_outputs
            grammar = self._get_compiler().compile(
                *source.form,
                one_line=source.disable_any_whitespace,
                after=spec.start_marker,
                cache_salt=spec.cache_salt,
            )
            self._grammars[spec] = grammar
        return grammar

    def _get_compiler(self) -> GrammarCompiler:
        with self._lock:
            if self._compiler is None:  # This takes up to a second, which is too long for start-up.
                from lowbit.text.grammar import GrammarCompiler

                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size, self._end_ids)
            return self._compiler
