import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models

from lowbit import LLM, LowbitError, SamplingParams
from lowbit.api.multimodal_inputs import MultimodalBudgetError

FIXTURES = Path(__file__).parents[1] / "fixtures"
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=0)
MARKERS = {"<|vision_start|>": 250, "<|vision_end|>": 251, "<|other|>": 252, "<|image_pad|>": 253, "<|video_pad|>": 254}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}{% endfor %}"
)
IMAGE_TEXT = "see <|vision_start|><|image_pad|><|vision_end|> now"


def load_llm(directory, **settings):
    defaults = {"dtype": "float32", "threads": 1, "max_model_len": 256, "mm_processor_kwargs": {"min_pixels": 64}}
    return LLM(directory, **{**defaults, **settings})


def make_image(seed, size=(48, 56)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def make_data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def make_image_prompt(images, text=IMAGE_TEXT):
    return {"prompt": text, "multi_modal_data": {"image": images}}


def make_user_message(*content_parts):
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": "see "}, *content_parts, {"type": "text", "text": " now"}],
        }
    ]


def get_outputs(results):
    return [(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vision") / "model"
    shutil.copytree(FIXTURES / "qwen2_5_vl_float", directory)
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(250)} | MARKERS, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(MARKERS))
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return directory


@pytest.fixture(scope="module")
def llm(directory):
    with load_llm(directory, limit_mm_per_prompt={"image": 2}) as llm:
        yield llm


@pytest.mark.parametrize("prefix", ["", "two_images."])
def test_logits_and_cached_decoding_match_fixture(prefix):
    stored = load_file(FIXTURES / "qwen2_5_vl_float/expected.safetensors")
    ids, expected = stored[prefix + "input_ids"][0], stored[prefix + "logits"][0]
    data = {"image": {name: stored[prefix + name] for name in ("pixel_values", "image_grid_thw")}}
    with load_llm(FIXTURES / "qwen2_5_vl_float", max_num_batched_tokens=11) as llm:
        np.testing.assert_allclose(llm.logits({"prompt_token_ids": ids, "multi_modal_data": data}), expected, atol=1e-4)
        (result,) = llm.generate({"prompt_token_ids": ids, "multi_modal_data": data}, GREEDY)
        assert result.num_cached_tokens == (len(ids) - 1) // 32 * 32
        output_ids = result.outputs[0].token_ids
        output_ids = output_ids[
            : next((index for index, token in enumerate(output_ids) if token in (253, 254)), len(output_ids))
        ]
        full_logits = llm.logits({"prompt_token_ids": [*ids, *output_ids], "multi_modal_data": data})[len(ids) - 1 : -1]
    logprobs = full_logits - np.log(np.exp(full_logits).sum(1, keepdims=True))
    actual = [entries[token].logprob for token, entries in zip(output_ids, result.outputs[0].logprobs, strict=False)]
    assert len(output_ids) > 5
    np.testing.assert_allclose(actual, logprobs[np.arange(len(output_ids)), output_ids], atol=1e-4)


def test_all_image_input_forms_give_same_prompt(llm):
    image = make_image(0)
    content_parts = [
        {"type": "image_url", "image_url": {"url": make_data_url(image), "detail": "auto"}},
        {"type": "image_pil", "image_pil": image},
        {"type": "image", "image": make_data_url(image)},
    ]
    unexpanded = llm.get_tokenizer().encode(IMAGE_TEXT)
    (first,) = llm.generate(make_image_prompt(image), GREEDY)
    assert first.prompt_token_ids.count(253) == 6 * 7
    by_ids = [{**make_image_prompt([image]), "prompt_token_ids": ids} for ids in (unexpanded, first.prompt_token_ids)]
    results = llm.chat([make_user_message(part) for part in content_parts], GREEDY) + llm.generate(by_ids, GREEDY)
    assert get_outputs(results) == get_outputs([first]) * 5
    (other,) = llm.generate(make_image_prompt(make_image(1)), GREEDY)
    assert (other.num_cached_tokens, results[0].num_cached_tokens) == (0, 32)
    assert get_outputs([other]) != get_outputs([first])


def test_images_and_video_are_bitwise_independent_of_scheduling(llm, directory):
    frames = [make_image(seed, (32, 32)) for seed in range(4)]
    both = {
        "prompt": "<|video_pad|>" + IMAGE_TEXT,
        "multi_modal_data": {"video": frames, "image": make_image(9, (16, 24))},
    }
    prompts = [
        make_image_prompt(make_image(2)),
        both,
        make_image_prompt([make_image(3, (24, 24)), make_image(2)], IMAGE_TEXT * 2),
    ]
    expected = get_outputs(llm.generate(prompt, GREEDY)[0] for prompt in prompts)
    small_limits = {
        "max_num_batched_tokens": 13,
        "max_model_len": 128,
        "kv_cache_memory_bytes": 4 * llm.runner.block_bytes,
    }
    with load_llm(directory, **small_limits) as other:
        assert get_outputs(other.generate(prompts, GREEDY)) == expected
        assert other.client.get_stats().num_preemptions


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (IMAGE_TEXT, "1 image placeholder.*need 0"),
        (make_image_prompt(make_image(0), "no placeholder"), "0 time.*1 image"),
        (make_image_prompt(make_image(0), IMAGE_TEXT + "<|image_pad|>"), "2 time.*1 image"),
        (make_image_prompt([make_image(0)] * 3, IMAGE_TEXT * 3), "3 image.*2.*limit_mm_per_prompt"),
        (make_image_prompt(make_image(0, (200, 200))), "625 tokens.*256"),
        (make_image_prompt(b"not an image"), "image"),
        ({**make_image_prompt(make_image(0)), "prompt_token_ids": [253] * 41}, "41 image placeholder.*42"),
        ({**make_image_prompt(make_image(0)), "prompt_token_ids": [253] * 41 + [9, 253]}, "in a row"),
        ({"prompt": "a", "multi_modal_data": {"audio": 1}}, "audio"),
    ],
)
def test_invalid_prompt_error_names_cause(llm, prompt, cause):
    with pytest.raises(LowbitError, match=cause):
        llm.generate(prompt)


def test_message_reads_files_only_under_allowed_path(llm, directory, tmp_path):
    make_image(0).save(path := tmp_path / "a b.png")
    for url in (str(path), path.as_uri()):
        for part in ({"type": "image", "image": url}, {"type": "image_url", "image_url": {"url": url}}):
            with pytest.raises(LowbitError, match="allowed-local-media-path"):
                llm.chat_prompt(make_user_message(part))
    with load_llm(directory, allowed_local_media_path=tmp_path) as other:
        assert other.chat_prompt(make_user_message(part))["prompt_token_ids"].count(253) == 42


def test_queued_images_use_bounded_memory(directory, monkeypatch):
    monkeypatch.setattr("lowbit.api.multimodal_inputs._MIN_BUDGET_BYTES", 40_000)
    monkeypatch.setattr("lowbit.api.multimodal_inputs.get_available_memory", lambda: 0)
    params = SamplingParams(max_tokens=1)
    with load_llm(directory) as llm:
        assert (
            len(
                llm.chat(
                    [make_user_message({"type": "image", "image": make_image(seed)}) for seed in range(20)], params
                )
            )
            == 20
        )
        queued = []
        with pytest.raises(MultimodalBudgetError):
            queued.extend(llm.make_request(make_image_prompt(make_image(0)), params) for _ in range(5))
        queued.clear()
        assert llm.generate(make_image_prompt(make_image(0)), params)
