"""The script that measures the audit's rates."""

from scripts.audit_rates import CASES, find_pairs, measure, table
from tests.support.common import CFG, CHECKPOINT


def test_the_demos_model_is_accepted_and_its_planted_faults_are_counted():
    counts = measure(find_pairs([CHECKPOINT, CFG]), trials=1, seed=0)
    assert {case for case in counts if counts[case].total() == 1} == set(CASES)
    assert counts["Correct"] == {"accepted": 1}
    assert counts["Two twins swapped"] == {"repaired": 1}
    assert counts["A concatenation reversed"] == {"refused": 1}
    assert "| Two twins swapped | 1 | 0 | 1 | 0 | 0 | 0 |" in table(counts)
