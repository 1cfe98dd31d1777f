import pytest

from benchmarks.models import every_turn


@pytest.fixture
def talkative(twins):
    """Twins that favour a few known words, and end their answers at various lengths."""
    ours, stock, dialogs = twins
    for head in (ours.t5.head, stock.t5.lm_head):
        favoured = head.weight.data[20:32] * 6
        head.weight.data.zero_()[[1, *range(21, 32)]] = favoured
    return ours, stock, every_turn(dialogs)
