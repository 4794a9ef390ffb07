import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbtrain
from nbtrain.tracking.read.spikes import SpikeFinder
from tests import jobs

STEPS = np.arange(1, 1001)
CALM = 2 * np.exp(-STEPS / 150) + 0.1 * np.random.default_rng(0).gamma(9, 1 / 9, 1000)


@given(
    st.sets(st.integers(5, 330).map(lambda i: 3 * i), max_size=3),
    st.sets(st.integers(0, 1000), max_size=9),
)
def test_planted_spikes_are_found_however_the_series_arrives(planted, cuts):
    values, finder = CALM.copy(), SpikeFinder()
    values[[step - 1 for step in planted]] = [10 + step for step in planted]
    for part in np.split(np.arange(1000), sorted(cuts)):
        finder.add(STEPS[part], values[part])
    assert finder.spikes()[0].tolist() == sorted(planted, reverse=True)


def test_a_run_gives_the_step_the_value_and_the_replica():
    data = np.ones((60, 4), np.float32)
    data[20, 1], data[40:43, 3], data[50:, 2] = 9, 37, np.nan
    run = jobs.counter_trainer(4).fit(list(data), epochs=1, stop_on_nan=False)
    np.testing.assert_equal(
        run.spikes().to_numpy(float), [[51, np.nan, 2], [41, 10, 3], [21, 3, 1]]
    )
    with nbtrain.track() as tracked:
        for value in [5, *[1] * 20, 4, 1]:
            tracked.log({"error": value, "short": 1} if value == 5 else {"error": value})
    assert tracked.spikes("error").step.tolist() == [22] and tracked.spikes("short").empty
    assert tracked.spikes("error").replica.isna().all() and tracked.parent is None
    with pytest.raises(KeyError, match="No metric is named 'loss'.*'error'"):
        tracked.spikes()
