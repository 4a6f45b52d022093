"""Devices of other machines. See docs/rpc.md."""

from tvm.rpc import client, server, tracker
from tvm.rpc.client import LocalSession, RPCSession, TrackerSession, connect, connect_tracker
from tvm.rpc.server import Server
