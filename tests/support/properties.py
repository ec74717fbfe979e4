"""Property tests are seeded. To fuzz with 50 times as many new examples: `KAME_TEST_FUZZ=50 pytest -m hypothesis`."""

import os

from hypothesis import HealthCheck, settings

FUZZ = int(os.environ.get("KAME_TEST_FUZZ") or 0)


def examples(count):
    return settings(
        max_examples=count * (FUZZ or 1),
        derandomize=not FUZZ,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
