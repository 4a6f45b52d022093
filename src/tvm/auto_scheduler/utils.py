"""The helpers that programs import from here."""

from tvm.autotvm._remote import request_remote as request_remote
from tvm.autotvm.utils import get_const_int as get_const_int
from tvm.autotvm.utils import get_const_tuple as get_const_tuple
