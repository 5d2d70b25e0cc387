import json

import pytest

from lowbit.analysis import records
from lowbit.analysis.dataset import read_windows
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import CORPUS, write_tokenizer

TEXT = CORPUS * 100


@pytest.mark.parametrize("record", [{"text": TEXT}, [{"role": "user", "content": TEXT}]], ids=["text", "chat"])
def test_read_windows_tokenizes_only_needed_prefix(tmp_path, monkeypatch, record):
    tokenizer, lengths = Tokenizer(write_tokenizer(tmp_path)), []
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    expected = read_windows(path, tokenizer, 12, 21).tolist()

    def encode(text, encode=tokenizer.encode, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", encode)
    monkeypatch.setattr(records, "_CHUNK_CHARACTERS", 50)
    assert read_windows(path, tokenizer, 12, 21).tolist() == expected
    assert sum(lengths) < len(TEXT) / 20
