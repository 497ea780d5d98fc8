"""A program that reads a buffer from a peer with real Mooncake or NIXL, and calls them as VERL's engines do.

    transfer.py LIBRARY FOLDER [within] [stay] [hollow]

Each node's process starts two engines. The first reads from the second of the next node, or `within` its own.
With `stay` it does not end. `hollow` says that the cards are hollow_verbs.c's, which move no data.
"""

import ctypes
import importlib
import json
import os
import pickle
import sys
import time
from pathlib import Path

MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
SIZE = 1 << 20


def transfer_command(*arguments):
    return ["python", __file__, *arguments]


class Mooncake:
    def __init__(self, _name, address):
        from mooncake.engine import TransferEngine

        self.engine, host = TransferEngine(), os.environ["RDMA_LAUNCH_NODE_ADDRESS"]
        assert self.engine.initialize(host, "P2PHANDSHAKE", "rdma", "") == 0
        assert self.engine.batch_register_memory([address], [SIZE]) == 0
        self.address, self.contact = address, f"{host}:{self.engine.get_rpc_port()}"

    def read(self, contact, address):
        assert self.engine.transfer_sync_read(contact, self.address, address, SIZE) == 0


class Nixl:
    def __init__(self, name, address):
        self.agent, self.address = importlib.import_module("nixl_cu12._api").nixl_agent(name), address
        self.agent.register_memory([(address, SIZE, 0, "")], "DRAM")
        self.contact = self.agent.get_agent_metadata()

    def read(self, contact, address):
        peer = self.agent.add_remote_agent(contact).decode()
        here, there = (self.agent.get_xfer_descs([(it, SIZE, 0)], "DRAM") for it in (self.address, address))
        handle = self.agent.initialize_xfer("READ", here, there, peer, b"read")
        state = self.agent.transfer(handle)
        while state == "PROC":
            time.sleep(0.001)
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE"
        self.agent.release_xfer_handle(handle)


def gather(folder, value):
    """Gives every node's value, once all are there."""
    folder.mkdir(parents=True, exist_ok=True)
    rank, nodes = os.environ["RDMA_LAUNCH_NODE_RANK"], int(os.environ["RDMA_LAUNCH_NUM_NODES"])
    (folder / f"{rank}.new").write_bytes(pickle.dumps(value))
    (folder / f"{rank}.new").rename(folder / rank)
    files = [folder / str(node) for node in range(nodes)]
    while not all(map(Path.exists, files)):
        time.sleep(0.02)
    return [pickle.loads(file.read_bytes()) for file in files]


def main(library, folder, *options):
    rank = int(os.environ["RDMA_LAUNCH_NODE_RANK"])
    empty, full = ctypes.create_string_buffer(SIZE), ctypes.create_string_buffer(bytes([rank + 1]) * SIZE, SIZE)
    kind = {"Mooncake": Mooncake, "NIXL": Nixl}[library]
    reader, source = kind(f"reader-{rank}", ctypes.addressof(empty)), kind(f"source-{rank}", ctypes.addressof(full))
    sources = gather(Path(folder, "sources"), (source.contact, source.address))
    peer = rank if "within" in options else (rank + 1) % len(sources)
    reader.read(*sources[peer])
    assert empty.raw == bytes([0 if "hollow" in options else peer + 1]) * SIZE
    print("RESULT", json.dumps(dict(os.environ)), flush=True)
    gather(Path(folder, "done"), None)
    if "stay" in options:
        time.sleep(3600)
    os._exit(0)  # Both libraries take a second or more to shut down.


if __name__ == "__main__":
    main(*sys.argv[1:])
