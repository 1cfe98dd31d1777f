import subprocess
import sys

import pytest
import torch

from benchmarks.plain import PlainStrategy
from seesay.errors import SeesayError
from seesay.training.objectives import objective_for
from seesay.training.optimizer import OptimizerConfig, make_optimizer, set_rate
from seesay.training.step import MicroBatch, train_step
from tests.toy_corpus import ToyCorpus, tiny_raanet

CORPUS = ToyCorpus()


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("linear", [3, 6, 6, 4, 2]), ("cosine", [3, 6, 6, 4.5, 1.5]), ("none", [3, 6, 6, 6, 6])],
)
def test_the_rate_warms_up_and_decays_and_no_step_is_wasted(decay, rates):
    config = OptimizerConfig(learning_rate=6, warmup_steps=2, decay=decay)
    assert [config.rate(step, 5) for step in range(1, 6)] == pytest.approx(rates)


def test_a_warm_up_can_start_above_zero_and_the_rate_can_halve():
    config = OptimizerConfig(8, warmup_steps=2, warmup_from=4, decay="halving", halve_every=3)
    assert [config.rate(step, 7) for step in range(1, 8)] == [6, 8, 8, 4, 4, 4, 2]


def test_the_longest_matching_name_sets_a_parameters_rate():
    model = tiny_raanet(CORPUS)
    factors = {"encoder": 0.5, "encoder.gate": 0.1, "embedding": 0}
    optimizer = make_optimizer(model, OptimizerConfig(rate_factors=factors, weight_decay=0.3))
    set_rate(optimizer, 2.0)
    found = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert found[model.encoder.gate.weight] == (0.2, 0.3)
    assert found[model.encoder.gate_value.weight] == (1.0, 0.3)
    assert found[model.head.bias] == (2.0, 0.0)
    assert model.embedding.weight not in found and not model.embedding.weight.requires_grad
    with pytest.raises(SeesayError, match="'encodr' among embedding, encoder"):
        make_optimizer(model, OptimizerConfig(rate_factors={"encodr": 0.1}))


def test_steps_overfit_a_few_dialogs():
    objective = objective_for(tiny_raanet(CORPUS, width=32, dropout=0.0))
    strategy, batch = PlainStrategy(objective, OptimizerConfig()), objective.collate(CORPUS.dialogs)
    losses = [train_step(strategy, [MicroBatch(batch)], rate=0.01).loss for _ in range(100)]
    assert losses[0] > 2 and losses[-1] < 0.05


def test_a_dummy_batch_teaches_nothing():
    model = tiny_raanet(CORPUS)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    objective = objective_for(model)
    dummy = MicroBatch(objective.collate(CORPUS.dialogs), 0)
    assert train_step(PlainStrategy(objective, OptimizerConfig()), [dummy], 1.0) == (0, 0, 0)
    torch.testing.assert_close(model.state_dict(), before)


def test_the_step_and_the_models_import_without_the_cluster_stack():
    absent = ["ray", "deepspeed", "pydantic", "msgspec", "webdataset", "timm"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); "
        "import seesay.training.step, seesay.training.costs, seesay.models.folder"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
