"""Modules, exported programs and .pt2 files through tw.compile, and traced modules through Relay."""

import collections
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.cli import commands

Pair = collections.namedtuple("Pair", ["total", "doubled"])
AUTO = torch.export.Dim.AUTO


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


class Halves(nn.Module):
    """It has a branch on a size, a nested input and nested outputs."""

    def __init__(self):
        super().__init__()
        self.dense, self.shift = nn.Linear(4, 3), torch.arange(3.0)
        self.eval()

    def forward(self, x, extras, flip=False):
        y = self.dense(x.flip(1) if flip else x)
        with torch.no_grad():
            y = y + self.shift
        if x.shape[0] % 2 == 0:
            y = y.clamp(max=float("inf")) / x.shape[0] ** 0.5
        return {"scores": y, "absent": None, "parts": (extras["bias"][1:].max(0)[0], *y.split([1, 2], 1))}


def halves_inputs(rows):
    return torch.randn(rows, 4), {"bias": torch.randn(2 * rows + 1)}, True


def check_halves(model, module, rows):
    x, extras, flip = halves_inputs(rows)
    expected = module(x, extras, flip)
    assert [y.name for y in model.outputs] == ["scores", "parts_0", "parts_1", "parts_2"]
    actual = list(map(torch.as_tensor, model(x, extras_bias=extras["bias"])))
    torch.testing.assert_close(actual, [expected["scores"], *expected["parts"]])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    module, path = Halves(), tmp_path_factory.mktemp("programs") / "halves.pt2"
    sizes = ({0: AUTO}, {"bias": {0: 2 * torch.export.Dim("n", max=50) + 1}}, None)
    program = torch.export.export(module, halves_inputs(4), dynamic_shapes=sizes)
    torch.export.save(program, path)
    return module, program, path


@pytest.mark.parametrize("form", [1, 2], ids=["program", "file"])
def test_a_program_keeps_its_open_sizes_and_their_conditions(exported, form):
    model = tw.compile(exported[form], threads=1)
    assert [x.shape for x in model.inputs] == [("x[0]", 4), ("extras_bias[0]",)]
    for rows in (2, 10):
        check_halves(model, exported[0], rows)
    for rows, length, message in ((3, 7, r"x\[0\] % 2 == 0"), (4, 8, "axis 0 of 'extras_bias'"), (4, 103, "<= ")):
        with pytest.raises(tw.Error, match=f"exported for.*{message}"):
            model(torch.zeros(rows, 4), torch.zeros(length))
    with pytest.raises(tw.Error, match="exported for"):
        tw.compile(exported[form], shapes={"x": (3, 4)})


def test_a_module_has_the_open_sizes_that_shapes_names():
    module = Halves()
    shapes = {"x": ("rows", None), "extras_bias": ("length",)}
    model = tw.compile(module, example_inputs=halves_inputs(4), shapes=shapes, threads=1)
    assert model.inputs[0].shape == ("rows", 4)
    check_halves(model, module, 6)
    with pytest.raises(tw.Error, match="rows % 2 == 0"):
        model(torch.zeros(5, 4), torch.zeros(3))


def test_an_example_with_a_batch_of_one_may_leave_it_open():
    layers = [nn.Conv2d(2, 4, 3, 2), nn.ReLU(inplace=True), nn.Upsample(scale_factor=1.5), nn.Flatten(2)]
    module, shapes = nn.Sequential(*layers).eval(), {"input": ("batch", 2, "height", 9)}
    model = tw.compile(module, example_inputs=np.zeros((1, 2, 9, 9), np.float32), shapes=shapes, threads=1)
    for x in (torch.randn(1, 2, 12, 9), torch.randn(3, 2, 7, 9)):
        torch.testing.assert_close(torch.as_tensor(model(x)), module(x))


def test_named_tuples_name_the_outputs():
    model = tw.compile(Call(lambda x: Pair(x.sum(), [x * 2])), example_inputs={"x": torch.ones(2)})
    assert [y.name for y in model.outputs] == ["total", "doubled_0"]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear(3, 3), {}, r"training mode; call its eval\(\)"),
        (Call(torch.relu_), {}, "changes its input 'x'"),
        (Call(lambda x: object()), {}, "output 'output' is a object, not a tensor"),
        (Call(lambda x: x if x.sum() > 0 else -x), {}, "PyTorch can't export the model"),
        (Call(lambda x: x.view(6)), {"shapes": {"x": ("n", 3)}}, "'n' of 'x' can't vary.* at 2"),
        (Call(abs), {"shapes": {"y": (2, 3)}}, "the model's inputs are 'x'"),
        (Call(abs), {"example_inputs": None}, "needs example_inputs"),
        (Call(abs), {"example_inputs": {"y": torch.ones(1)}}, r"don't fit the model's forward\(x\)"),
        (
            nn.Sequential(Call(torch.poisson), nn.Sequential(Call(torch.rand_like), Call(torch.i0))).eval(),
            {},
            r"aten.i0: '1.1/i0'\n  aten.poisson: '0/poisson'",
        ),
    ],
)
def test_what_cannot_be_compiled_is_refused(module, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(module, **{"example_inputs": torch.ones(2, 3), **options})


def altered(source, folder, changes):
    """A copy of an archive. `changes` has a function for each member whose name ends in its key."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(folder / "altered.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, next((change(data) for end, change in changes.items() if name.endswith(end)), data))
    return folder / "altered.pt2"


def replacing(old, new):
    def change(data):
        assert old.encode() in data
        return data.replace(old.encode(), json.dumps(new)[1:-1].encode())

    return change


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_file_is_unpickled_or_evaluated(exported, tmp_path):
    module, _, path = exported
    trace = tmp_path / "ran"
    payload, code = pickle.dumps(Touch(trace)), f"open({str(trace)!r}, 'w')"
    check_halves(tw.compile(altered(path, tmp_path, {"model.pt": lambda _: payload})), module, 4)
    pickled = {"weight_0": lambda _: payload}
    pickled["weights_config.json"] = lambda data: data.replace(b'"use_pickle": false', b'"use_pickle": true')
    for changes, message in [
        (pickled, "'dense.weight' is not a plain tensor but a pickle"),
        ({"model.json": replacing("Integer(1)", code)}, "can't read the size"),
        ({"model.json": replacing("% 2) == 0", f"% 2) == {code}")}, "can't compute the size"),
        ({"model.json": replacing("torch.ops.aten.linear.default", "torch.load")}, "torch.load: 'dense'"),
        ({"model.json": replacing("aten.flip.default", "aten.save.default")}, "aten.save"),
        ({"model.json": lambda data: data[:-9]}, "is damaged"),
        ({"weight_0": lambda data: data[:-4]}, "is damaged"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.compile(altered(path, tmp_path, changes))
    assert not trace.exists()


def test_the_command_compiles_a_file(exported, tmp_path):
    settings = commands.Settings(threads=1, shape_options=["x=4x4", "extras_bias=9"])
    commands.compile_model(exported[2], tmp_path / "halves.tw", settings, as_json=True)
    check_halves(tw.load(tmp_path / "halves.tw"), exported[0], 4)


def test_importing_tilewright_leaves_pytorch_alone():
    code = "import sys, tilewright, tvm.relay.frontend; tilewright.compile; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_relay_imports_a_traced_module(tmp_path):
    import tvm
    from tvm import relay
    from tvm.contrib import graph_executor

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.table = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Embedding(5, 18)
            self.norm.running_mean.normal_()

        def forward(self, x, tokens):
            y = self.norm(self.conv(x)).relu_()
            return y.view(y.size(0) * 2, -1) + self.table(tokens), y.mean((2, 3))

    module, x, tokens = Net().eval(), torch.randn(1, 2, 5, 5), torch.tensor([4, 1])
    traced = torch.jit.trace(module, (x, tokens))
    mod, params = relay.frontend.from_pytorch(traced, [("image", x.shape), ("ids", ((2,), "int64"))])
    assert {"conv.weight", "norm.running_mean", "table.weight"} <= set(params)
    executor = graph_executor.GraphModule(relay.build(mod, target="llvm", params=params)["default"](tvm.cpu()))
    executor.run(image=x.numpy(), ids=tokens.numpy())
    torch.testing.assert_close(
        [torch.as_tensor(executor.get_output(n).numpy()) for n in (0, 1)], list(module(x, tokens))
    )
    traced.save(tmp_path / "net.pt")
    _, loaded = relay.frontend.from_pytorch(
        torch.jit.load(tmp_path / "net.pt"), [("image", x.shape), ("ids", ((2,), "int64"))]
    )
    assert {name: x.numpy().tolist() for name, x in loaded.items()} == {
        name: x.numpy().tolist() for name, x in params.items()
    }
    with pytest.raises(tw.Error, match="each of the model's 2 inputs"):
        relay.frontend.from_pytorch(traced, [("image", x.shape)])
