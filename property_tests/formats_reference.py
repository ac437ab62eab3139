"""The five formats in NumPy, an element at a time. Shares no library code."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
# Codes 0..126; 127 is NaN.
E4M3 = np.array(
    [(c % 8 + 8 * (c >= 8)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)], np.float32
)


def nearest(values, grid):
    """The code of the nearest magnitude; of two, the even one."""
    distance = np.abs(np.abs(values.astype(np.float64))[..., None].clip(max=grid[-1]) - grid)
    is_best = distance == distance.min(-1, keepdims=True)
    return np.argmax(is_best * (2 - np.arange(len(grid)) % 2), -1)


def to_bfloat16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def largest(weight, rows, columns):
    n, k = weight.shape
    return np.abs(weight).reshape(n // rows, rows, k // columns, columns).max((1, 3))


def spread(scale, shape):
    return scale.repeat(shape[0] // scale.shape[0], 0).repeat(shape[1] // scale.shape[1], 1)


def to_range(size, limit):
    """The factor that takes ``size`` to ``limit``, or 1 where there is none."""
    with np.errstate(divide="ignore", over="ignore"):
        factor = np.float32(1) / size * np.float32(limit)
    return np.where(np.isfinite(factor), factor, np.float32(1))


def rounded(weight, format):
    """What an fp32 ``[N, K]`` becomes once it is packed and unpacked."""
    f32 = np.float32
    if format in ("int8", "int4"):
        half, group = (128, weight.shape[1]) if format == "int8" else (8, 32)
        scale = to_bfloat16(largest(weight, 1, group) / f32(half - 0.5))
        scale = spread(np.where(scale == 0, f32(2**-7), scale), weight.shape)
        return np.rint(weight / scale).clip(-half, half - 1) * scale
    if format == "fp8":
        inverse = spread(to_range(largest(weight, 128, 128), 448), weight.shape)
        return np.sign(weight) * E4M3[nearest(weight * inverse, E4M3)] * (f32(1) / inverse)
    if format == "mxfp4":
        fraction, exponent = np.frexp(sizes := largest(weight, 1, 32))
        power = np.where(sizes == 0, -127, exponent - 3 + (fraction >= 0.875))
        scale = np.ldexp(f32(1), power.clip(-127, 125))
    else:
        sizes = largest(weight, 1, 16)
        whole = to_range(sizes.max(), 448 * 6)
        local = E4M3[nearest(whole * (sizes / f32(6)), E4M3)]
        scale = np.where(local == 0, f32(0.125), local) / whole
    scale = spread(scale, weight.shape)
    return np.sign(weight) * E2M1[nearest(weight / scale, E2M1)] * scale


def unpacked(values, scale, global_scale, format):
    """``[N, K]`` from any bytes. Float scales are given as fp32, the others as bytes."""
    if format == "int8":
        weight = values[:, 0].view(np.int8).astype(np.float32)
    elif format == "fp8":
        weight = signed(values[:, 0], E4M3, 128)
    elif format == "int4":
        n, k = np.indices((len(values) * 64, values.shape[1]))
        weight = (values[n // 64, k, n % 32] >> 4 * (n // 32 % 2) & 15).astype(np.float32) - 8
        scale = scale.T
    else:
        data = values.reshape(len(values), -1)
        n, k = np.indices((len(data), 2 * data.shape[1]))
        weight = signed(data[n, k // 2] >> 4 * (k % 2) & 15, E2M1, 8)
    if format == "mxfp4":
        scale = np.ldexp(np.float32(1), scale.astype(int) - 127)
    elif format == "nvfp4":
        scale = signed(scale, E4M3, 128) / spread(global_scale[:, None], scale.shape)
    return weight * spread(scale, weight.shape)


def signed(codes, grid, sign):
    return np.where(codes >= sign, -grid[codes % sign], grid[codes % sign])
