"""Each operator's one definition. It gives the meaning, the shape rule, and a correct kernel on every device. Internal.

A function here that is not an `Operator` is a shorthand for several, and works on tensors and graph values alike.
"""

from tilewright.ops.contraction import *  # noqa: F403
from tilewright.ops.definition import Kind as Kind
from tilewright.ops.definition import Operator as Operator
from tilewright.ops.determinant import *  # noqa: F403
from tilewright.ops.greedy import *  # noqa: F403
from tilewright.ops.indexing import *  # noqa: F403
from tilewright.ops.linear import *  # noqa: F403
from tilewright.ops.movement import *  # noqa: F403
from tilewright.ops.ordering import *  # noqa: F403
from tilewright.ops.pointwise import *  # noqa: F403
from tilewright.ops.pooling import *  # noqa: F403
from tilewright.ops.quantization import *  # noqa: F403
from tilewright.ops.random import *  # noqa: F403
from tilewright.ops.rearrange import *  # noqa: F403
from tilewright.ops.recurrent import *  # noqa: F403
from tilewright.ops.reductions import *  # noqa: F403
from tilewright.ops.regions import *  # noqa: F403
from tilewright.ops.resampling import *  # noqa: F403
from tilewright.ops.scatter import *  # noqa: F403
from tilewright.ops.selection import *  # noqa: F403
from tilewright.ops.signal import *  # noqa: F403
from tilewright.ops.sparse import *  # noqa: F403
from tilewright.ops.special import *  # noqa: F403
from tilewright.ops.transformer import *  # noqa: F403
from tilewright.ops.windows import *  # noqa: F403
