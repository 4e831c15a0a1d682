"""A script for `vllm.LLM`, with only its import changed. Usage: python offline.py [MODEL]"""

import sys

from trunkline import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(
    model=model,
    tensor_parallel_size=1,
    dtype="auto",
    max_model_len=1024,
    gpu_memory_utilization=0.9,
    enable_prefix_caching=True,
    trust_remote_code=True,
    enforce_eager=True,
    disable_log_stats=True,
    seed=0,
)

prompts = ["Rivers flow", "The tallest mountain is", "Water boils at"]
for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
    print(f"Prompt: {output.prompt!r}, text: {output.outputs[0].text!r}")

conversation = [
    {"role": "system", "content": "You are a geographer."},
    {"role": "user", "content": "Name a river."},
]
params = SamplingParams(n=2, temperature=1.0, max_tokens=32, logprobs=1, stop=["\n\n"])
for output in llm.chat([conversation], sampling_params=params, use_tqdm=False):
    for answer in output.outputs:
        mean = answer.cumulative_logprob / len(answer.token_ids)
        print(f"Answer {answer.index} ({answer.finish_reason}, {mean:.2f}): {answer.text!r}")
