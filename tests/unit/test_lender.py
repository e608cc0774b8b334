"""A few seeds of the lender's nights. `python -m tests.lender` plays as many as you like."""

from tests.lender import play_seeds


def test_every_feature_at_once_keeps_to_the_lenders_own_books():
    seen = play_seeds(range(8), processes=2)
    assert set(seen) >= {"order", "pending", "deferred", "ineligible", "unavailable", "missing", "second"}
    assert set(seen) >= {"hit", "no_hit", "error", "expired", "late", "corrected", "explore", "required"}
    assert set(seen) >= {"carried", "kept", "final again", "recalled", "returned", "unknown column", "exact"}
    assert set(seen) >= {"first version", "second version", "learnt version", "kill", "rebuild", "erasure"}
    assert "override" in seen
