import pytest
import torch

from seesay.errors import SeesayError
from seesay.models.folder import save_model
from seesay.shards import ShardSet
from seesay.training.job import read_job
from seesay.training.objectives import objective_for
from seesay.training.start import first_model, learnable
from tests.toy_corpus import ToyCorpus


@pytest.fixture
def start(job_file, tmp_path):
    """Starts the tiny job from a model with other weights and words than it would make."""
    job = read_job(job_file, ["seed=5"])
    earlier = first_model(job, ToyCorpus(count=1))
    save_model(earlier, tmp_path / "earlier")

    def start(*overrides):
        later = read_job(job_file, [f"start_from={tmp_path}/earlier", *overrides])
        return first_model(later, ShardSet(job.data))

    start.earlier = earlier
    return start


def test_start_from_takes_weights_and_words_but_the_jobs_settings(start):
    model = start("dropout=0.25", "model.objective=relevance")
    torch.testing.assert_close(model.state_dict(), start.earlier.state_dict(), atol=0, rtol=0)
    assert model.vocabulary.words == start.earlier.vocabulary.words
    assert (model.config.dropout, model.config.objective) == (0.25, "relevance")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=9", "they were trained with model.width=15$"),
        ("model={name: crossmod}", "holds raanet, not crossmod"),
        ("start_from=nowhere", "nowhere: no model folder here"),
    ],
)
def test_a_model_that_does_not_fit_the_job_is_refused(start, override, message):
    with pytest.raises(SeesayError, match=message):
        start(override)


def test_the_objective_says_which_dialogs_teach_it(start, job_file):
    shards = ShardSet(read_job(job_file).data)
    assert list(learnable(shards, objective_for(start()))) == [1, 2, 4, 5, 6, 8, 9, 10]
    with pytest.raises(SeesayError, match="holds no dense annotation"):
        next(learnable(shards, objective_for(start("model.objective=relevance"))))
