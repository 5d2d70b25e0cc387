"""Tokenizers, chat templates, grammars and output parsers."""
