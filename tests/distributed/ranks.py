"""Gloo ranks on loopback that are started once, and then run one test body after another."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

TIMEOUT = 480  # seconds for one body; a collective gives up after as long


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.cpp.vec_isa_ok = False  # each probe would start a Python
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        module, name, arguments = connection.recv()
        try:
            torch.manual_seed(0)
            inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            connection.send(None)
        except (Exception, pytest.fail.Exception):
            connection.send(f"on rank {rank}:\n{traceback.format_exc()}")


class Ranks:
    def __init__(self, size, gpu=False):
        self.size, self.gpu, self.processes = size, gpu, {}

    def start(self):
        # A fork server imports torch once for all, but CUDA does not survive a fork.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        multiprocessing.set_forkserver_preload(["gdn_ops.distributed", __name__])
        self.folder = tempfile.TemporaryDirectory()
        with mock.patch.dict(os.environ, {} if self.gpu else {"CUDA_VISIBLE_DEVICES": ""}):
            for rank in range(self.size):
                ours, theirs = context.Pipe()
                arguments = (rank, self.size, f"{self.folder.name}/store", theirs)
                self.processes[ours] = context.Process(target=_serve, args=arguments, daemon=True)
                self.processes[ours].start()
                theirs.close()

    def stop(self):
        for connection, process in self.processes.items():
            process.kill()
            process.join()
            connection.close()
        if self.processes:
            self.folder.cleanup()
        self.processes = {}

    def run(self, body, **arguments):
        """After a failure the other ranks may be waiting in a collective, so all start anew."""
        if not self.processes:
            self.start()
        waiting, deadline = set(self.processes), time.monotonic() + TIMEOUT
        try:
            for connection in waiting:
                connection.send((body.__module__, body.__name__, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} ranks did not finish in {TIMEOUT} s"
                for connection in ready:
                    if failure := connection.recv():
                        pytest.fail(failure, pytrace=False)
                    waiting.remove(connection)
        finally:
            if waiting:
                self.stop()


def on_ranks(body):
    """Make a test run on every process of the `ranks` fixture, each with the same seed."""

    @functools.wraps(body)
    def test(ranks, **arguments):
        ranks.run(body, **arguments)

    signature = inspect.signature(body)
    fixture = inspect.Parameter("ranks", inspect.Parameter.KEYWORD_ONLY)
    test.__signature__ = signature.replace(parameters=[*signature.parameters.values(), fixture])
    return test


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


@functools.cache
def line(size):
    """A 1-D mesh of all four ranks, or of each pair."""
    return init_device_mesh("cpu", (4,)) if size == 4 else grid()["inner"]
