"""The helpers that programs for `from_tensorflow` use."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tvm.error import TVMError

if TYPE_CHECKING:
    import tensorflow as tf


def ProcessGraphDefParam(graph_def: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    import tensorflow as tf

    if not isinstance(graph_def, tf.compat.v1.GraphDef):
        raise TVMError(f"expected a GraphDef, not a {type(graph_def).__name__}")
    return graph_def


def AddShapesToGraphDef(session: tf.compat.v1.Session, out_node: str | Sequence[str]) -> tf.compat.v1.GraphDef:
    """What the session's graph needs for these nodes, frozen."""
    import tensorflow as tf

    graph, outputs = session.graph.as_graph_def(add_shapes=True), [out_node] if isinstance(out_node, str) else out_node
    return tf.compat.v1.graph_util.convert_variables_to_constants(session, graph, list(outputs))


class NodeLookup:
    """The names of the classes of TensorFlow's Inception model, from its two files of labels."""

    def __init__(self, label_lookup_path: str | os.PathLike[str], uid_lookup_path: str | os.PathLike[str]) -> None:
        labels, synsets = (Path(path).read_text("utf-8-sig") for path in (label_lookup_path, uid_lookup_path))
        names = dict(re.findall(r"^(n\d+)\s+(.*\S)", synsets, re.MULTILINE))
        classes = re.findall(r'target_class:\s*(\d+)\s*target_class_string:\s*"(\w+)"', labels)
        if unknown := [synset for _, synset in classes if synset not in names]:
            raise TVMError(f"'{uid_lookup_path}' has no name for {unknown[0]}")
        self.node_lookup = {int(number): names[synset] for number, synset in classes}

    def id_to_string(self, node_id: int) -> str:
        return self.node_lookup.get(node_id, "")
