"""Classic schedules for tensor cores, and plain ones beside them."""

import tvm
from tvm import te


def _buffer(tensor, scope, strided=True):
    strides = [te.var("stride"), 1] if strided else None
    return tvm.tir.decl_buffer(tensor.shape, tensor.dtype, scope=scope, strides=strides, offset_factor=8)


def _statement(name, *args):
    ib = tvm.tir.ir_builder.create()
    ib.emit(tvm.tir.call_intrin("handle", f"tir.tvm_{name}", *args))
    return ib.get()


def _number(buffer):
    return buffer.elem_offset // (buffer.shape[0] * buffer.shape[1])


def copy_intrinsic(mnk, shape, dtype, scope, layout="row_major"):
    """Loads a factor's fragment, or stores an accumulator."""
    source = te.placeholder(shape, dtype, "source")
    copy = te.compute(shape, lambda i, j: source[i, j], "copy")
    stores = scope == "wmma.accumulator"

    def body(ins, outs):
        fragment, matrix = (ins[0], outs[0]) if stores else (outs[0], ins[0])
        name = "store_matrix_sync" if stores else "load_matrix_sync"
        pointer = matrix.access_ptr("w" if stores else "r")
        return _statement(name, fragment.data, *mnk, _number(fragment), pointer, matrix.strides[0], layout)

    fragment, matrix = (source, copy) if stores else (copy, source)
    binds = {fragment: _buffer(fragment, scope, strided=False), matrix: _buffer(matrix, "shared")}
    return te.decl_tensor_intrin(copy.op, body, binds=binds)


def _element(matrix, transposed, *index):
    return matrix[index[::-1] if transposed else index]


def _product(mnk, dtype, sums, transposed):
    m, n, depth = mnk
    a = te.placeholder((depth, m) if transposed[0] else (m, depth), dtype, "A")
    b = te.placeholder((n, depth) if transposed[1] else (depth, n), dtype, "B")
    k = te.reduce_axis((0, depth), "k")

    def element(i, j):
        return te.sum(_element(a, transposed[0], i, k).astype(sums) * _element(b, transposed[1], k, j).astype(sums), k)

    return a, b, te.compute((m, n), element, "C")


def multiply_intrinsic(mnk, dtype, sums, transposed=(False, False)):
    tensors = _product(mnk, dtype, sums, transposed)

    def body(ins, outs):
        (a, b), (c,) = ins, outs
        update = _statement("mma_sync", *(x for each in (c, a, b, c) for x in (each.data, _number(each))))
        return update, _statement("fill_fragment", c.data, *mnk, _number(c), 0.0), update

    scopes = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
    binds = {tensor: _buffer(tensor, scope, strided=False) for tensor, scope in zip(tensors, scopes, strict=True)}
    return te.decl_tensor_intrin(tensors[2].op, body, binds=binds)


def _fetch(stage, threads, lanes):
    """All of a block's threads copy a tile together."""
    rest, vector = stage.split(stage.fuse(*stage.op.axis), lanes)
    stage.vectorize(vector)
    for tag, count in threads.items():
        rest, thread = stage.split(rest, count)
        stage.bind(thread, te.thread_axis(tag))


def matmul(
    size, mnk=(16, 16, 16), dtype="float16", sums="float32", transposed=(False, False), tiles=2, shared=True, pad=8
):
    """A block has 2 x 2 warps, each of which has `tiles` x `tiles` accumulators."""
    a, b, c = _product(size, dtype, sums, transposed)
    s, (m, n, depth) = te.create_schedule(c.op), mnk
    sources = [s.cache_read(x, "shared", [c]) if shared else x for x in (a, b)]
    factors = [s.cache_read(x, f"wmma.matrix_{name}", [c]) for x, name in zip(sources, "ab", strict=True)]
    total = s.cache_write(c, "wmma.accumulator")

    i, j, ii, jj = s[c].tile(*c.op.axis, m, n)
    i, j, _, _ = s[c].tile(i, j, tiles, tiles)
    outer = s[c].tile(i, j, 2, 2)
    for axis, tag in zip(outer, ("blockIdx.y", "blockIdx.x", "threadIdx.z", "threadIdx.y"), strict=True):
        s[c].bind(axis, te.thread_axis(tag))
    s[c].tensorize(ii, copy_intrinsic(mnk, (m, n), sums, "wmma.accumulator"))

    s[total].compute_at(s[c], outer[-1])
    i, j, ii, jj = s[total].tile(*total.op.axis, m, n)
    k, kk = s[total].split(total.op.reduce_axis[0], depth)
    k, step = s[total].split(k, 2)
    s[total].reorder(k, step, i, j, ii, jj, kk)
    s[total].tensorize(ii, multiply_intrinsic(mnk, dtype, sums, transposed))

    for source, factor, shape, flipped in zip(sources, factors, [(m, depth), (depth, n)], transposed, strict=True):
        shape, layout = (shape[::-1], "col_major") if flipped else (shape, "row_major")
        s[factor].compute_at(s[total], step)
        inner = s[factor].tile(*factor.op.axis, *shape)[2]
        s[factor].tensorize(inner, copy_intrinsic(mnk, shape, dtype, s[factor].scope, layout))
        if shared:
            s[source].compute_at(s[total], k)
            s[source].storage_align(source.op.axis[0], 16, pad)
            _fetch(s[source], {"threadIdx.x": 32, "threadIdx.y": 2, "threadIdx.z": 2}, 8)
    return s, [a, b, c]


def plain_matmul(size):
    """The same product with tiles in shared memory and 8 x 8 sums in each thread, but no tensor cores."""
    a, b, c = _product(size, "float16", "float32", (False, False))
    s = te.create_schedule(c.op)
    sources = [s.cache_read(x, "shared", [c]) for x in (a, b)]
    factors = [s.cache_read(x, "local", [c]) for x in sources]
    total = s.cache_write(c, "local")
    i, j, _, _ = s[c].tile(*c.op.axis, 8, 8)
    outer = s[c].tile(i, j, 16, 16)
    for axis, tag in zip(outer, ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"), strict=True):
        s[c].bind(axis, te.thread_axis(tag))
    s[total].compute_at(s[c], outer[-1])
    k, step = s[total].split(total.op.reduce_axis[0], 16)
    s[total].reorder(k, step, *total.op.axis)
    for source, factor in zip(sources, factors, strict=True):
        s[factor].compute_at(s[total], step)
        s[source].compute_at(s[total], k)
        _fetch(s[source], {"threadIdx.x": 16, "threadIdx.y": 16}, 8)
    return s, [a, b, c]


def convolution(batches, side, inputs, outputs):
    """3 x 3, padded, on images whose batch and channels are in blocks of 16: (N, H, W, C, n, c)."""
    mnk, tile = (16, 16, 16), (16, 16)
    x = te.placeholder((batches, side, side, inputs, *tile), "float16", "x")
    w = te.placeholder((3, 3, inputs, outputs, *tile), "float16", "w")

    def padded(n, h, v, c, nn, cc):
        inside = te.all(h >= 1, h <= side, v >= 1, v <= side)
        return te.if_then_else(inside, x[n, h - 1, v - 1, c, nn, cc], tvm.tir.const(0, "float16"))

    pad = te.compute((batches, side + 2, side + 2, inputs, *tile), padded, "pad")
    c, dy, dx, cc = axes = [te.reduce_axis((0, extent)) for extent in (inputs, 3, 3, 16)]

    def element(n, h, v, o, nn, oo):
        left, right = pad[n, h + dy, v + dx, c, nn, cc], w[dy, dx, c, o, cc, oo]
        return te.sum(left.astype("float32") * right.astype("float32"), axes)

    y = te.compute((batches, side, side, outputs, *tile), element, "y")
    s = te.create_schedule(y.op)
    s[pad].compute_inline()
    sources = [s.cache_read(each, "shared", [y]) for each in (pad, w)]
    factors = [s.cache_read(each, f"wmma.matrix_{name}", [y]) for each, name in zip(sources, "ab", strict=True)]
    total = s.cache_write(y, "wmma.accumulator")

    n, h, v, o, nn, oo = y.op.axis
    (block_n, warp_n), (o, tile_o) = s[y].split(n, 2), s[y].split(o, 2)
    pixel = s[y].fuse(h, v)
    s[y].reorder(pixel, block_n, o, warp_n, tile_o, nn, oo)
    for axis, tag in {pixel: "blockIdx.z", block_n: "blockIdx.x", o: "blockIdx.y", warp_n: "threadIdx.y"}.items():
        s[y].bind(axis, te.thread_axis(tag))
    s[y].tensorize(nn, copy_intrinsic(mnk, tile, "float32", "wmma.accumulator"))
    s[total].compute_at(s[y], warp_n)
    s[total].reorder(c, dy, dx, *total.op.axis, cc)
    s[total].tensorize(total.op.axis[-2], multiply_intrinsic(mnk, "float16", "float32"))
    for source, factor in zip(sources, factors, strict=True):
        s[factor].compute_at(s[total], dx)
        s[factor].tensorize(factor.op.axis[-2], copy_intrinsic(mnk, tile, "float16", s[factor].scope))
        s[source].compute_at(s[total], dy)
        _fetch(s[source], {"threadIdx.x": 32, "threadIdx.y": 2}, 8)
    return s, [x, w, y]
