"""Opens a saved file, whichever kind of model it holds."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.model import Model
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.saved import load_plan

if TYPE_CHECKING:
    from tilewright.llm.model import LanguageModel


def load(path: str | os.PathLike[str], *, threads: int | None = None, mmap: bool = False) -> Model | LanguageModel:
    """Opens a saved model. The file holds native code, so load only what you would also run.

    `threads` defaults to the number that was given when it was compiled, or else to the available cores.
    With `mmap`, processes share the file's weights instead of reading a copy each. Nothing may then write to the file.
    """
    plan = load_plan(as_path(path), mapped=mmap)
    threads = None if threads is None else thread_count(threads)
    try:
        model = Model(plan, threads or thread_count(plan.threads))
        _ = model._executor
        return _as_language_model(model) if plan.metadata else model
    except Error as error:
        raise Error(f"can't load '{path}': {error}") from None


def _as_language_model(model: Model) -> LanguageModel:
    from tilewright.llm import require_packages

    require_packages("jinja2", "tokenizers")
    from tilewright.llm.model import LanguageModel

    return LanguageModel(model)
