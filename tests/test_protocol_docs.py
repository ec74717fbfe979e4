import re
import subprocess
import sys
from pathlib import Path

from tests.support import REFERENCE
from tests.support.processes import start_engine

PAGE = Path(__file__).parent.parent / "docs/protocols.md"


def test_the_clients_example_gets_its_hint_back_from_the_relay_model():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    with start_engine("--model", REFERENCE / "relay/model", "--max-calls", 1, "--device", "cpu") as engine:
        program = example.replace("ws://127.0.0.1:8999", engine.url)
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == "It is Paris."
