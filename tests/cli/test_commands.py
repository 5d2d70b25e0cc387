import io
import json
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lowbit import LLM, SamplingParams, cli
from lowbit.cli.commands import chat
from lowbit.cli.terminal import escape_control_characters
from lowbit.engine.messages import Update
from tests.support.chat_model import sentencepiece_tokenizer, write_chat_model, write_vision_model

GREEDY = SamplingParams(temperature=0, max_tokens=6, repetition_penalty=9)
FLAGS = ["--temperature", "0", "--max-tokens", "6", "--repetition-penalty", "9", "--threads", "1"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return str(write_chat_model(tmp_path_factory.mktemp("tiny chat"), sentencepiece_tokenizer()))


@pytest.fixture(scope="module")
def llm(directory):
    with LLM(directory, threads=1) as model:
        yield model


@pytest.fixture
def lowbit(capsys, monkeypatch):
    """Return a function that runs the command in this process, and returns its status, stdout and stderr."""
    monkeypatch.setattr(cli, "set_up_streams", lambda: None)

    def run(*argv, stdin=None):
        monkeypatch.setattr(sys, "stdin", stdin or io.StringIO())
        capsys.readouterr()
        return cli.main(argv), *capsys.readouterr()

    return run


def make_user_message(text):
    return {"role": "user", "content": text}


def generate_reply(llm, *messages):
    return llm.chat(list(messages), GREEDY)[0].outputs[0].text


def test_generate_applies_chat_template(lowbit, directory, llm):
    expected = generate_reply(llm, {"role": "system", "content": "Be kind"}, make_user_message("hello"))
    assert lowbit("generate", directory, *FLAGS, "hello", "--system", "Be kind")[:2] == (
        0,
        escape_control_characters(expected) + "\n",
    )


def test_generate_prints_json_and_strips_byte_order_mark(directory, llm):
    command = [sys.executable, "-m", "lowbit", "generate", "--model", directory, "-", "--raw", "--json", *FLAGS]
    result = subprocess.run(command, input="un café".encode("utf-8-sig"), capture_output=True, check=True)
    [expected] = llm.generate("un café", GREEDY)
    report = json.loads(result.stdout)
    assert (report["text"], report["token_ids"]) == (expected.outputs[0].text, expected.outputs[0].token_ids)
    assert report["prompt_tokens"] == len(expected.prompt_token_ids)


def test_generate_continues_prompt_without_template(lowbit, llm, tmp_path):
    untemplated = str(write_chat_model(tmp_path, sentencepiece_tokenizer(), chat_template=None))
    expected = llm.generate("--the_ferry", GREEDY)[0].outputs[0].text
    assert lowbit("generate", untemplated, *FLAGS, "--", "--the_ferry")[1] == escape_control_characters(expected) + "\n"
    assert "no chat template" in lowbit("chat", untemplated)[2]


def test_closed_pipe_exits_silently(directory):
    command = [sys.executable, "-m", "lowbit", "generate", directory, "hello", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 141
    assert "Error" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "{directory}"], "prompt is empty"),
        (["generate", "{directory}/absent", "a"], "absent"),
        (["generate", "{directory}", "a", "--top-p", "2"], "top_p"),
        (["generate", "{directory}", "a", "--raw", "--system", "b"], "--system"),
        (["chat", "a", "--model", "b"], "Two models"),
        (["serve"], "Name a model"),
        (["serve", "{directory}", "--port", "70000"], "65535"),
        (["serve", "{directory}", "--api-key", ""], "--api-key is empty"),
        (["serve", "{directory}", "--allowed-origins", "example.com"], "https://example.com"),
        (["serve", "{directory}", "--ssl-keyfile", "key.pem"], "--ssl-certfile"),
        (["serve", "{directory}", "--ssl-certfile", "{directory}/config.json"], "PEM"),
        (["serve", "absent", "--port", "0", "--tool-call-parser", "pigeon"], "hermes"),
        (["generate", "{directory}", "a", "--image", "absent.png"], "absent.png"),
        (["generate", "{directory}", "a", "--raw", "--image", "{directory}/config.json"], "chat template"),
    ],
)
def test_invalid_arguments_print_error(lowbit, directory, arguments, message):
    status, output, errors = lowbit(*(word.format(directory=directory) for word in arguments))
    assert (status, output) == (1, "")
    assert message in errors


def test_chat_keeps_history_until_cleared(lowbit, directory, llm):
    first = generate_reply(llm, make_user_message("one"))
    second = generate_reply(
        llm, make_user_message("one"), {"role": "assistant", "content": first}, make_user_message("two")
    )
    status, output, _ = lowbit("chat", directory, *FLAGS, stdin=io.StringIO("one\r\n\ntwo\n/clear\none\n"))
    assert (status, output) == (0, escape_control_characters(f"{first}\n{second}\n{first}\n"))


def test_images_attach_to_first_message(lowbit, tmp_path):
    model, image = str(write_vision_model(tmp_path / "model")), Image.linear_gradient("L").resize((40, 24))
    image.save(path := tmp_path / "my image.png")
    image_message = make_user_message(
        [{"type": "image_pil", "image_pil": image}] * 2 + [{"type": "text", "text": "one"}]
    )
    with LLM(model, threads=1) as llm:
        first = generate_reply(llm, image_message)
        second = generate_reply(llm, image_message, {"role": "assistant", "content": first}, make_user_message("two"))
        assert first != generate_reply(llm, make_user_message("one"))
    flags = [*FLAGS, "--image", str(path), "--image", str(path)]
    assert lowbit("generate", model, "one", *flags)[:2] == (0, escape_control_characters(first) + "\n")
    output = lowbit("chat", model, *flags, stdin=io.StringIO("one\ntwo\n/clear\none\n"))[1]
    assert output == escape_control_characters(f"{first}\n{second}\n{first}\n")


def test_ctrl_c_stops_generation_and_chat_continues(lowbit, directory, monkeypatch):
    prompts = []

    def stream_then_interrupt(self, prompt, params):
        prompts.append(prompt["prompt"])
        yield Update("0", 0, "[red]\x1b[2J")
        raise KeyboardInterrupt

    terminal = io.StringIO("one\ntwo\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(LLM, "stream", stream_then_interrupt)
    monkeypatch.setattr(chat, "import_module", lambda name: None)
    status, output, _ = lowbit("chat", directory, stdin=terminal)
    assert (status, output.count("[red]\\x1b[2J\n"), "\x1b" in output) == (0, 2, False)
    assert "assistant: [red]\x1b[2J</s>" in prompts[1]


@given(st.text(st.characters(max_codepoint=0x100)))
def test_printable_text_has_no_control_characters(text):
    assert {c for c in escape_control_characters(text) if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}
    assert not text.isprintable() or escape_control_characters(text) == text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_full_output_is_reported_and_closed_output_is_ignored(directory):
    def run(redirection):
        command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "lowbit", "inspect", directory]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
        return result.returncode, result.stderr

    assert run(">/dev/full") == (1, "error: Cannot write the output: No space left on device. Send it elsewhere.\n")
    assert run(">&-") == (0, "")
