"""The power spectrum of two tones, for a batch of any size."""

import numpy as np

import tvm
from tvm import relay

sound = relay.var("sound", shape=(relay.Any(), 32))
spectra = relay.stft(sound, 16, 8, 16, relay.const(np.hanning(16).astype("float32")))
power = relay.mean(relay.sum(spectra * spectra, axis=3), axis=2)
module = tvm.IRModule.from_expr(relay.Tuple([power, relay.argmax(power, axis=1)]))
with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):
    run = relay.create_executor("vm", module).evaluate()

tones = np.sin(2 * np.pi * np.outer([2, 5], np.arange(32)) / 16).astype("float32")
for batch in (tones, tones[1:]):
    levels, loudest = run(batch)
    print(*(f"{level:.3f}" for level in levels.numpy().flat), loudest.numpy())
