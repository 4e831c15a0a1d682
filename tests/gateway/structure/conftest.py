import pytest

from tests.harness.structure import Writer, small_tokenizer


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    small_tokenizer().save(str(folder / "tokenizer.json"))
    writer = Writer(folder)
    yield writer
    writer.grammars.close()
