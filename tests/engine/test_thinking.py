import pytest

from lowbit.engine.messages import ThinkingBudget
from lowbit.engine.sampling.thinking import ThinkingLimit
from lowbit.text.parsers.json_calls import REASONING_MARKERS
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import byte_level_tokenizer, write_tokenizer


@pytest.mark.parametrize("name", ["qwen3", "granite"])
def test_thinking_limit_closes_once_without_splitting_marker_or_character(tmp_path, name):
    tokenizer, markers = Tokenizer(write_tokenizer(tmp_path, byte_level_tokenizer())), REASONING_MARKERS[name]

    def generate_text(text, budget):
        limit = ThinkingLimit(tokenizer, ThinkingBudget(budget, markers.start, markers.end, is_open=False))
        generated = []
        for token in tokenizer.encode(text, add_special_tokens=False):
            while (forced := limit.get_forced_token(generated)) is not None:
                generated.append(forced)
            generated.append(token)
        return tokenizer.decode(generated)

    for budget in range(40):
        thought, end, response = generate_text(markers.start + "🙂" * 20, budget).partition(markers.end)
        assert (thought + response, end) == (markers.start + "🙂" * 20, markers.end)
        assert generate_text("No thought at all.", budget) == "No thought at all."
    done = f"{markers.start}a{markers.end}" + "b" * 90
    assert generate_text(done, 70) == done
