import pytest

from seesay.errors import SeesayError
from seesay.training.job import read_job

JOB = """\
# A comment
output: runs/a
data: shards/train
model:
  name: raanet
  width: 32
optimizer:
  learning_rate: 3e-4
steps: 10
batch_size: 4
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def test_overrides_reach_into_sections(file):
    job = read_job(file, ["model.heads=2", "dropout=0", "output=007", "precision=BF16", "zero=3"])
    assert (job.model.width, job.model.heads, job.model.dropout) == (32, 2, 0)
    assert (job.output, job.precision, job.zero) == ("007", "bf16", 3)
    assert job.optimizer.learning_rate == 3e-4  # which YAML 1.1 takes for text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_job(file, encoding):
    clean = read_job(file)
    file.write_bytes(JOB.replace("\n", "\r\n\r\n").encode(encoding))
    assert read_job(file) == clean


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("step=3", "unknown key step; did you mean steps"),
        ("Steps=3", "unknown key Steps; did you mean steps"),
        ("model.widht=3", "unknown key model.widht; did you mean model.width"),
        ("learning_rate=1", "did you mean optimizer.learning_rate"),
        ("model.name=bert", "model.name must be .*raanet.*, not 'bert'"),
        ("model.width=wide", "model.width is 'wide'"),
        ("dropout=1.5", "dropout must be from 0 to below 1, not 1.5"),
        ("optimizer.learning_rate=0", "learning_rate must be above 0"),
        ("optimizer.decay=step", "optimizer.decay is 'step'.*'cosine'"),
        ("precision=fp16", "fp16 overflows"),
        ("steps=0", "steps is 0"),
        ("zero=4", "zero is 4"),
        ("output=", "output is ''"),
        ("steps", "not key=value"),
        ("steps.first=1", "steps has no keys"),
        ("steps=[", "not valid YAML"),
        ("validation.evry=5", "unknown key validation.evry; did you mean validation.every"),
        ("validation.every=5", "validation.data is missing"),
        ("offload_optimizer=true", "needs zero to be 1, 2 or 3"),
        ("metrics_port=70000", "metrics_port is 70000"),
        ("prepare={task: mnist-dialog, gird: 2}", "gird"),
    ],
)
def test_a_bad_setting_gives_one_line(file, override, message):
    with pytest.raises(SeesayError, match=f"job.yaml: .*{message}") as raised:
        read_job(file, [override])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds `key: value` lines"),
        (JOB + "steps: 20\n", "line 11: steps is given twice"),
        (JOB + "model.heads: 2\n", "nest the parts"),
        (JOB.replace("  width", "\twidth"), "line 6: not valid YAML"),
        (JOB.replace("steps: 10\n", ""), "steps is missing"),
        (JOB.replace("data: shards/train\n", ""), "data is missing"),
        (JOB.replace("model:", "modle:"), "unknown key modle; did you mean model"),
        (JOB.replace("name:", "nmae:"), "model.name must be"),
    ],
)
def test_a_bad_file_gives_one_line(file, text, message):
    file.write_text(text)
    with pytest.raises(SeesayError, match=message):
        read_job(file)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SeesayError, match=r"nowhere\.yaml: No such file"):
        read_job(tmp_path / "nowhere.yaml")
