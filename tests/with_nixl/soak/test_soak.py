from contextlib import ExitStack

import pytest

from tests.with_nixl.soak.run import Soak


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    with ExitStack() as stack:
        report = Soak(stack, tmp_path, seed=0).run(hand_offs=500, faults=4)
    assert report.problems == []
    assert report.counts["loaded"] >= 500 and report.counts["aborted on D"] and report.counts["aborted on P"]
    assert report.counts["prefixes loaded"] and report.counts["evictions"]
    assert (report.counts["kills and restarts"], report.counts["kills in mid-write"]) == (4, 2)
