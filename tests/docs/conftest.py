"""A working directory with a tiny version of every model and file that the docs name."""

import json
import shutil

import pytest
from PIL import Image

from tests.support.chat_model import (
    CORPUS,
    TEMPLATE,
    TOOL_TEMPLATE,
    byte_level_tokenizer,
    write_chat_model,
    write_tokenizer,
)
from tests.support.tiny import tiny_config, write_tiny

SIZES = {"vocab_size": 520, "max_position_embeddings": 4096, "num_hidden_layers": 1, "intermediate_size": 64}
IMAGE_TEMPLATE = """\
{% for message in messages %}{{ message.role }}:
    {% for part in ([{"type": "text", "text": message.content}] if message.content is string else message.content) %}
{{ part.text if part.type == "text" else "<image>" }}
    {% endfor %}
{% endfor %}
"""


def write_model(directory, family, template=TEMPLATE, tokenizer=None, **settings):
    write_tiny(write_tokenizer(directory, tokenizer, chat_template=template), family, **settings)
    # Without this limit, outputs would fill the context.
    (directory / "generation_config.json").write_text(json.dumps({"max_new_tokens": 8}))
    return directory


@pytest.fixture(scope="session")
def named_files(tmp_path_factory):
    """A model name that is a local directory is never looked up on the hub."""
    root = tmp_path_factory.mktemp("named")
    smol = write_model(root / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", TOOL_TEMPLATE, **SIZES)
    shutil.copytree(smol, root / "MODEL")
    long_context_sizes = SIZES | {"max_position_embeddings": 32768}
    write_model(root / "ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", TOOL_TEMPLATE, **long_context_sizes)

    tokenizer, vision = byte_level_tokenizer(), root / "HuggingFaceTB/SmolVLM-256M-Instruct"
    tokenizer.add_special_tokens(["<image>"])
    sub_configs = {"text_config": tiny_config(**SIZES), "vision_config": {"image_size": 256, "patch_size": 32}}
    write_model(
        vision, "idefics3", IMAGE_TEMPLATE, tokenizer, image_token_id=tokenizer.token_to_id("<image>"), **sub_configs
    )

    shutil.copytree(write_chat_model(root / "llama-awq"), root / "models/llama-awq")
    for name in ("sign.jpg", "before.png", "after.png"):
        Image.linear_gradient("L").save(root / name)
    (root / "notes.txt").write_text(CORPUS * 20, "utf-8")
    return root


@pytest.fixture
def in_named_directory(named_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path / "work"))
