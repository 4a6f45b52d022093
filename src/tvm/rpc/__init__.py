"""Devices of other machines. See docs/rpc.md."""

from tvm._modules import missing_attribute
from tvm.rpc import client, server, tracker
from tvm.rpc.client import LocalSession, RPCSession, TrackerSession, connect, connect_tracker
from tvm.rpc.server import Server

__getattr__ = missing_attribute(__name__)
