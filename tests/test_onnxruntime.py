"""The drop-in for ONNX Runtime. Most tests make the same calls of both, and compare what they get."""

import importlib
import queue
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
import tilewright.onnxruntime as ours

X, K = np.array([[1, -2], [3, 4], [5, 6]], "float32"), np.array(3)


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>' + text)


MODEL = parsed("""
    net (float[n, 2] x, int64 k, float[2] shift) => (float[?, ?] y, int64 z, float[a, b] w)
    <float[2] shift = {1, 2}, float[2] gain = {3, 5}> {
        moved = Add(x, shift)
        y = Mul(moved, gain)
        z = Neg(k)
        w = Transpose(x)
    }""")
MODEL.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
onnx.helper.set_model_props(MODEL, {"labels": "a\nb"})
CONTENT = MODEL.SerializeToString()


def plain(result):
    if isinstance(result, np.ndarray):
        return result.dtype, result.shape, result.tolist()
    return list(map(plain, result)) if isinstance(result, list | tuple) else result


def on_both(program):
    assert plain(program(ours)) == plain(program(onnxruntime))


def described(arguments):
    return [(x.name, x.type, x.shape) for x in arguments]


def test_what_a_session_says_of_its_model():
    def program(ort):
        session = ort.InferenceSession(CONTENT)
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        metadata = [getattr(session.get_modelmeta(), name) for name in ours.ModelMetadata.__annotations__]
        return list(map(described, lists)), metadata, session.get_providers(), session.get_provider_options()

    on_both(program)


def test_outputs_by_name_and_conversions_of_inputs():
    def program(ort):
        session, value = ort.InferenceSession(CONTENT), ort.OrtValue.ortvalue_from_numpy
        feeds = [{"x": x} for x in (X, X[::-1], [[1, 2]], [X[0]], value(X))]
        feeds += [{"shift": None}, {"shift": X[1]}, {"k": np.array([3, 4])}, {"k": [3.7]}]
        results = [session.run(None, {"x": X, "k": K} | feed) for feed in feeds]
        results += [session.run(names, {"x": X, "k": K}) for names in ([], ["w", "y", "w"])]
        return results, session.run_with_ort_values(["y"], {"x": value(X), "k": value(K)})[0].numpy()

    on_both(program)


@pytest.mark.parametrize("ort", [ours, onnxruntime], ids=["ours", "theirs"])
def test_errors(ort, tmp_path):
    state, session, stop = ort.capi.onnxruntime_pybind11_state, ort.InferenceSession(CONTENT), ort.RunOptions()
    stop.terminate, feed = True, {"x": X, "k": K}
    for error, call in [
        (state.InvalidArgument, lambda: session.run(None, feed | {"x": X.astype("float64")})),
        (state.InvalidArgument, lambda: session.run(None, feed | {"x": X[0]})),
        (state.InvalidArgument, lambda: session.run(None, feed | {"other": X})),
        (state.InvalidArgument, lambda: session.run(["other"], feed)),
        (ValueError, lambda: session.run(None, {"x": X})),
        (state.Fail, lambda: session.run(None, feed, stop)),
        (state.NoSuchFile, lambda: ort.InferenceSession(tmp_path / "absent.onnx")),
        (state.InvalidProtobuf, lambda: ort.InferenceSession(CONTENT[:50])),
        (TypeError, lambda: ort.InferenceSession(MODEL)),
        (state.InvalidGraph, lambda: ort.InferenceSession(CONTENT.replace(b"Neg", b"Nog"))),
        (AttributeError, lambda: setattr(ort.SessionOptions(), "intra_op_threads", 1)),
    ]:
        with pytest.raises(error):
            call()


def test_options_that_change_the_model(tmp_path):
    model = onnx.ModelProto.FromString(CONTENT)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)

    def program(ort):
        by_name, by_denotation, replacing, from_bytes = options = [ort.SessionOptions() for _ in range(4)]
        by_name.add_free_dimension_override_by_name("n", 3)
        by_denotation.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
        replacing.add_external_initializers(["gain"], [gain := ort.OrtValue.ortvalue_from_numpy(X[2])])
        from_bytes.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        sessions = list(map(ort.InferenceSession, [path, str(path), path, path.read_bytes()], options))
        return [(described(x.get_inputs()), x.run(["y"], {"x": X, "k": K})) for x in sessions], gain.shape()

    on_both(program)


def test_threads_and_the_optimised_file(tmp_path):
    options = ours.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 3, str(tmp_path / "saved.onnx")
    assert ours.InferenceSession(CONTENT, options)._models.general.threads == 3
    assert onnx.load(tmp_path / "saved.onnx") == MODEL


def test_containers_and_values_that_decide_the_graph(tmp_path):
    content = parsed("""
        net (float[] x, int64[1] axes, seq(float[2]) s, optional(bool[2]) p) => (float[] y, seq(float) t, bool has) {
            y = ReduceSum(x, axes)
            t = SequenceErase(s)
            has = OptionalHasElement(p)
        }""").SerializeToString()

    def program(ort):
        (path := tmp_path / "model.onnx").write_bytes(content)
        session = ort.InferenceSession(path)
        path.unlink()
        runs = [session.run(None, {"x": x, "axes": [axis], "s": list(X)}) for x, axis in ((X, 1), (X[0], 0))]
        return described(session.get_inputs()), runs

    on_both(program)


def test_a_file_that_has_changed_is_not_compiled_in_the_models_place(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(CONTENT)
    session = ours.InferenceSession(path)
    path.write_bytes(CONTENT.replace(b"Neg", b"Abs"))
    with pytest.raises(tw.Error, match="has changed since"):
        session.run(None, {"x": X, "k": [3]})


def bound_run(ort, device="cpu"):
    providers = ["CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"]
    session = ort.InferenceSession(CONTENT, providers=providers)
    binding, x = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X.copy(), device)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, device)
    binding.bind_input("x", device, 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_cpu_input("k", K)
    binding.bind_output("w", device)
    binding.bind_output("y", device, 0, onnx.TensorProto.FLOAT, y.shape(), y.data_ptr())
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x.update_inplace(X * 2)
    session.run_with_iobinding(binding)
    assert [each.device_name() for each in binding.get_outputs()] == [device, device, "cpu"]
    binding.bind_ortvalue_output("w", y)
    with pytest.raises(Exception, match=r"is bound to|invalid dimensions"):
        session.run_with_iobinding(binding)
    return first, y.numpy(), y.data_type(), y.element_type(), y.tensor_size_in_bytes()


def test_io_binding():
    on_both(bound_run)


@pytest.mark.slow
def test_io_binding_on_cuda(require_gpu):
    require_gpu("cuda")
    assert ours.get_device() == "GPU"
    assert plain(bound_run(ours, "cuda")) == plain(bound_run(onnxruntime))


def test_a_model_runs_only_on_a_provider_that_was_asked_for():
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider can't run here"):
        session = ours.InferenceSession(CONTENT, providers=[("CoreMLExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(tw.Error, match=r"can't run here; add one of .*CPUExecutionProvider"):
        session.set_providers(["CoreMLExecutionProvider"])


def test_a_run_in_the_background():
    session, answers = ours.InferenceSession(CONTENT), queue.Queue()
    session.run_async(["z"], {"x": X, "k": K}, lambda *answer: answers.put(answer), "first")
    assert answers.get() == ([-3], "first", "")
    session.run_async(["z"], {"x": X}, lambda *answer: answers.put(answer), "second")
    assert answers.get() == ([], "second", "the inputs ['k'] are missing")


def test_under_onnx_runtimes_name(monkeypatch):
    for name in ("onnxruntime.capi", "onnxruntime.capi.onnxruntime_pybind11_state"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxruntime", ours)
    state = importlib.import_module("onnxruntime.capi.onnxruntime_pybind11_state")
    with pytest.raises(state.NoSuchFile):
        importlib.import_module("onnxruntime").InferenceSession("absent.onnx")


def test_compile_takes_bytes():
    assert tw.compile(memoryview(CONTENT))(X, K)[1] == -3
    with pytest.raises(tw.Error, match="not an ONNX or TFLite model: it is cut short"):
        tw.compile(CONTENT[:50])
