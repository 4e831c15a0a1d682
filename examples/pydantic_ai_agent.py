"""Pydantic AI: an agent calls a tool, and its answer is a typed object."""

import os

from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.vllm import VLLMProvider


class Weather(BaseModel):
    city: str = Field(max_length=20)
    celsius: int = Field(ge=-90, le=60)


def get_temperature(city: str) -> int:
    """The temperature in a city, in degrees Celsius."""
    print(f"called: get_temperature({city!r})")
    return 17


def main() -> None:
    # Unlike OpenAIProvider, it also shows the schema to the model, which a small one needs.
    provider = VLLMProvider(  # it also puts the answer's schema in the instructions
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:30000/v1"),
        api_key=os.environ.get("OPENAI_API_KEY", "-"),
    )
    agent = Agent(
        OpenAIChatModel("default", provider=provider),
        tools=[get_temperature],
        output_type=NativeOutput(Weather, strict=True),  # a grammar holds the answer to it
        model_settings={"temperature": 0, "max_tokens": 64},
    )
    result = agent.run_sync("What is the temperature in Oslo?")
    print("answer:", result.output.model_dump_json())


if __name__ == "__main__":
    main()
