"""The job files, and the peer that the benchmark times."""

import pytest
import torch

from benchmarks import raanet_by_round
from benchmarks.harness import Options

TINY = Options(torch.device("cpu"), tiny=True)


@pytest.mark.parametrize("decoder", raanet_by_round.DECODERS)
def test_the_benchmarks_peer_learns_the_same(decoder):
    ours, peer, dialogs = raanet_by_round.twins(TINY, decoder, 2)
    results = []
    for model in (ours.eval(), peer.eval()):
        batch = model.collate(dialogs)
        loss = model(batch) / batch.targets
        results.append((loss, torch.autograd.grad(loss, model.embedding.weight)))
    torch.testing.assert_close(*results)
