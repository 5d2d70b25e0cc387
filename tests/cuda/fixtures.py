"""The errors of a back end on the checkpoints that real quantizers wrote."""

import numpy as np
from safetensors.numpy import load_file

from tests.models.test_fixtures import FAST_BOUNDS as TEXT_BOUNDS
from tests.models.test_fixtures import FIXTURES
from tests.models.test_vision_fixtures import FAST_BOUNDS as VISION_BOUNDS
from tests.models.test_vision_fixtures import Prompt
from tests.support.steps import logits_of, relative_error, running

__all__ = ["FIXTURES", "TEXT_BOUNDS", "VISION_BOUNDS", "measure_text_error", "measure_vision_error"]


def measure_text_error(name, make_backend, num_tokens=None):
    """Return the median over tokens of the logits' relative error."""
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(FIXTURES / name, make_backend, expected["input_ids"][0, :num_tokens], reference=False)
    return np.median(relative_error(logits, expected["logits"][0, :num_tokens], axis=-1))


def measure_vision_error(name, make_backend):
    prompt = Prompt(name, "two_images.")
    with running(FIXTURES / name, make_backend, reference=False) as model:
        return np.median(relative_error(model.compute_logits(prompt.tokens, prompt.mm_items), prompt.logits, axis=-1))
