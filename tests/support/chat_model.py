"""Small tokenizers of both common kinds, and a tiny chat model: a fixture's random weights with one of them."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

WEIGHTS = Path(__file__).parents[1] / "fixtures" / "llama_awq_w4g128"
VOCAB_SIZE = 512
SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{ raise_exception("Unknown role: " + message.role) }}
    {% endif %}
<|turn|>{{ message.role + ": " + message.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>{{ speaker | default("assistant") }}:{% endif %}
"""
TOOL_TEMPLATE = """\
{% for tool in tools or [] %}tool {{ tool.function | tojson }};{% endfor %}
{% for message in messages %}
<|turn|>{{ message.role + ": " }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.tool_call_id }}{{ message.content or "" }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant: {% if enable_thinking %}<think>{% endif %}{% endif %}
"""
VISION_TEMPLATE = """\
{% for message in messages %}{{ message.role }}:
    {% for part in ([{"type": "text", "text": message.content}] if message.content is string else message.content) %}
{{ part.text if part.type == "text" else "<|vision_start|><|" + part.type + "_pad|><|vision_end|>" }}
    {% endfor %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""
CORPUS = """\
The harbour was quiet that morning, and the ferry waited while twelve gulls argued over a crust of bread.
Nobody on the island remembered a colder spring; even the lighthouse keeper had stopped counting the storms.
She wrote 1234 numbers in her notebook, closed it, and walked slowly towards the market to buy oranges.
Children played between the wooden boats, shouting questions which their grandparents pretended not to hear.
Un café très fort, s'il vous plaît. 今日は晴れです 🙂 system user assistant hello world
"""


def _train_bpe(tokenizer, size, **options):
    tokenizer.train_from_iterator([CORPUS], trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    _train_bpe(tokenizer, VOCAB_SIZE, special_tokens=SPECIALS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    return tokenizer


def sentencepiece_tokenizer():
    """Return a tokenizer that writes spaces as ▁, prepends one, and falls back to bytes for unknown characters."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    _train_bpe(learner, VOCAB_SIZE - 256 - len(SPECIALS))
    learned = json.loads(learner.to_str())["model"]
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_tokenizer(directory, tokenizer=None, **settings):
    """Save a tokenizer that puts <s> first. `settings` go to tokenizer_config.json."""
    tokenizer = tokenizer or byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(defaults | {"chat_template": TEMPLATE} | settings))
    shutil.copyfile(WEIGHTS / "config.json", directory / "config.json")
    return directory


def write_chat_model(directory, tokenizer=None, **settings):
    write_tokenizer(directory, tokenizer, **settings)
    shutil.copyfile(WEIGHTS / "model.safetensors", directory / "model.safetensors")
    return directory


def write_vision_model(directory):
    """Write Qwen2.5-VL's fixture, with a tokenizer of single letters that has its image tokens."""
    words = {0: "<unk>", 1: "<s>", 2: "</s>", 250: "<|vision_start|>", 251: "<|vision_end|>"}
    words |= {253: "<|image_pad|>", 254: "<|video_pad|>"}
    alphabet = pre_tokenizers.ByteLevel.alphabet()  # in another order in each process
    letters = iter(sorted(alphabet, key=lambda letter: (161 <= ord(letter) <= 255, letter)))
    tokenizer = Tokenizer(models.BPE({words.get(i) or next(letters): i for i in range(256)}, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(words.values()))
    write_tokenizer(directory, tokenizer, chat_template=VISION_TEMPLATE)
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(WEIGHTS.with_name("qwen2_5_vl_float") / name, directory / name)
    return directory
