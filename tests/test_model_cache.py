"""The cache of whole models: what it spares, and that it never serves a stale result."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, assert_close, in_onnxruntime
from tilewright import _imported, compiling, model_cache
from tilewright.environment import finishing_kernels
from tilewright.runtime import cache, digests, installation, mapping

X = np.ones((1, 32), "float32")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """A cache that holds the kernel of `layer`, so that each test needn't compile it."""
    folder = tmp_path_factory.mktemp("layer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(folder))
        compile(layer(1))
    return folder


@pytest.fixture(autouse=True)
def folder(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(shutil.copytree(kernels, tmp_path / "cache")))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MODELS", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """It gains an item whenever a graph is compiled."""
    calls, compile_model = [], compiling.compile_model

    def counted(*arguments, **named):
        calls.append(arguments)
        return compile_model(*arguments, **named)

    monkeypatch.setattr(compiling, "compile_model", counted)
    return calls


@pytest.fixture
def apart(monkeypatch):
    """However few the weights, they get an entry of their own."""
    monkeypatch.setattr(model_cache, "_FEW_BYTES", 0)


def layer(weight):
    """For `X`, each of its results is 32 times the weight."""
    net = Net()
    return net.model(net.MatMul(net.input(1, 32), np.full((32, 64), weight, "float32")))


def save(path, weight, external=False):
    """Gives the file that holds the weights."""
    path.parent.mkdir(exist_ok=True)
    path.with_name("weights.bin").unlink(missing_ok=True)
    onnx.save(layer(weight), path, save_as_external_data=external, location="weights.bin")
    return path.with_name("weights.bin") if external else path


def compile(model, *arguments, **options):
    return tw.compile(model, *arguments, **{"threads": 1} | options)


def weight_of(model, **options):
    (weight,) = np.unique(compile(model, **options)(X) / 32)
    return weight


def set_weights(path, old, new):
    """In place, keeping the file's size and time."""
    status = path.stat()
    with open(path, "r+b") as file:
        content = file.read().replace(np.float32(old).tobytes() * 2048, np.float32(new).tobytes() * 2048)
        file.seek(0)
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def start(script, folder, **variables):
    command = [sys.executable, "-c", "import sys, numpy as np, tilewright as tw\n" + textwrap.dedent(script)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE)


def printed(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output.strip()


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    save(tmp_path / "model.onnx", 3, external=True)
    compile(tmp_path / "model.onnx")
    script = """
        y = tw.compile("model.onnx", threads=1)(np.ones((1, 32), "float32"))
        parts = ("compiler", "codegen", "kernels", "graph", "ops", "te", "ir", "tuning")
        print(np.unique(y), [name for name in ("onnx", *(f"tilewright.{p}" for p in parts)) if name in sys.modules])
    """
    assert printed(start(script, tmp_path)) == "[96.] []"


@pytest.mark.parametrize("external", [False, True])
def test_a_file_goes_by_its_content_alone(tmp_path, compilations, external):
    weights = save(tmp_path / "a" / "model.onnx", 1, external)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b") / "model.onnx"
    assert weight_of(tmp_path / "a" / "model.onnx") == 1
    set_weights(weights, 1, 2)
    assert [weight_of(path) for path in (tmp_path / "a" / "model.onnx", copy) * 2] == [2, 1, 2, 1]
    assert len(compilations) == 2


def test_a_proto_goes_by_its_content(compilations):
    model = layer(1)
    assert [weight_of(model), weight_of(layer(1)), len(compilations)] == [1, 1, 1]
    model.graph.initializer[0].CopyFrom(layer(2).graph.initializer[0])
    assert weight_of(model) == 2
    del model.opset_import[:]
    with pytest.raises(tw.Error, match="which ONNX opset"):
        compile(model)


def test_a_link_is_followed_each_time(tmp_path):
    for weight in (1, 2):
        save(tmp_path / f"{weight}.onnx", weight)
    for weight in (1, 2, 1):
        (tmp_path / "link.onnx").unlink(missing_ok=True)
        (tmp_path / "link.onnx").symlink_to(tmp_path / f"{weight}.onnx")
        assert weight_of(tmp_path / "link.onnx") == weight


def test_external_data_is_refused_as_without_a_cache(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    weights = save(path, 1, external=True)
    compile(path)
    outside = weights.rename(tmp_path / "outside.bin")
    with pytest.raises(tw.Error, match="is missing"):
        compile(path)
    weights.symlink_to(outside)
    with pytest.raises(tw.Error, match="leads outside"):
        compile(path)


def test_external_data_in_a_function_is_covered(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        main (float[1, 32] x) => (float[1, 64] y) { y = local.layer(x) }
        <domain: "local", opset_import: ["" : 21]>
        layer (x) => (y) { w = Constant<value = float {0}>()  y = MatMul(x, w) }""")
    weights = save(tmp_path / "model.onnx", 1, external=True)
    (tensor,) = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.initializer
    model.functions[0].node[0].attribute[0].t.CopyFrom(tensor)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert weight_of(tmp_path / "model.onnx") == 1
    set_weights(weights, 1, 2)
    assert weight_of(tmp_path / "model.onnx") == 2


def test_a_proto_that_changes_while_it_is_compiled_is_not_kept():
    model = layer(1)

    def interfere(*progress):
        model.graph.initializer[0].raw_data = layer(2).graph.initializer[0].raw_data

    compile(model, progress=interfere)
    assert weight_of(layer(1)) == 1


@pytest.mark.parametrize("and_back", [False, True])
def test_a_file_that_is_exchanged_after_its_digest_was_taken_is_not_kept(tmp_path, monkeypatch, and_back):
    first, second, link = save(tmp_path / "1.onnx", 1), save(tmp_path / "2.onnx", 2), tmp_path / "link.onnx"
    store, read_model = model_cache.Entry.store, compiling.read_model

    def point_at(path):
        link.unlink(missing_ok=True)
        link.symlink_to(path)

    def read_other(path):
        point_at(second)
        return read_model(path)

    def store_later(*arguments):
        point_at(first if and_back else second)
        store(*arguments)

    point_at(first)
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "read_model", read_other)
        patch.setattr(model_cache.Entry, "store", store_later)
        assert weight_of(link) == 2
    assert weight_of(first) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2},
        {"precision": "float16"},
        {"target": "llvm -mattr=-fma"},
        {"shapes": {"x0": (1, 32)}},
        {"placement": {"MatMul": "cpu"}},
        {"max_sizes": {"n": 4}},
        {"state": {"x0": "y"}},
        {"TILEWRIGHT_CHECKED": "1"},
        {"TILEWRIGHT_EMULATE": "cuda"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_option_is_in_the_key(monkeypatch, options):
    compile(layer(1))
    monkeypatch.setattr(compiling, "compile_model", lambda *arguments, **named: sys.exit("compiling"))
    assert weight_of(layer(1)) == 1
    for name in filter(str.isupper, options):
        monkeypatch.setenv(name, options[name])
    with pytest.raises(SystemExit, match="compiling"):
        compile(layer(1), **{name: value for name, value in options.items() if name.islower()})


def test_a_variable_that_changes_while_compiling_keeps_the_model_out(folder, monkeypatch):
    compile(layer(1), progress=lambda *progress: monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda"))
    assert not list(folder.glob("*.model"))


def test_a_log_goes_by_its_content_and_is_complained_of_again(tmp_path, compilations):
    for name, content, count in [("a.log", "", 1), ("b.log", "", 1), ("a.log", "# changed\n", 2)]:
        (tmp_path / name).write_text(content)
        with pytest.warns(UserWarning, match=f"{name}' has no record") as caught:
            compile(layer(1), log=tmp_path / name)
        assert [len(compilations), caught[0].filename] == [count, __file__]


def test_a_missing_library_is_warned_of_again(monkeypatch):
    from tilewright.runtime.vendors import CBLAS

    monkeypatch.setattr(CBLAS, "_load", lambda device: None)
    for _ in range(2):
        monkeypatch.setattr(CBLAS, "_warned", set())  # as in a new process
        with pytest.warns(UserWarning, match="was not found"):
            compile(layer(1), "llvm -libs=cblas")


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_a_model_for_a_gpu(kind, require_gpu, compilations):
    target, finished = require_gpu(kind), []
    compile(layer(2), target)
    assert [weight_of(layer(2), target=target), len(compilations)] == [2, 1]
    with finishing_kernels(lambda kernels, target: finished.extend(kernels) or list(kernels)):
        compile(layer(2), target)
    assert finished


def test_the_version_of_a_gpus_compiler_is_in_the_key(require_compiler, monkeypatch):
    from tilewright.options import Options
    from tilewright.target import compilers, parse_target
    from tilewright.target.placement import Placement

    require_compiler("cuda")
    placement = Placement.on(parse_target("cuda -arch=sm_80"))
    before = Options(placement, 1).key()
    monkeypatch.setattr(compilers.Nvrtc, "_call", lambda self, name: [99, 0])
    assert Options(placement, 1).key() != before


def test_a_model_with_state_a_bound_and_a_branch(folder, apart, compilations):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        main (float[n] past, float[1] x, bool negate) => (float[m] present, float[2] y) {
            present = Concat<axis = 0>(past, x)
            sum = ReduceSum(present)
            y = If(negate) <then_branch = a () => (float[2] z) <float[2] k = {-1, -2}> { z = Mul(sum, k) },
                            else_branch = b () => (float[2] z) <float[2] k = {10, 20}> { z = Mul(sum, k) }>
        }""")
    for start in ("cold", "warm", "without weights"):
        if start == "without weights":
            next(folder.glob("*.weights")).unlink()
        session = compile(model, state={"past": "present"}, max_sizes={"n": 4}).session()
        results = [session(x=X[0, :1], negate=np.array(flag)).tolist() for flag in (True, False)]
        assert results == [[-1, -2], [20, 40]]
    assert len(compilations) == 1


def test_a_default_can_still_be_fed(tmp_path, compilations):
    model, path = layer(1), tmp_path / "model.onnx"
    name = model.graph.initializer[0].name
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (32, 64)))
    onnx.save(model, path)
    feeds = {"x0": X, name: np.full((32, 64), 5, "float32")}
    for _ in range(2):
        assert np.unique(pickle.loads(pickle.dumps(compile(path))).run(feeds)) == 5 * 32
    assert len(compilations) == 2
    warm = compile(path)
    set_weights(path, 1, 2)
    with pytest.raises(tw.Error, match="has changed since"):
        warm.run(feeds)


@pytest.mark.parametrize("kind", ["model", "weights", "locations", "packing"])
@pytest.mark.parametrize("damage", ["cut", "changed", "open to others"])
def test_a_damaged_entry_is_not_believed(tmp_path, folder, apart, kind, damage):
    save(tmp_path / "model.onnx", 3, external=True)
    compile(tmp_path / "model.onnx")
    (entry,) = folder.glob(f"*.{kind}")
    content = entry.read_bytes()
    if damage == "open to others":
        entry.chmod(0o666)
    else:
        entry.write_bytes(content[:-1] if damage == "cut" else content[:-1] + b"\x7f")
    if kind == "packing":
        next(folder.glob("*.weights")).unlink()
    assert weight_of(tmp_path / "model.onnx") == 3
    assert entry.stat().st_mode & 0o777 == 0o644 and entry.read_bytes()[-1:] == content[-1:]


def test_a_loaded_model_outlives_its_entry(folder, apart):
    compile(layer(3))
    warm = compile(layer(3))
    for entry in folder.iterdir():
        os.truncate(entry, 0)
    assert np.unique(warm(X)) == 96


@pytest.mark.parametrize("mapped", [False, True])
def test_large_weights_are_written_aside_checked_and_outlive_their_file(folder, monkeypatch, mapped):
    monkeypatch.setattr(cache, "_LARGE_BYTES", 1 << 20)
    monkeypatch.setattr(mapping, "_file_system", lambda device: "ext4" if mapped else "nfs")
    monkeypatch.setattr(mapping, "_bytes_on_huge_pages", itertools.count(step=1 << 30).__next__)
    weights = np.random.default_rng(0).integers(256, size=5 << 20, dtype=np.uint8)
    store, digest = cache.open_cache(), digests.digest_memory(weights.data)
    store.write_weights(weights, digest)
    found = store.read_weights(digest, weights.nbytes)
    assert mapped or found.flags.writeable
    (entry,) = folder.glob("*.weights")
    assert entry.stat().st_mode & 0o222 == 0
    for damaged in (weights[:-1], weights[::-1]):
        entry.unlink()
        entry.write_bytes(damaged.tobytes())
        entry.chmod(0o444)
        assert store.read_weights(digest, weights.nbytes) is None
    assert np.array_equal(found, weights)


@pytest.mark.parametrize("form", ["file", "external", "proto"])
def test_a_model_too_large_for_the_cache_reuses_its_plan(tmp_path, folder, compilations, monkeypatch, form):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    net = Net()
    transposed = net.Transpose(net.random(512, 512) / 16)
    scaled = net.Mul(net.MatMul(net.input(1, 512), transposed), net.random(512))
    model = net.model(net.Add(scaled, net.Constant(value=onnx.numpy_helper.from_array(net.random(16, 512)))))
    feeds, sources = net.feeds(), [model, model]
    expected = in_onnxruntime(model, feeds)
    if form != "proto":
        (tmp_path / "a").mkdir()
        onnx.save(model, tmp_path / "a" / "model.onnx", save_as_external_data=form == "external")
    for number in range(2):
        if form != "proto":  # the weights must come from this copy, since the other is gone
            sources[number] = (tmp_path / "ab"[number]).rename(tmp_path / "bc"[number]) / "model.onnx"
        assert_close(compile(sources[number]).run(feeds), expected)
    assert len(compilations) == 1
    assert sum(entry.stat().st_size for entry in folder.iterdir()) < 2**18


def test_weights_make_room_for_others_and_come_back(folder, compilations, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    for weight in (1, 2, 1, 2):
        net = Net()
        model = net.model(net.MatMul(net.input(1, 32), np.full((32, 5000), weight, "float32")))
        assert weight_of(model) == weight
        assert len(list(folder.glob("*.weights"))) == 1
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20
    assert len(compilations) == 2


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MODELS", "0")
    compile(layer(1))
    assert {entry.suffix for entry in folder.iterdir()} == {".kernel"}
    monkeypatch.setenv("TILEWRIGHT_CACHE_MODELS", "no")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_MODELS must be 0 or 1"):
        compile(layer(1))


def test_every_piece_of_a_file_counts_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 4)
    contents, found = [b"", b"aaaabbbbc", b"bbbbaaaac", b"aaaabbbbd", b"aaaabbbb"], set()
    for content in contents:
        (tmp_path / "file").write_bytes(content)
        with open(tmp_path / "file", "rb", buffering=0) as file:
            found |= {digests.digest_file(file, len(content)), digests.digest_memory(memoryview(content))}
            with pytest.raises(OSError, match="cut short"):
                digests.digest_file(file, len(content) + 1)
    assert len(found) == len(contents)


@pytest.mark.parametrize("changed", ["ours/deep/pass.py", "wheel-1.0.dist-info/RECORD", "editable/core.py"])
def test_code_goes_by_its_content(tmp_path, monkeypatch, changed):
    for name in (changed, "ours/main.py", "wheel/__init__.py", "editable/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    monkeypatch.setattr(installation, "_ROOT", str(tmp_path / "ours"))
    monkeypatch.delitem(sys.modules, "wheel", raising=False)
    monkeypatch.syspath_prepend(tmp_path)

    def digest_if_imported_at(time):
        monkeypatch.setattr(_imported, "AT", time)
        return installation.Code(("",), ("wheel", "editable")).digest

    before = digest_if_imported_at(2**63)
    (tmp_path / changed).write_text("2")
    assert digest_if_imported_at(2**63) not in (before, None)
    assert digest_if_imported_at((tmp_path / changed).stat().st_ctime_ns) is None


@pytest.mark.slow
def test_an_edit_of_the_compiler_takes_effect_in_the_next_process(tmp_path):
    package = Path(tw.__file__).parent
    copy = shutil.copytree(package, tmp_path / "src" / "tilewright", ignore=shutil.ignore_patterns("__pycache__"))
    save(tmp_path / "model.onnx", 1)
    script = """
        from tilewright.frontends.onnx import maths
        with open(maths.__file__, "a") as file:
            file.write(EDIT)
        print(np.unique(tw.compile("model.onnx", threads=1)(np.ones((1, 32), "float32"))))
    """
    edit = 'CONVERTERS["MatMul"] = lambda node, a, b: ops.matmul(a, ops.add(b, b))\n'
    variables = {"PYTHONPATH": str(copy.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    # The second process still runs the old code, and must not file its result under the new.
    scripts = [script.replace("EDIT", repr(text)) for text in ("", edit, "")]
    assert [printed(start(each, tmp_path, **variables)) for each in scripts] == ["[32.]", "[32.]", "[64.]"]


@pytest.mark.slow
def test_processes_share_a_full_cache(tmp_path, folder):
    for weight in range(4):
        net = Net()
        model = net.model(net.MatMul(net.input(1, 32), np.full((32, 3000), weight, "float32")))
        onnx.save(model, tmp_path / f"{weight}.onnx")
    script = """
        x, weights = np.ones((1, 32), "float32"), np.random.default_rng(SEED).integers(4, size=40)
        print(all((tw.compile(f"{weight}.onnx", threads=1)(x) == 32 * weight).all() for weight in weights))
    """
    processes = [start(script.replace("SEED", str(n)), tmp_path, TILEWRIGHT_CACHE_MB="1") for n in range(3)]
    assert list(map(printed, processes)) == ["True"] * 3
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20
