import re
import socket
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from seesay.errors import SeesayError
from seesay.models.folder import load_model
from seesay.training import costs
from seesay.training.job import read_job
from seesay.training.step import checkpoint_activations
from seesay_cli.main import main

ROWS, WIDTH = 10, 32


class Stack(nn.Sequential):
    """Two layers, each of two square matrices."""

    device = torch.device("cpu")
    model = property(lambda self: self)  # it is its own objective

    def __init__(self):
        linears = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)]
        super().__init__(nn.Sequential(*linears[:2]), nn.Sequential(*linears[2:]))

    def forward(self, batch):
        return super().forward(torch.ones(batch.tokens, WIDTH, requires_grad=True)).sum()

    def checkpointed_layers(self):
        return self.children()


BATCH = SimpleNamespace(tokens=ROWS, to=lambda device: BATCH)


def test_a_token_costs_six_operations_for_a_trained_weight_and_four_for_a_frozen_one():
    model = Stack()
    model[1].requires_grad_(False)
    assert costs.flops_per_token(model, [BATCH, BATCH]) == (6 + 4) * 2 * WIDTH**2
    assert all(parameter.grad is None for parameter in model.parameters())
    model(BATCH).backward()
    assert model[0][0].weight.grad is not None


def test_checkpointed_layers_keep_only_their_inputs():
    model, rows = Stack(), ROWS * WIDTH * 4
    assert costs.activation_bytes(model, BATCH) == 4 * rows
    checkpoint_activations(model)
    assert costs.activation_bytes(model, BATCH) == 2 * rows


@pytest.mark.parametrize(("zero", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_state_is_as_large_as_in_the_zero_papers_first_figure(zero, gigabytes):
    assert round(sum(costs.state_bytes(7.5e9, 0, 2, zero, workers=64)) / 1e9, 1) == gigabytes


def test_a_gpu_is_known_by_a_whole_word_of_its_name():
    names = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA L40"
    assert list(map(costs.peak_flops, names)) == [312e12, 756e12, 989e12, None]


def test_a_dry_run_prints_a_job_file_with_its_costs_and_writes_nothing(
    job_file, run, tmp_path, capsys
):
    overrides = [f"output={tmp_path}/dry", "workers=2", "micro_batch_size=1"]
    assert main(["train", str(job_file), "--dry-run", *overrides]) == 0
    printed = capsys.readouterr().out
    assert not (tmp_path / "dry").exists()
    (tmp_path / "printed.yaml").write_text(printed)
    assert read_job(tmp_path / "printed.yaml") == read_job(job_file, overrides)
    model = load_model(run() / "model")
    total = sum(parameter.numel() for parameter in model.parameters())
    assert f"{total:,}, of which {total - model.embedding.weight.numel():,} are trained" in printed
    assert re.search(r"(?s)2 worker\(s\) taking 1 dialog.*total +[\d.]+ GiB", printed)


def test_a_dry_run_prepares_only_a_sample_and_elsewhere(job_file, tmp_path, capsys):
    prepare = "prepare={task: mnist-dialog, train: 30, text_only: true}"
    overrides = [f"output={tmp_path}/dry", "data=null", prepare, "model.reads=text"]
    assert main(["train", str(job_file), *overrides, "validation.every=5", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert f"data: {tmp_path}/dry/data/val" in printed and "not prepared yet" in printed
    assert not (tmp_path / "dry").exists()


def test_a_metrics_port_in_use_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SeesayError, match=f"metrics_port: cannot listen on 127.0.0.1:{port}"):
            run(f"metrics_port={port}")
