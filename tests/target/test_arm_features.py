"""What an Arm machine is found to have."""

import mmap
import sys

import pytest

import tilewright as tw
from tilewright.matrix_instructions import byte_products
from tilewright.runtime.cpu import host
from tilewright.target import host_cpu, parse_target
from tilewright.target.cpu import reported_cpu

TRIPLE = "aarch64-unknown-linux-gnu"
# AT_HWCAP, as QEMU's models of these processors give it.
CORTEX_A72, NEOVERSE_N1 = 0x8FB, 0x119FFB


@pytest.fixture
def pretend(monkeypatch):
    def become(capabilities):
        monkeypatch.setattr(host, "triple", lambda: TRIPLE)
        monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: {"neon": True})
        monkeypatch.setattr(host, "_auxiliary_value", lambda entry: capabilities if entry == 16 else 0)
        monkeypatch.setattr(host, "features", host.features.__wrapped__)

    return become


def test_a_newer_processor_uses_dotprod(pretend):
    pretend(NEOVERSE_N1)
    assert byte_products(host_cpu.__wrapped__().matrix_instructions) == ("int8", "int8")
    host.require(TRIPLE, ["neon", "dotprod", "fullfp16", "v8.2a"])
    with pytest.raises(tw.Error, match="lacks: i8mm, sve;"):
        host.require(TRIPLE, ["neon", "i8mm", "sve"])


def test_an_older_one_refuses_what_was_built_for_it(pretend):
    needed = parse_target(f"llvm -mtriple={TRIPLE} -mcpu=cortex-a76 -mattr=+v8.2a").features
    pretend(CORTEX_A72)
    assert host_cpu.__wrapped__().features == {"neon"}
    with pytest.raises(tw.Error, match=r"lacks: dotprod, fullfp16, v8\.2a;"):
        host.require(TRIPLE, needed)


def test_a_remote_machines_name_promises_no_more_than_it_reported():
    assert parse_target(str(reported_cpu(TRIPLE, "neoverse-v1", ["neon"]))).features == {"neon"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has getauxval")
def test_the_system_is_asked():
    assert host._auxiliary_value(6) == mmap.PAGESIZE
