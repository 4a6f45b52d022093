"""A user's whole program, from a GGUF file to its first token, and then a timed generation. It prints one JSON object.

Its arguments: ENGINE FILE THREADS IDS.npy NEW_TOKENS [SCORED_TOKENS LOGITS.npy].
"""

import json
import sys
import time

import numpy as np

from benchmarks.memory import status_bytes

CONTEXT = 1024
FIRST_PROMPT = "The capital of France is"


class Tilewright:
    def __init__(self, path, threads):
        import tilewright as tw

        self._model = tw.compile_llm(path, context=CONTEXT, threads=threads)

    def first_token(self):
        return self._model.generate(FIRST_PROMPT, 1)

    def stream(self, ids, count):
        return self._model.stream(ids, count, stop_at_end=False)

    def logits(self, ids):
        return self._model.logits(ids)


class LlamaCpp:
    def __init__(self, path, threads):
        import llama_cpp

        self._library = llama_cpp
        self._settings = {"model_path": path, "n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads}
        # A mapped file would be resident beside the weights that llama.cpp interleaves.
        self._settings |= {"flash_attn": True, "use_mmap": False, "verbose": False}
        self._model = llama_cpp.Llama(**self._settings)

    def first_token(self):
        return self._model.detokenize(list(self.stream(self._model.tokenize(FIRST_PROMPT.encode()), 1)))

    def stream(self, ids, count):
        """Without the binding's samplers, which would cost it time."""
        self._model.reset()
        for _ in range(count):
            self._model.eval(ids)
            scores = self._library.llama_get_logits_ith(self._model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(scores, [self._model.n_vocab()]).argmax())]
            yield ids[0]

    def logits(self, ids):
        self._model.close()
        self._model = self._library.Llama(**self._settings, logits_all=True)
        self._model.eval(ids)
        return self._model.scores[: len(ids)]


def main(engine_name, path, threads, ids_file, new_tokens, scored_tokens=None, logits_file=None):
    engine = {"tilewright": Tilewright, "llama.cpp": LlamaCpp}[engine_name](path, int(threads))
    engine.first_token()
    result = {"first_token_at": time.time()}
    ids = np.load(ids_file).tolist()
    if int(new_tokens):
        start = time.perf_counter()
        times = [time.perf_counter() for _ in engine.stream(ids, int(new_tokens))]
        result |= {"prefill": len(ids) / (times[0] - start), "decode": 1 / float(np.median(np.diff(times)))}
    result["peak_bytes"] = status_bytes("VmHWM")
    if logits_file:
        np.save(logits_file, engine.logits(ids[: int(scored_tokens)]))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
