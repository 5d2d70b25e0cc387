import base64
import io

import av
import numpy as np
import openai
import pytest
from PIL import Image

from lowbit import LLM, SamplingParams
from tests.server.process import serving
from tests.support.chat_model import write_vision_model

SETTINGS = {"threads": 1, "dtype": "float32"}
GREEDY = {"temperature": 0, "max_tokens": 12, "repetition_penalty": 9}  # otherwise this model repeats one token
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 48, 3), np.uint8)


@pytest.fixture(scope="module")
def chat_directory(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("tiny vision"))


@pytest.fixture(scope="module")
def server(chat_directory):
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    flags += ["--served-model-name", "tiny", "--limit-mm-per-prompt", "image=2"]
    with serving(chat_directory, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def llm(chat_directory):
    with LLM(chat_directory, **SETTINGS) as model:
        yield model


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def make_user_messages(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def make_url_part(url, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def test_each_api_passes_image_to_model(server, client, llm):
    outputs = []
    for pixels in PIXELS[:2]:
        [result] = llm.chat(
            make_user_messages({"type": "image_pil", "image_pil": Image.fromarray(pixels)}), SamplingParams(**GREEDY)
        )
        url = f"data:image/png;base64,{encode_png(pixels)}"
        chat = client.chat.completions.create(
            model="tiny", messages=make_user_messages(make_url_part(url)), extra_body=GREEDY
        )
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
        response = client.responses.create(model="tiny", input=[{"role": "user", "content": parts}], extra_body=GREEDY)
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encode_png(pixels)}}
        messages = server.anthropic().messages
        message = messages.create(model="tiny", messages=make_user_messages(block), max_tokens=12, extra_body=GREEDY)
        texts = {chat.choices[0].message.content, response.output_text, message.content[0].text}
        num_tokens = messages.count_tokens(model="tiny", messages=make_user_messages(block)).input_tokens
        assert texts == {result.outputs[0].text}
        assert {chat.usage.prompt_tokens, response.usage.input_tokens, num_tokens} == {len(result.prompt_token_ids)}
        outputs.append(texts)
    assert outputs[0] != outputs[1]


def test_chat_accepts_video_and_pixel_limits(client, llm):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 2, width=48, height=32)
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in PIXELS), None]:
            container.mux(stream.encode(frame))
    turns = make_user_messages(
        make_url_part(f"data:video/mp4;base64,{base64.b64encode(file.getvalue()).decode()}", "video")
    )
    response = client.chat.completions.create(model="tiny", messages=turns, extra_body=GREEDY)
    assert response.choices[0].message.content == llm.chat(turns, SamplingParams(**GREEDY))[0].outputs[0].text

    def count_image_tokens(side_length):
        budget = {"min_pixels": side_length * side_length, "max_pixels": side_length * side_length}
        extra = {"mm_processor_kwargs": budget, "return_token_ids": True}
        turns = make_user_messages(make_url_part(f"data:;base64,{encode_png(PIXELS[0, :, :32])}"))
        response = client.chat.completions.create(model="tiny", messages=turns, max_tokens=1, extra_body=extra)
        return response.prompt_token_ids.count(253)

    assert [count_image_tokens(16), count_image_tokens(64)] == [4, 64]


def test_invalid_image_returns_400(server, client, tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    for parts, message in [
        ([make_url_part(f"{server.url}/health")], "--allowed-media-domains"),
        ([make_url_part((tmp_path / "a.png").as_uri())], "--allowed-local-media-path"),
        ([make_url_part(str(tmp_path / "a.png"))], "data:"),
        ([{"type": "image", "image": str(tmp_path / "a.png")}], "data:"),
        ([make_url_part("data:image/png;base64,AAAA")], "image"),
        ([make_url_part(f"data:image/png;base64,{encode_png(PIXELS[0])}")] * 3, "limit.mm.per.prompt"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.chat.completions.create(model="tiny", messages=make_user_messages(*parts))


def test_queued_images_are_bounded_and_freed_on_disconnect(chat_directory):
    prelude = (  # a budget for one image
        "import gc; gc.disable(); from lowbit.api import multimodal_inputs as inputs; "
        "inputs.get_available_memory = lambda: 0; inputs._MIN_BUDGET_BYTES = 6_000"
    )
    extra = {"ignore_eos": True, "mm_processor_kwargs": {"min_pixels": 32 * 48}}
    request = {
        "model": "",
        "messages": make_user_messages(make_url_part(f"data:;base64,{encode_png(PIXELS[0])}")),
        "extra_body": extra,
    }
    with serving(chat_directory, "--threads", 1, prelude=prelude) as server:
        client = server.client()
        with client.chat.completions.create(**request, n=128, stream=True), pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**request)
        assert client.with_options(max_retries=5).chat.completions.create(**request, max_tokens=1).choices
