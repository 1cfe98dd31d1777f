"""The steps of training and of inference, each in one call."""

from benchmarks.plain import PlainStrategy
from seesay.training.objectives import objective_for
from seesay.training.optimizer import OptimizerConfig


def prefill(model, prompts):
    return model.prefill(model.tokenize(prompts))


def loss_of(model, dialogs):
    objective = objective_for(model)
    return objective(objective.collate(dialogs).to(model.device))


def examples(model, dialogs):
    return [prompt for dialog in dialogs for prompt in objective_for(model).examples(dialog)]


def train(model, dialogs, rates, optimizer=None):
    """A step on all the dialogs for each learning rate. Yields the losses."""
    objective = objective_for(model)
    strategy = PlainStrategy(objective, optimizer or OptimizerConfig())
    batch = objective.collate(dialogs)
    return (strategy.step(batch, rate).loss for rate in rates)
