import pytest

from tests.clients.conftest import KEY
from tests.harness.server import Server

FLAGS = ("--device", "cpu", "--api-key", KEY)


@pytest.fixture(scope="module")
def server():
    with Server("sentence-transformers/all-MiniLM-L6-v2", *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server("cross-encoder/ms-marco-MiniLM-L6-v2", *FLAGS) as server:
        yield server


def test_the_openai_and_cohere_sdks_find_a_paragraph(example, reranker, tmp_path):
    (tmp_path / "bread.md").write_text(
        "# Bread\n\nBake the loaf for forty minutes.\n\n" + "a " * 900
    )
    (tmp_path / "trains.md").write_text("The night train to Bergen leaves at eleven.")
    questions = "How long does bread take in the oven?", "When is the sleeper to Bergen?"
    lines = example("retrieval.py", tmp_path, *questions, CO_API_URL=reranker.url)
    assert lines[0::4] == [*questions]
    assert lines[1].endswith("bread.md: Bake the loaf for forty minutes.")
    assert lines[5].endswith("trains.md: The night train to Bergen leaves at eleven.")


def test_langchain_embeds_and_reranks(example, reranker):
    lines = example("langchain_retrieval.py", CO_API_URL=reranker.url)
    assert lines == ["found: 0 2", "best: The Norwegian government sits in Oslo."]
