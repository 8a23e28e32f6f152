"""Settings for the property tests. Hypothesis draws the same examples in every run, and shrinks one that fails."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def for_random(examples, shrinks=True):
    """Runs a test with a `random.Random` named `rng`. `PIR_OPT_TEST_SCALE` multiplies the examples."""
    count = round(examples * float(os.environ.get("PIR_OPT_TEST_SCALE", 1)))
    chosen = settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: chosen(given(rng=st.randoms(use_true_random=not shrinks))(test))
