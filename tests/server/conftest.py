import httpx
import pytest

from lowbit import LLM
from tests.server.process import serving
from tests.support.chat_model import write_chat_model

SETTINGS = {"max_model_len": 256, "threads": 1}


@pytest.fixture(scope="session")
def chat_directory(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("tiny chat"))


@pytest.fixture(scope="module")
def llm(chat_directory):
    """The same model as the server's, for the expected outputs."""
    with LLM(chat_directory, **SETTINGS) as model:
        yield model


@pytest.fixture(scope="session")
def server(chat_directory):
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    with serving(chat_directory, "--served-model-name", "tiny", "org/other", *flags) as server_process:
        yield server_process
        assert "Traceback" not in server_process.log.read_text()


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client
