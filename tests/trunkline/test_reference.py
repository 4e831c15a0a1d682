from tests.harness.server import ROOT
from trunkline.reference import reference


def test_the_settings_page_is_current():
    hint = "run: python -m trunkline.reference > docs/settings.md"
    assert (ROOT / "docs/settings.md").read_text() == reference(), hint
