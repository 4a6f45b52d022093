"""tvmc: load a model, tune it, compile it to a package, and run that. See docs/tvmc.md."""

from tvm.driver.tvmc import result_utils, shape_parser
from tvm.driver.tvmc.autotuner import tune_model as tune
from tvm.driver.tvmc.compiler import compile_model as compile
from tvm.driver.tvmc.frontends import load_model as load
from tvm.driver.tvmc.model import TVMCException, TVMCImportError, TVMCModel, TVMCPackage, TVMCResult
from tvm.driver.tvmc.runner import run_module as run
