"""The chat page in Chromium, against a real server. Replies that a random model cannot make are scripted."""

import base64
import io
import json
import re
import shutil

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.server.process import serving

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE_FLAGS += ["--disable-component-update", "--disable-sync"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture(scope="module")
def url(browser, chat_directory):
    flags = ["--served-model-name=tiny", f"--api-key={KEY}", "--max-model-len=256", "--threads=1"]
    with serving(chat_directory, *flags) as server:
        yield server.url


@pytest.fixture
def locked_page(browser, url):
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.goto(url)
        yield page
        assert not problems


@pytest.fixture
def page(locked_page):
    submit_text(locked_page, "API key", KEY)
    expect(locked_page.locator("#model")).to_have_text("tiny")
    return locked_page


def submit_text(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def send_message(page, text):
    """Send a message, wait for the response to end, and return the messages that the server received."""
    with page.expect_request(CHAT) as request:
        submit_text(page, "Message", text)
    expect(page.get_by_label("Send")).to_be_visible()
    return request.value.post_data_json["messages"]


def mock_response(page, *deltas, end="data: [DONE]\n\n"):
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route(CHAT, lambda route: route.fulfill(body=events + end, content_type="text/event-stream"))


def override_request_fields(page, **fields):
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def make_png(size):
    Image.effect_noise(size, 60).save(data := io.BytesIO(), "PNG", compress_level=0)
    return data.getvalue()


def test_page_is_public_and_allows_no_external_source(url):
    response = httpx.get(url)
    assert response.status_code == 200
    assert "tiny" not in response.text
    sources = {
        source
        for directive in response.headers["content-security-policy"].split("; ")
        for source in directive.split()[1:]
    }
    assert {source for source in sources if "sha256" not in source} == {"'none'", "'self'", "data:", "'script'"}


def test_page_prompts_for_key_until_valid(locked_page):
    submit_text(locked_page, "API key", "wröng 鍵")
    expect(locked_page.get_by_role("dialog")).to_contain_text("not accepted")
    locked_page.get_by_role("button", name="Cancel").click()
    expect(locked_page.get_by_role("alert")).to_contain_text("needs an API key")
    override_request_fields(locked_page, max_tokens=2, ignore_eos=True)
    submit_text(locked_page, "Message", "Hello")
    submit_text(locked_page, "API key", KEY)
    expect(locked_page.locator(".pace")).to_contain_text("2 tokens")
    locked_page.reload()
    expect(locked_page.locator("#model")).to_have_text("tiny")


def test_page_shows_server_response(page, url):
    fields = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    override_request_fields(page, **fields)
    first = send_message(page, "Un café 🙂")
    body = {"messages": first, **fields}
    response = httpx.post(
        f"{url}/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
    )
    answer = response.json()["choices"][0]["message"]["content"]
    assert page.locator(".answer").text_content() == answer.strip()
    expect(page.locator(".pace")).to_have_text(re.compile(r"24 tokens · [\d.]+ tokens/s · cut off"))
    assert [message["content"] for message in send_message(page, "More")] == ["Un café 🙂", answer, "More"]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert send_message(page, "Again") == [{"role": "user", "content": "Again"}]


@pytest.mark.parametrize("trigger", ["button", "key"])
def test_stop_preserves_received_text(page, trigger):
    # The real stream, but its end never arrives, however fast the model is.
    page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (path, options) => {
            const text = await (await real(path, options)).text();
            return new Response(new ReadableStream({start(stream) {
                stream.enqueue(new TextEncoder().encode(text.replace("data: [DONE]", "")));
                options.signal.onabort = () => stream.error();
            }}));
        };
    }""")
    override_request_fields(page, max_tokens=8, ignore_eos=True)
    submit_text(page, "Message", "Hello")
    expect(page.locator(".pace")).to_contain_text("8 tokens")
    page.get_by_label("Stop").click() if trigger == "button" else page.keyboard.press("Escape")
    expect(page.get_by_label("Send")).to_be_visible()
    expect(page.locator(".pace")).to_contain_text("stopped")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()


def test_refused_message_is_restored_with_error(page):
    send_message(page, text := "the ferry 1 " * 300 + "waited")
    expect(page.get_by_role("alert")).to_contain_text("256")
    expect(page.get_by_label("Message")).to_have_value(text)
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.parametrize(
    ("end", "message"), [("", "connection ended"), ('data: {"error": {"message": "<b>No</b>"}}\n\n', "<b>No</b>")]
)
def test_broken_stream_is_reported(page, end, message):
    mock_response(page, {"content": "Half"}, end=end)
    send_message(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator(".answer")).to_have_text("Half")


def test_output_is_escaped_and_fits_narrow_viewport(page):
    markup = '<img src="data:," onerror="document.title=1"><b>' + "w" * 200
    text = f"{markup}\n````<i>\n{markup}\n```\n````\nDone"
    mock_response(page, {"reasoning": markup}, *({"content": character} for character in text))
    page.set_viewport_size({"width": 320, "height": 600})
    send_message(page, markup)
    assert page.locator(".answer > p, pre").all_text_contents() == [markup, f"{markup}\n```", "Done"]
    expect(page.locator("#log :is(img, b, i)")).to_have_count(0)
    page.get_by_text("Thinking").press("Enter")
    expect(page.locator("details p")).to_have_text(markup, use_inner_text=True)
    assert page.evaluate("[document.documentElement, scroller].map((node) => node.scrollWidth)") == [320, 320]


def test_images_can_be_pasted_attached_resized_and_removed(page):
    mock_response(page, {"content": "Noise"})
    small = make_png((8, 8))
    paste = """(bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", {type: "image/png"}));
        document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
    }"""
    page.evaluate(paste, list(small))
    expect(page.get_by_label("Remove pasted.png")).to_be_visible()
    files = {"large.png": make_png((3200, 400)), "spare.png": small, "broken.png": b"text"}
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Attach images").click()
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()])
    expect(page.get_by_role("alert")).to_contain_text("broken.png cannot be read")
    page.get_by_label("Remove spare.png").click()
    *images, text = send_message(page, "What is it?")[0]["content"]
    pasted, large = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in images)
    assert (pasted, Image.open(io.BytesIO(large)).size, text["text"]) == (small, (1600, 200), "What is it?")


def test_theme_follows_system_until_toggled(page):
    def get_brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    light = get_brightness()
    page.emulate_media(color_scheme="dark")
    assert get_brightness() < 50 < 200 < light
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert get_brightness() == light
