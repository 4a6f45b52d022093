"""A user's whole program, from a model's file to its first result. It imports nothing that theirs would not.

first_result.py ENGINE MODEL THREADS SIZES INPUTS OUTPUTS prints the time of day of that result, and its peak memory.
"""

import json
import resource
import sys
import time

import numpy as np

engine, path, threads, sizes, inputs_file, outputs_file = sys.argv[1:]
with open(inputs_file, "rb") as file:
    inputs = {str(name): np.load(file) for name in np.load(file)}

if engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = int(threads), 1, 3
    for symbol, size in json.loads(sizes).items():
        options.add_free_dimension_override_by_name(symbol, size)
    model = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = model.run(None, inputs)
else:
    import tilewright as tw

    if path.endswith(".tw"):
        model = tw.load(path, threads=int(threads))
    else:
        model = tw.compile(path, threads=int(threads), shapes={name: x.shape for name, x in inputs.items()})
    outputs = model.run(inputs)

print(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
np.savez(outputs_file, *outputs)
