import json

from kame_agent.bench.conversation import show
from tests.support import SPEECH, models
from tests.support.processes import run_kame


def test_both_ways_answer_and_are_reported(capsys):
    models.prepare()
    result = run_kame("bench", "--conversation", SPEECH / "01.wav", "--json", timeout=280)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    for way in ("kame", "sequential"):
        (exchange,) = report[way]["exchanges"]
        assert "Paris" in exchange["answer"] and report[way]["median_seconds"] == exchange["seconds"] > 0.4
    show(report)
    assert f"{report['memory_bytes'] / 1e9:.2f} GB" in capsys.readouterr().out
