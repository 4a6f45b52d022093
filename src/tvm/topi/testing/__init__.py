"""References in NumPy, which share nothing with the compiler, and the schedules that tests pick by target."""

from tvm.topi.testing.arrays import *
from tvm.topi.testing.common import *
from tvm.topi.testing.sampling import *
from tvm.topi.testing.sequences import *
from tvm.topi.testing.windows import *
