"""Searches a folder of Markdown: OpenAI's SDK embeds its paragraphs, and Cohere's reranks.

trunkline serve sentence-transformers/all-MiniLM-L6-v2 &
trunkline serve cross-encoder/ms-marco-MiniLM-L6-v2 --port 30001 &
python examples/retrieval.py docs "What happens to a request when its worker dies?"
"""

import argparse
import os
from pathlib import Path

import cohere
import numpy as np
import openai

CANDIDATES, SHOWN, BATCH = 30, 3, 2048
KEY = os.environ.get("OPENAI_API_KEY", "-")


def read_paragraphs(folder: Path) -> list[tuple[Path, str]]:
    return [
        (file, " ".join(paragraph.split()))
        for file in sorted(folder.rglob("*.md"))
        for paragraph in file.read_text("utf-8-sig").split("\n\n")
        if len(paragraph.split()) >= 5
    ]


def embed(texts: list[str]) -> np.ndarray:
    url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:30000/v1")
    client, vectors = openai.OpenAI(base_url=url, api_key=KEY), []
    for start in range(0, len(texts), BATCH):
        answer = client.embeddings.create(
            model="default",
            input=texts[start : start + BATCH],
            extra_body={"truncate_prompt_tokens": -1},
        )
        vectors += [each.embedding for each in answer.data]
    return np.array(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a folder of Markdown.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="+")
    arguments = parser.parse_args()
    if not (paragraphs := read_paragraphs(arguments.folder)):
        parser.error(f"{arguments.folder} has no paragraphs in .md files")

    index = embed([text for _, text in paragraphs])
    reranker = cohere.ClientV2(KEY, base_url=os.environ.get("CO_API_URL", "http://127.0.0.1:30001"))
    for question, vector in zip(arguments.questions, embed(arguments.questions), strict=True):
        nearest = [paragraphs[at] for at in np.argsort(-index @ vector)[:CANDIDATES]]
        ranking = reranker.rerank(
            model="default",
            query=question,
            documents=[text for _, text in nearest],
            top_n=SHOWN,
            max_tokens_per_doc=400,
        )
        print(question)
        for result in ranking.results:
            file, text = nearest[result.index]
            print(f"{result.relevance_score:7.2f}  {file.name}: {text[:100]}")


if __name__ == "__main__":
    main()
