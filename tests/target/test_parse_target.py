import pytest

import tilewright as tw
from tilewright.runtime.device import get_device
from tilewright.target import host_cpu, parse_spec, parse_target


@pytest.mark.parametrize(
    "text", ["cpu", "llvm", "c", "stackvm", "llvm -device=arm_cpu --system-lib", '{"kind": "llvm"}']
)
def test_spellings_of_this_machine(text):
    assert parse_target(text) == host_cpu()


def test_named_cpus():
    assert parse_target("llvm -mcpu=skylake-avx512").vector_bits == 512
    assert parse_target("llvm -target=aarch64-linux-gnu -mattr=+neon,+dotprod").features == {"neon", "dotprod"}
    assert parse_target(str(host_cpu())).features == host_cpu().features


@pytest.mark.parametrize(
    "spec",
    [
        "cuda -arch=sm_86 -libs=cudnn,cublas -max_num_threads=512",
        "nvptx --mcpu sm_86 --libs cudnn,cublas -max_num_threads 512",
        '{"kind": "cuda", "arch": "sm_86", "libs": ["cudnn", "cublas"], "max_num_threads": 512}',
        {"tag": "nvidia/geforce-rtx-3090", "libs": "cudnn,cublas", "max_num_threads": 512},
    ],
)
def test_a_named_architecture_needs_no_device(spec):
    target = parse_target(spec)
    assert (target.kind, target.capability, target.warp_size, target.max_threads) == ("cuda", 86, 32, 512)
    assert (target.libs, target.max_shared_bytes, target.host) == (("cudnn", "cublas"), 99 << 10, host_cpu())


def test_the_wavefront_follows_the_architecture():
    assert [parse_target(f"rocm -mcpu={arch}").warp_size for arch in ("gfx90a", "gfx942", "gfx1100")] == [64, 64, 32]


def test_hosts_and_families():
    target = parse_target("opencl -device=mali -host='llvm -mtriple=arm64-linux-android'")
    assert (target.family, target.host.architecture) == ("mali", "aarch64")
    assert parse_target("rocm --host=llvm", host="llvm -mcpu=haswell").host.name == "haswell"


def test_limits_come_from_the_device(gpu):
    target, limits = parse_target(gpu), get_device(gpu).limits
    assert (target.arch, target.max_threads) == (limits.arch, limits.max_threads)
    assert (target.max_shared_bytes, target.multiprocessors) == (limits.max_shared_bytes, limits.multiprocessors)
    assert parse_target(str(target)) == target


def test_the_printed_form_parses_back():
    spec = parse_spec("opencl -device=intel_graphics -model='a board' -thread_warp_size=16")
    assert str(spec) == (
        "opencl -keys=intel_graphics,opencl,gpu -device=intel_graphics -max_function_args=128 -max_num_threads=256 "
        "-max_shared_memory_per_block=16384 -max_threads_per_block=256 -model='a board' -texture_spatial_limit=16384 "
        "-thread_warp_size=16"
    )
    assert str(parse_spec(str(spec))) == str(spec)
    assert parse_spec("llvm -keys=arm_cpu").keys == ("arm_cpu",)
    assert parse_spec("vulkan -supports_float16=TRUE -supports_int8").options == {
        "supports_float16": True,
        "supports_int8": True,
    }


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "no kind of target"),
        ("tpu", "'tpu' is no kind of target; use cpu"),
        ("cuda -arhc=sm_80", "no option -arhc; its options are arch"),
        ("cuda -arch=sm_80 -arch=sm_90", "given twice"),
        ("cuda -arch=", "not an option"),
        ("cuda sm_80", "not an option"),
        ("cuda -arch='sm_80 -G'", "not an architecture of cuda"),
        ("cuda -max_num_threads=many", "whole number"),
        ("cuda -max_num_threads=0", "must be positive"),
        ("cuda -host=opencl", "must be a CPU"),
        ("opencl -from_device=99", "no device opencl"),
        ("llvm -model='open", "quotation"),
        ('{"kind": ', "can't read the target"),
        ("ext_dev", "no code generator"),
        (7, "a target is a string"),
    ],
)
def test_bad_targets(spec, message):
    with pytest.raises(tw.Error, match=message):
        parse_target(spec)
