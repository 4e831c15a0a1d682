"""LangChain: a vector store, then a reranker. It uses the two servers of retrieval.py."""

import os

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from pydantic import SecretStr

FACTS = [
    "Bergen is a rainy city on the coast of Norway.",
    "Sourdough needs a long, cool rise.",
    "The Norwegian government sits in Oslo.",
    "Cats sleep for most of the day.",
]


def main() -> None:
    key = SecretStr(os.environ.get("OPENAI_API_KEY", "-"))
    embeddings = OpenAIEmbeddings(
        model="default",
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:30000/v1"),
        api_key=key,
        check_embedding_ctx_length=False,  # or it sends the ids of OpenAI's own tokenizer
    )
    url = os.environ.get("CO_API_URL", "http://127.0.0.1:30001")
    reranker = CohereRerank(model="default", base_url=url, cohere_api_key=key, top_n=1)

    question = "Where is the government of Norway?"
    found = InMemoryVectorStore.from_texts(FACTS, embeddings).similarity_search(question, k=2)
    print("found:", *sorted(FACTS.index(document.page_content) for document in found))
    print("best:", reranker.compress_documents(found, question)[0].page_content)


if __name__ == "__main__":
    main()
