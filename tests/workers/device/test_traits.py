import re
from pathlib import Path

from trunkline import workers

# Comparing a device or its type with a name, or asking a tensor or torch.
ASKS = re.compile(
    r'(==|!=| in) \(?"(cuda|cpu)\b|"(cuda|cpu)" (==|!=|in)|\.is_(cuda|cpu|available)\b'
)
ASSEMBLES = re.compile(r"device/.*|(features/\w+/)?build\.py|__main__\.py")


def test_only_device_and_the_code_that_assembles_a_worker_ask_which_device_this_is():
    root = Path(workers.__file__).parent
    asking = {str(p.relative_to(root)) for p in root.rglob("*.py") if ASKS.search(p.read_text())}
    assert "device/traits.py" in asking
    assert {name for name in asking if not ASSEMBLES.fullmatch(name)} == set()
