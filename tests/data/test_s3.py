"""Against a real S3 server on loopback, behind a relay that can drop connections."""

import os
import socket
import socketserver
import subprocess
import threading
import time
import uuid
from contextlib import suppress

import fsspec
import httpx
import pytest
import s3fs
import torch

from seesay.errors import SeesayError
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay_cli.main import main
from tests.data.helpers import numbered_dialog, numbers, same_features, write_set

pytestmark = pytest.mark.system

USER, PASSWORD = "seesay-test", "seesay-test-password"


class Relay(socketserver.ThreadingTCPServer):
    """Cuts the next `drops` replies short."""

    daemon_threads, request_queue_size, drops = True, 256, 0

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.lock = port, threading.Lock()

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=self.copy, args=(client, server, False), daemon=True).start()
            self.copy(server, client, True)

    def copy(self, source, target, replies):
        with suppress(OSError):
            while data := source.recv(2**16):
                with self.lock:
                    drop = replies and self.drops > 0 and len(data) > 2000
                    self.drops -= drop
                target.sendall(data[:1500] if drop else data)
                if drop:
                    break
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def relay(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [
        program("minio"),
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        folder / "d",
    ]
    with subprocess.Popen(command, env=environment) as server, Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            while not is_ready(port):
                assert server.poll() is None
                time.sleep(0.1)
            yield relay
        finally:
            relay.shutdown()
            server.kill()


def is_ready(port):
    with suppress(httpx.TransportError):
        return httpx.get(
            f"http://127.0.0.1:{port}/minio/health/cluster", trust_env=False
        ).is_success


@pytest.fixture
def bucket(relay, monkeypatch):
    for name, value in {
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    relay.drops = 0
    name = f"bucket-{uuid.uuid4()}"
    fsspec.filesystem("s3").mkdir(name)
    yield f"s3://{name}"
    s3fs.S3FileSystem.clear_instance_cache()


def test_prepare_inspect_and_stream(bucket, tmp_path, capsys):
    source = {"task": "mnist-dialog", "train": 60, "text_only": True}
    for out in (bucket, bucket, tmp_path):
        prepare(source, out, shard_bytes=50_000)
    remote, local = ShardSet(f"{bucket}/train"), ShardSet(tmp_path / "train")
    assert remote.fingerprint == local.fingerprint
    assert remote.batch(9, 32, seed=1) == local.batch(9, 32, seed=1)
    assert main(["inspect", f"{bucket}/train"]) == 0
    assert "all checksums match" in capsys.readouterr().out


def test_forked_loader_workers_connect_anew(bucket):
    shards = write_set(bucket, 12)
    expected = [numbers(shards.batch(step, 4, seed=0)) for step in range(3)]
    loader = torch.utils.data.DataLoader(
        range(3),
        None,
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=lambda n: numbers(shards.batch(n, 4, 0)),
        timeout=60,
    )
    assert list(loader) == expected


@pytest.mark.parametrize("drops", [1, 7])  # 7 is more than s3fs itself puts up with
def test_dropped_connections_are_retried(bucket, relay, drops):
    shards = write_set(bucket, 12)
    relay.drops = drops
    [dialog] = shards.read([5])
    assert relay.drops == 0
    same_features(dialog.features, numbered_dialog(5).features, rtol=0)


def test_a_truncated_shard_is_named(bucket):
    write_set(bucket, 12)
    fs, path = fsspec.filesystem("s3"), f"{bucket}/shard-000001.tar"
    fs.pipe_file(path, fs.cat_file(path)[:4000])
    with pytest.raises(SeesayError, match=f"{path} is truncated"):
        next(ShardSet(bucket).batches(1, seed=0))


def test_a_wrong_bucket_or_password_is_one_line(bucket, monkeypatch):
    with pytest.raises(SeesayError, match="bucket does not exist"):
        write_set(f"{bucket}-typo/set", 1)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-password")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(SeesayError, match=f"{bucket}: Forbidden"):
        ShardSet(bucket)
