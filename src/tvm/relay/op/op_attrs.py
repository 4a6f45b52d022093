"""The classes of calls' attributes, such as Conv2DAttrs."""

from tvm.relay._kinds import ATTRS_CLASSES as _ATTRS_CLASSES
from tvm.relay.expr import Attrs as Attrs

globals().update(_ATTRS_CLASSES)
