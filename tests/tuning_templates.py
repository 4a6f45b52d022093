"""Templates for the tuner's tests and benchmark. They use only the classic API."""

from tvm import autotvm, te, topi


@autotvm.template("tests/matmul")
def matmul(n, k, m):
    a, b = te.placeholder((n, k), name="a"), te.placeholder((k, m), name="b")
    r = te.reduce_axis((0, k), "r")
    c = te.compute((n, m), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="c")
    s, cfg = te.create_schedule(c.op), autotvm.get_config()
    i, j = s[c].op.axis
    _, rows = cfg.define_split("i", i, num_outputs=2)
    _, columns = cfg.define_split("j", j, num_outputs=2)
    cfg.define_reorder("order", [r, rows], "all")
    cfg.define_annotate("marks", [columns], "try_unroll_vec")
    cfg.define_knob("pair", [(1, 2), (3, 4)])
    assert isinstance(cfg["pair"].val, tuple | list)
    (io, ii), (jo, ji) = cfg["i"].apply(s, c, i), cfg["j"].apply(s, c, j)
    s[c].reorder(io, jo, r, ii, ji)
    cfg["order"].apply(s, c, [r, ii])
    cfg["marks"].apply(s, c, [ji])
    return s, [a, b, c]


@autotvm.template("tests/conv2d_no_batching")
def conv2d_no_batching(n, h, w, co, ci, kh, kw, stride, padding):
    """For GPUs: tiles of both operands go through shared memory, and sums stay in registers."""
    data, kernel = te.placeholder((n, ci, h, w), name="data"), te.placeholder((co, ci, kh, kw), name="kernel")
    conv = topi.nn.conv2d_nchw(data, kernel, stride, padding, dilation=1, out_dtype="float32")
    s, cfg = te.create_schedule([conv.op]), autotvm.get_config()
    for name, axis in zip("fyx", s[conv].op.axis[1:], strict=True):
        cfg.define_split(f"tile_{name}", axis, num_outputs=4)
    for name, axis in zip("cyx", s[conv].op.reduce_axis, strict=True):
        cfg.define_split(f"tile_r{name}", axis, num_outputs=3)
    cfg.define_knob("auto_unroll_max_step", [0, 512, 1500])
    cfg.define_knob("unroll_explicit", [0, 1])

    padded = s[conv].op.input_tensors[0]
    s[padded].compute_inline()
    sums = s.cache_write(conv, "local")
    shared = [s.cache_read(operand, "shared", [sums]) for operand in (padded, kernel)]
    local = [s.cache_read(tile, "local", [sums]) for tile in shared]

    batch, *axes = s[conv].op.axis
    cuts = [cfg[f"tile_{name}"].apply(s, conv, axis) for name, axis in zip("fyx", axes, strict=True)]
    blocks, virtual, threads, inner = zip(*cuts, strict=True)
    s[conv].reorder(batch, *blocks, *virtual, *threads, *inner)
    for letter, block, vthread, thread in zip("zyx", blocks, virtual, threads, strict=True):
        s[conv].bind(block, te.thread_axis(f"blockIdx.{letter}"))
        s[conv].bind(vthread, te.thread_axis("vthread"))
        s[conv].bind(thread, te.thread_axis(f"threadIdx.{letter}"))
    s[sums].compute_at(s[conv], threads[-1])

    cuts = [cfg[f"tile_r{name}"].apply(s, sums, axis) for name, axis in zip("cyx", s[sums].op.reduce_axis, strict=True)]
    outer, middle, innermost = zip(*cuts, strict=True)
    s[sums].reorder(*outer, *middle, *innermost, *s[sums].op.axis)
    for tile, registers in zip(shared, local, strict=True):
        s[tile].compute_at(s[sums], outer[-1])
        s[registers].compute_at(s[sums], middle[-1])
        rest = s[tile].fuse(*s[tile].op.axis)
        for letter, name in zip("zyx", "fyx", strict=True):
            thread, rest = s[tile].split(rest, nparts=cfg[f"tile_{name}"].size[2])
            s[tile].bind(thread, te.thread_axis(f"threadIdx.{letter}"))
    for name in ("auto_unroll_max_step", "unroll_explicit"):
        s[conv].pragma(batch, name, cfg[name].val)
    return s, [data, kernel, conv]
