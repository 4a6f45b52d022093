"""A loop over every target, as old tests have, and functions that go by the enclosing one."""

import tvm
from tvm.target import Target

for name in ["llvm", "aocl_sw_emu", "aocl", "hexagon", "vpi", "ext_dev"]:
    device = tvm.device(name, 0)
    print(name, device.device_type)
for target in [Target("sdaccel"), Target("aocl"), tvm.target.hexagon("v68"), tvm.target.riscv_cpu(), tvm.target.mali()]:
    print(target.kind.name, [str(key) for key in target.keys], target.mcpu)

whole, host = Target.canon_target_and_host("opencl", "llvm")
print(whole.kind.name, host.kind.name, whole.host.kind.name, Target.canon_target(None))
print([each.kind.name for each in Target.canon_multi_target_and_host({"cpu": "llvm", "cl": "opencl"}, "llvm")])
print(Target.from_device("cpu").kind.name, tvm.target.VirtualDevice(tvm.cpu(0)))
arm = Target("llvm -mtriple=aarch64-linux-gnu -mattr=+dotprod").features
print(bool(arm.is_aarch64), bool(arm.has_dotprod), bool(arm.has_sve))
with Target("llvm -mcpu=haswell"):
    print([bool(tvm.target.codegen.target_has_features(name)) for name in ("avx2", "avx512f")])
tagged = tvm.target.tag.register_tag("lab/board", {"kind": "llvm", "mcpu": "haswell"}, override=True)
print(tagged.mcpu, Target("lab/board").mcpu, "lab/board" in tvm.target.list_tags())


@tvm.target.override_native_generic_func("program_lanes")
def lanes(factor):
    return factor


lanes.register(["mali", "hls"], lambda factor: 4 * factor)
for text in ("llvm", "opencl -device=mali", "aocl"):
    with Target(text):
        print(int(lanes(2)), int(tvm.target.get_native_generic_func("program_lanes")(3)))
