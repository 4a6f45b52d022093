"""InferenceSession."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from tilewright.api import compile
from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.frontends.onnx.reader import parse_model, read_model
from tilewright.frontends.onnx.signature import defaults, fed_inputs
from tilewright.onnxruntime import errors
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.declarations import ModelMetadata, NodeArg, metadata_of, node_arg
from tilewright.onnxruntime.options import RunOptions, SessionOptions
from tilewright.onnxruntime.providers import CPU, Providers, Settings, choose_provider
from tilewright.onnxruntime.values import Content, OrtValue, on_host
from tilewright.specialising import Specialiser

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class InferenceSession:
    """Compiles the model for the first of the providers that can run here. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Settings] | None = None,
        **kwargs: object,
    ) -> None:
        """Further keywords steer ONNX Runtime's optimisers and its fallback, and have no effect."""
        self._sess_options = options = sess_options or SessionOptions()
        self._source, declared = _open(path_or_bytes, options)
        self._metadata, self._output_names = metadata_of(declared), [y.name for y in declared.graph.output]
        self._declared, self._shapes = declared, _fixed_shapes(declared, options)
        fed = fed_inputs(declared)
        self._required = {x.name for x in fed if not x.type.HasField("optional_type")}
        self._defaults = defaults(declared)
        self._known = {x.name for x in fed} | self._defaults.keys()
        self._dtypes = {x.name: x.type.tensor_type.elem_type for x in declared.graph.input}
        if options.enable_profiling:
            warnings.warn("enable_profiling has no effect; use the command 'tilewright profile'", stacklevel=2)
        self._compile_for(providers, provider_options)
        if options.optimized_model_filepath:
            whole = onnx.load(self._source, "protobuf") if isinstance(self._source, Path) else self._source
            with atomic_write(options.optimized_model_filepath) as file:
                file.write(whole.SerializeToString())

    def _compile_for(self, providers: Providers | None, provider_options: Sequence[Settings] | None) -> None:
        provider, threads = choose_provider(providers, provider_options), self._sess_options.intra_op_num_threads
        build = functools.partial(compile, target=provider.target, threads=threads if threads > 0 else None)
        try:
            self._models = Specialiser(self._source, self._declared, build, self._shapes, loose_scalars=True)
        except Error as error:
            raise errors.InvalidGraph(str(error)) from None
        self._provider = provider

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Settings] | None = None
    ) -> None:
        self._compile_for(providers, provider_options)

    def get_providers(self) -> list[str]:
        """The first runs the whole model. As in ONNX Runtime, the CPU's is always listed."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        name, settings = self._provider.name, self._provider.settings
        return {CPU: dict(settings)} if name == CPU else {name: {"device_id": "0"} | settings, CPU: {}}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_inputs(self) -> list[NodeArg]:
        found = list(map(node_arg, fed_inputs(self._declared)))
        for x in found:
            x.shape[:] = [
                old if new is None else new for old, new in zip(x.shape, self._shapes.get(x.name, x.shape), strict=True)
            ]
        return found

    def get_outputs(self) -> list[NodeArg]:
        model, outputs = self._models.general, self._declared.graph.output
        return list(map(node_arg, outputs, model.outputs if model else [None] * len(outputs)))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [node_arg(x) for x in self._declared.graph.input if x.name in self._defaults]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def disable_fallback(self) -> None:
        """A session never moves to another provider by itself."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile's file, of which there is none."""
        return ""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Content]:
        """With no names, all the outputs."""
        return list(map(on_host, self._run(output_names, input_feed, run_options)))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._places:
            raise errors.InvalidArgument("no output is bound")
        iobinding._deliver(self._run(list(iobinding._places), iobinding._inputs, run_options))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Content], object, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the outputs, `user_data`, and an error's message or an empty one."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Error as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def _run(
        self, names: Sequence[str] | None, given: Mapping[str, object], options: RunOptions | None
    ) -> list[Content]:
        if options is not None and options.terminate:
            raise errors.Fail("the run's options say to terminate")
        if not self._required <= given.keys():
            raise errors.MissingInputs(f"the inputs {sorted(self._required - given.keys())} are missing")
        if not given.keys() <= self._known:
            raise errors.InvalidArgument(f"there is no input named {min(given.keys() - self._known, key=str)!r}")
        if unknown := [name for name in names or () if name not in self._output_names]:
            raise errors.InvalidArgument(f"there is no output named {unknown[0]!r}; the model has {self._output_names}")
        feed = {
            name: x if type(x) is np.ndarray else self._converted(name, x) for name, x in given.items() if x is not None
        }
        try:
            outputs = self._models.run(feed)
        except Error as error:
            raise errors.InvalidArgument(str(error)) from None
        return [outputs[self._output_names.index(name)] for name in names] if names else outputs

    def _converted(self, name: str, value: object) -> object:
        """A list for a tensor takes the input's type, whatever that loses. An array must have it already."""
        if isinstance(value, OrtValue):
            return value._content
        if not isinstance(value, list) or not self._dtypes[name]:
            return value
        try:
            return np.array(value, onnx.helper.tensor_dtype_to_np_dtype(self._dtypes[name]))
        except (OverflowError, TypeError, ValueError) as error:
            raise errors.InvalidArgument(f"input {name!r} can't be read as a tensor: {error}") from None


def _open(
    given: str | os.PathLike[str] | bytes, options: SessionOptions
) -> tuple[Path | onnx.ModelProto, onnx.ModelProto]:
    """What is compiled, and the same model, perhaps without its weights."""
    if not isinstance(given, str | os.PathLike | bytes):
        raise TypeError(f"expected the path or the bytes of an ONNX model, not a {type(given).__name__}")
    if not isinstance(given, bytes) and not os.path.isfile(given):
        raise errors.NoSuchFile(f"there is no file '{os.fspath(given)}'")
    try:
        if isinstance(given, bytes):
            model, folder = parse_model(given), options._entries.get(_DATA_FOLDER)
        elif options._initializers:
            model, folder = parse_model(Path(given).read_bytes()), str(Path(given).parent)
        else:
            return Path(given).absolute(), read_model(given).model
    except Error as error:
        raise errors.InvalidProtobuf(str(error)) from None
    _replace_initializers(model, options._initializers)
    try:
        if folder is not None:
            onnx.load_external_data_for_model(model, folder)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise errors.Fail(f"can't read the model's external data: {error}") from None
    return model, model


def _replace_initializers(model: onnx.ModelProto, values: Mapping[str, OrtValue]) -> None:
    """Options may be shared among models, so a value that this one lacks is left alone."""
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in values):
        new = onnx.numpy_helper.from_array(values[tensor.name].numpy(), tensor.name)
        if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
            raise errors.InvalidArgument(f"the value for the initializer {tensor.name!r} has another type or shape")
        tensor.CopyFrom(new)


def _fixed_shapes(model: onnx.ModelProto, options: SessionOptions) -> dict[str, list[int | None]]:
    """For the inputs with sizes that the options fix."""

    def fixed(size: onnx.TensorShapeProto.Dimension) -> int | None:
        return options._sizes_by_name.get(size.dim_param, options._sizes_by_denotation.get(size.denotation.lower()))

    shapes = {x.name: list(map(fixed, x.type.tensor_type.shape.dim)) for x in fed_inputs(model)}
    return {name: shape for name, shape in shapes.items() if any(size is not None for size in shape)}
