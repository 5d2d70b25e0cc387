import pytest
import yaml

from lowbit.quantizer.model_card import read_license_fields, render_model_card


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("license: other\nlicense_name: 1.10\ntags: [a]", {"license": "other", "license_name": "1.10"}),
        ("license:\n- mit\n- gemma", {"license": ["mit", "gemma"]}),
        ("license_link: https://example.com/a#b", {"license_link": "https://example.com/a#b"}),
        (r'license: "a\n---\nbase_model: é"', {"license": "a --- base_model: é"}),
        ("license:", {}),
        ("license: [", {}),
        ("text", {}),
    ],
)
def test_model_card_keeps_license_fields(tmp_path, front_matter, expected):
    (tmp_path / "README.md").write_text(f"---\n{front_matter}\n---\nlicense: body\n", "utf-8-sig", newline="\r\n")
    card = render_model_card("tiny", {"format": "awq", "scheme": "w4a16"}, [], read_license_fields(tmp_path))
    assert yaml.safe_load(card.split("---\n")[1]) == expected | {"tags": ["lowbit", "awq"]}
