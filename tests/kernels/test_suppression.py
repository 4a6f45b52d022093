"""NonMaxSuppression, beside ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, in_onnxruntime


def example(rng, images, classes, count):
    """Boxes whose corners come in any order. Many scores are equal, and some are zeros of either sign."""
    boxes = rng.uniform(0, 40, (images, count, 1, 2)) + rng.uniform(-4, 4, (images, count, 2, 2))
    scores = rng.standard_normal((images, classes, count)).round(1)
    return boxes.reshape(images, count, 4).astype("float32"), scores.astype("float32")


def check_any_sizes(target):
    net = Net()
    boxes, scores = net.input("b", "n", 4, name="boxes"), net.input("b", "c", "n", name="scores")
    limits = net.input(1, dtype="int64", name="most"), net.input(1, name="overlap"), net.input(1, name="least")
    proto = net.model(net.NonMaxSuppression(boxes, scores, *limits))
    model = tw.compile(proto, target, threads=2)
    for sizes, most, overlap, least in [
        ((2, 2, 200), 2**63 - 1, 0.2, -np.inf),
        ((1, 1, 1024), 40, 0.3, 1),
        ((1, 2, 2500), 17, 0.0, 1.5),
        ((3, 1, 64), 8, 0.5, 0.0),
        ((1, 2, 5), 9, 1.0, -9),
        ((1, 2, 40), 3, 0.5, 9),
        ((1, 2, 40), 0, 0.5, 0),
        ((1, 2, 40), -1, 0.5, 0),
        ((1, 2, 0), 3, 0.5, 0),
        ((0, 2, 9), 3, 0.5, 0),
        ((2, 0, 9), 3, 0.5, 0),
    ]:
        feeds = dict(zip(("boxes", "scores"), example(net.rng, *sizes), strict=True))
        feeds |= {"most": np.int64([most]), "overlap": np.float32([overlap]), "least": np.float32([least])}
        assert_close(model.run(feeds), in_onnxruntime(proto, feeds))
    return model, feeds


def test_any_sizes_and_limits(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")
    model, feeds = check_any_sizes("cpu")
    scores = np.float32([[[np.nan, 1, np.inf]]])
    feeds |= {"boxes": np.arange(12, dtype="float32").reshape(1, 3, 4), "scores": scores}
    assert model.run(feeds)[0].tolist() == [[0, 0, 2], [0, 0, 1]]


@pytest.mark.slow
def test_on_gpus(gpu):
    check_any_sizes(gpu)


def test_fixed_sizes_constants_and_missing_limits():
    net = Net()
    boxes, scores = example(net.rng, 2, 2, 100)
    given, half = [net.feed(boxes), net.feed(scores)], np.float32([0.5])
    proto = net.model(
        net.NonMaxSuppression(*given),
        net.NonMaxSuppression(net.Abs(given[0]), given[1], [2**63 - 1], half, center_point_box=1),
        net.NonMaxSuppression(net.feed(boxes[:, :0]), net.feed(scores[..., :0]), [5]),
        net.NonMaxSuppression(boxes, scores, [40], half / 5, half),
    )
    assert_close(tw.compile(proto, threads=1).run(net.feeds()), in_onnxruntime(proto, net.feeds()))


def test_boxes_that_do_not_fit_their_scores_are_refused():
    net = Net()
    with pytest.raises(tw.Error, match=r"the boxes \(1, 5, 4\) don't fit the scores \(1, 2, 6\)"):
        tw.compile(net.model(net.NonMaxSuppression(net.input(1, 5, 4), net.input(1, 2, 6), [3])))
