from dataclasses import replace

import pytest

from harness.core.records import PairedSpeedup
from harness.results.speedups import speedup_phrases
from tests.support.synthetic import RANKING, synthetic


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [
        (0.53, 0.76, "probably slower than the reference (0.53× to 0.76×)"),
        (0.53, 0.99, "no clear difference from the reference (0.53× to 0.99×)"),
        (1.01, 1.90, "no clear difference from the reference (1.01× to 1.90×)"),
        (1.20, 1.90, "a gain over the reference that noise could still explain (1.20× to 1.90×)"),
    ],
)
def test_a_pairing_that_is_not_beyond_doubt_is_worded_as_its_bounds_lie(low, high, words):
    record = synthetic(5, 0, lines=1).history().leader(RANKING.name)
    paired = {"reference": PairedSpeedup((low * high) ** 0.5, low, high, "level")}
    assert speedup_phrases(replace(record, paired=paired)) == [words]
