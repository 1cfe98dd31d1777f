"""Joins Ray Train's workers into one process group, on no address but the node's own."""

import os
import socket
import uuid
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device
from torch import distributed

# Ray notices a dead worker. The others may wait long for the first to save or to validate.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


def join() -> torch.device:
    """Start torch.distributed on this worker. Gives the device that Ray assigned to it."""
    context, device = ray.train.get_context(), get_device()
    rank, ranks = context.get_world_rank(), context.get_world_size()
    host = ray.util.get_node_ip_address()
    if host == "127.0.0.1":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        store = _file_store(ranks)
    else:
        # gloo would go by the host's name, which on Debian stands for a loopback address.
        for interface, addresses in psutil.net_if_addrs().items():
            if host in (address.address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = _tcp_store(host, rank, ranks)
    # For DeepSpeed, which takes LOCAL_RANK for the device's index.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(device.index or 0))
    os.environ["DS_ACCELERATOR"] = device.type

    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT
    )
    return device


def _file_store(ranks: int) -> distributed.Store:
    """For one machine. A TCP store would ask the DNS server for the name of 127.0.0.1."""
    folder = ray.get_runtime_context().get_temp_dir()
    return distributed.FileStore(broadcast_from_rank_zero(f"{folder}/ranks-{uuid.uuid4()}"), ranks)


def _tcp_store(host: str, rank: int, ranks: int) -> distributed.Store:
    port, listener = 0, None
    if rank == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        port, listener = server.getsockname()[1], server.detach()
    host, port = broadcast_from_rank_zero((host, port))
    return distributed.TCPStore(host, port, ranks, rank == 0, master_listen_fd=listener)
