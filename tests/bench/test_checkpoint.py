"""The benchmark's checkpoints are ones that a gateway and a worker can read."""

from bench.checkpoint import SHAPES, TOKENIZER, write_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.tokenizer import read_tokenizer
from tests.workers.models.test_towers import load
from trunkline.gateway.images.processors.registry import read_processor
from trunkline.shared.checkpoint import resolve


def test_gemmas_shape_generates(tmp_path):
    shape = SHAPES["gemma"] | SHAPES["tiny"] | dict(model_type="gemma4_text", num_attention_heads=4)
    write_checkpoint(shape, resolve(TOKENIZER, None, weights=False), tmp_path)
    with open_engine(tmp_path, max_total_tokens=512) as engine:
        assert len(generate(engine, [job([1, 2, 3], 4)])[0].tokens) == 4


def test_a_benchmarks_picture_is_1024_tokens(tmp_path):
    layers = dict(num_hidden_layers=4, linear_num_key_heads=1, linear_num_value_heads=1)
    shape = SHAPES["tiny"] | layers | dict(model_type="qwen3_5_text", head_dim=256)
    tower = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1)
    write_checkpoint(shape, resolve(TOKENIZER, None, weights=False), tmp_path, tower=tower)
    tower, tokenizer = load(tmp_path).tower, read_tokenizer(tmp_path)
    layout = read_processor(tmp_path, tokenizer, {}).layout(1024, 1024)
    assert tokenizer.encode(layout.text).ids == [tower.image_token] * 1024
    assert tower.outputs(layout.shape) == 1024
