"""The model card of a quantized directory."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from lowbit.core.errors import LowbitError
from lowbit.formats.auxiliary_files import MODEL_CARD

logger = logging.getLogger("lowbit")

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_LICENSE_KEYS = ("license", "license_name", "license_link")

type LicenseFields = dict[str, str | list[str]]


def read_license_fields(directory: Path) -> LicenseFields:
    """Return the license keys of the front matter of the card in `directory`, with each value on one line."""
    path = directory / MODEL_CARD
    try:
        match = _FRONT_MATTER.match(path.read_text("utf-8-sig", "replace")) if path.is_file() else None
        metadata = yaml.load(match[1], yaml.BaseLoader) if match else None  # builds only strings, lists and dicts
    except OSError as error:
        raise LowbitError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (yaml.YAMLError, RecursionError):
        logger.warning("The front matter of %s is not valid YAML. Copy its license to the output's card.", path)
        return {}
    fields: LicenseFields = {}
    for key in _LICENSE_KEYS:
        value = metadata.get(key) if isinstance(metadata, dict) else None
        if isinstance(value, list):
            items = dict.fromkeys(item for item in value if isinstance(item, str))
            fields[key] = [" ".join(item.split()) for item in items]
        elif isinstance(value, str) and value not in ("", "null", "~"):
            fields[key] = " ".join(value.split())
    return fields


def render_model_card(model: str, job: Mapping[str, Any], notes: Sequence[str], license_fields: LicenseFields) -> str:
    """Return the card as Markdown. `model` is the original's hub id, or the name of its directory."""
    origin = f"base_model: {json.dumps(model)}\nbase_model_relation: quantized\n" if _HUB_ID.fullmatch(model) else ""
    license_lines = yaml.safe_dump(license_fields, sort_keys=False, width=math.inf) if license_fields else ""
    settings = "".join(f"- {key.replace('_', ' ')}: {_format_code(value)}\n" for key, value in job.items() if value)
    paragraphs = "".join(f"\n{note}\n" for note in notes)
    return (
        f"---\n{license_lines}{origin}tags:\n- lowbit\n- {job['format']}\n---\n\n"
        f"# {_format_code(model)}, {job['scheme']}\n\n"
        f"Quantized with lowbit. The original's license and limits apply.\n\n## Settings\n\n{settings}{paragraphs}\n"
        "## Use\n\n```sh\nlowbit serve THIS_FOLDER\nlowbit eval THIS_FOLDER --against ORIGINAL\n```\n"
    )


def _format_code(value: object) -> str:
    """Return `value` as a one-line code span, whatever characters it has."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return "`" + escaped.replace("`", "'") + "`"
