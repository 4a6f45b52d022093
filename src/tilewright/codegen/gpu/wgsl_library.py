"""The functions that WGSL lacks, or that its drivers may compute loosely.

A driver may regroup sums, fuse products, and assume that there is no NaN, infinity or negative zero. So special values
are told by their bits, and `tw_left` and `tw_right` hide where a value came from: each mixes in a zero that only the
launch knows. There are two, so that not even in `x - x` do the operands look alike.
"""

from string import Template

_EACH_WIDTH = Template("""\
fn tw_$f(bits: $u) -> $f { return bitcast<$f>(bits); }

fn tw_left_$f(x: $f) -> $f { return bitcast<$f>(bitcast<$u>(x) ^ $u(tw_zero())); }

fn tw_right_$f(x: $f) -> $f { return bitcast<$f>(bitcast<$u>(x) ^ $u(tw_other_zero())); }

fn tw_magnitude_$f(x: $f) -> $u { return bitcast<$u>(x) & ~$sign; }

fn tw_isnan_$f(x: $f) -> bool { return tw_magnitude_$f(x) > $infinity; }

fn tw_is_ordinary_$f(x: $f) -> bool { return tw_magnitude_$f(x) != $u(0) && tw_magnitude_$f(x) < $infinity; }

fn tw_nan_$f() -> $f { return tw_$f(~$sign); }

fn tw_infinity_$f() -> $f { return tw_$f($infinity); }

fn tw_min_$f(a: $f, b: $f) -> $f { return select(select(min(a, b), b, tw_isnan_$f(b)), a, tw_isnan_$f(a)); }

fn tw_max_$f(a: $f, b: $f) -> $f { return select(select(max(a, b), b, tw_isnan_$f(b)), a, tw_isnan_$f(a)); }

fn tw_copysign_$f(x: $f, y: $f) -> $f { return bitcast<$f>(tw_magnitude_$f(x) | (bitcast<$u>(y) & $sign)); }

fn tw_scale_$f(x: $f, n: i32) -> $f {
  let half = n >> 1u;  // in two steps, the result can be subnormal or infinite
  return tw_left_$f(x * tw_$f($u(half + $bias) << ${fraction}u)) * tw_$f($u(n - half + $bias) << ${fraction}u);
}

fn tw_exponent_$f(x: $f) -> i32 { return max(i32(tw_magnitude_$f(x) >> ${fraction}u), 1); }

fn tw_significand_$f(x: $f) -> $u { return tw_magnitude_$f(x) - ($u(tw_exponent_$f(x) - 1) << ${fraction}u); }

fn tw_fmod_$f(a: $f, b: $f) -> $f {
  if (tw_magnitude_$f(a) >= $infinity || tw_magnitude_$f(b) == $u(0) || tw_isnan_$f(b)) { return tw_nan_$f(); }
  if (tw_magnitude_$f(a) < tw_magnitude_$f(b)) { return a; }
  let divisor = tw_significand_$f(b);
  var rest = tw_significand_$f(a);
  var bits = tw_exponent_$f(a) - tw_exponent_$f(b);
  loop {
    rest = tw_remainder_$u(rest << u32(min(bits, $spare)), divisor);
    bits -= $spare;
    if (bits <= 0) { break; }
  }
  return tw_copysign_$f(tw_scale_$f($f(rest), tw_exponent_$f(b) - $bias - $fraction), a);
}""")
_WIDTHS: tuple[dict[str, object], ...] = (
    dict(f="f32", u="u32", sign="0x80000000u", infinity="0x7f800000u", bias=127, fraction=23, spare=8),
    dict(f="f64", u="u64", sign="0x8000000000000000lu", infinity="0x7ff0000000000000lu")
    | dict(bias=1023, fraction=52, spare=11),
)

# lavapipe 22 without AVX-512 gets these wrong for float64: at ties, above 2^24, and in the sign of a zero.
_WHOLE_NUMBERS = """\
fn tw_trunc_f64(x: f64) -> f64 { return tw_copysign_f64(floor(abs(x)), x); }

fn tw_rint_f64(x: f64) -> f64 {
  let whole = 4503599627370496.0lf;  // from 2^52 up there are no fractions, so adding it rounds
  let rounded = tw_copysign_f64(tw_left_f64(abs(x) + whole) - whole, x);
  return select(x, rounded, tw_magnitude_f64(x) < tw_magnitude_f64(whole));
}"""

_INTEGERS = """\
fn tw_zero() -> u32 { return arguments[1].z; }

fn tw_other_zero() -> u32 { return arguments[1].w; }

fn tw_popcount_u64(x: u64) -> u64 { return u64(countOneBits(u32(x)) + countOneBits(u32(x >> 32u))); }

fn tw_roughly(x: u64) -> f32 { return f32(u32(x >> 32u)) * 4294967296.0 + f32(u32(x)); }

fn tw_divide_u64(a: u64, b: u64) -> u64 {
  if (((a | b) >> 32u) == 0lu) { return u64(u32(a) / u32(b)); }
  // Each step falls short by less than one part in 2**18, and by its fraction. Loops count against lavapipe's limit.
  let inverse = 0.999998 / tw_roughly(b);
  var quotient = u64(tw_roughly(a) * inverse);
  quotient += u64(tw_roughly(a - quotient * b) * inverse);
  quotient += u64(u32(tw_roughly(a - quotient * b) * inverse));
  quotient += u64(u32(tw_roughly(a - quotient * b) * inverse));
  return quotient + u64(a - quotient * b >= b);
}

fn tw_negate_if(x: i64, sign: i64) -> i64 {
  return (x ^ (sign >> 63u)) - (sign >> 63u);  // lavapipe 22 finds `sign < 0` false, if that is a widened int32
}

fn tw_divide_i64(a: i64, b: i64) -> i64 {
  return tw_negate_if(i64(tw_divide_u64(u64(tw_negate_if(a, a)), u64(tw_negate_if(b, b)))), a ^ b);
}

fn tw_remainder_u32(a: u32, b: u32) -> u32 { return a % b; }

fn tw_remainder_u64(a: u64, b: u64) -> u64 { return a - tw_divide_u64(a, b) * b; }

fn tw_remainder_i32(a: i32, b: i32) -> i32 { return a - a / b * b; }  // Vulkan leaves % of negative numbers undefined

fn tw_remainder_i64(a: i64, b: i64) -> i64 { return a - tw_divide_i64(a, b) * b; }"""

# The driver's estimate is corrected by its exact remainder, so these round as IEEE 754 says.
_ROUNDED = """\
fn tw_to_float16(x: f32) -> u32 {
  let bits = tw_magnitude_f32(x);
  let normal = (bits - (112u << 23u) + 0xfffu + ((bits >> 13u) & 1u)) >> 13u;
  let finite = select(normal, u32(round(abs(x) * 16777216.0)), bits < (113u << 23u));
  let magnitude = select(select(finite, 0x7c00u, bits >= (143u << 23u)), 0x7e00u, tw_isnan_f32(x));
  return magnitude | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn tw_normalised(x: f32) -> vec2<i32> {
  // The significand, from 2**23 up to 2**24, and the exponent of its first bit.
  let shift = countLeadingZeros(tw_significand_f32(x)) - 8u;
  return vec2(i32(tw_significand_f32(x) << shift), tw_exponent_f32(x) - 127 - i32(shift));
}

fn tw_divide_f32(a: f32, b: f32) -> f32 {
  let top = tw_normalised(a);
  let bottom = tw_normalised(b);
  let shift = 23 + i32(top.x < bottom.x);
  let inverse = 1.0 / f32(bottom.x);
  var digits = i32(f32(top.x) * inverse * f32(1 << u32(shift)));
  digits += i32(round(f32((top.x << u32(shift)) - digits * bottom.x) * inverse));
  let twice_rest = 2 * ((top.x << u32(shift)) - digits * bottom.x);
  digits += i32(twice_rest > bottom.x) - i32(twice_rest < -bottom.x);
  var magnitude = tw_scale_f32(f32(digits), clamp(top.y - bottom.y - shift, -200, 200));
  if (!tw_is_ordinary_f32(a) || !tw_is_ordinary_f32(b)) {
    magnitude = select(0.0, tw_infinity_f32(), tw_magnitude_f32(a) > tw_magnitude_f32(b));
    if (tw_magnitude_f32(a) == tw_magnitude_f32(b) || tw_isnan_f32(a) || tw_isnan_f32(b)) { return tw_nan_f32(); }
  }
  return tw_copysign_f32(magnitude, bitcast<f32>(bitcast<u32>(a) ^ bitcast<u32>(b)));
}

fn tw_sqrt_f32(x: f32) -> f32 {
  let parts = tw_normalised(x);
  let shift = u32(23 + (parts.y & 1));
  var digits = i32(sqrt(f32(parts.x) * f32(1 << shift)));
  digits += i32(round(f32((parts.x << shift) - digits * digits) * 0.5 / f32(digits)));
  let rest = (parts.x << shift) - digits * digits;
  digits += i32(rest > digits) - i32(rest <= -digits);
  let root = select(x, tw_f32(u32((((parts.y >> 1u) + 126) << 23u) + digits)), tw_is_ordinary_f32(x));
  return select(root, tw_nan_f32(), bitcast<u32>(x) > 0x80000000u);
}"""

# Where a constant comes in two parts, the first has so few bits that its products are exact.
_EXPONENTIALS = """\
fn tw_exp_f64(x: f64) -> f64 {
  let inside = clamp(x, -750.0lf, 710.0lf);
  let n = round(inside * 1.4426950408889634lf);
  let rest = tw_left_f64(inside - n * 0.6931471803691238lf) - n * 1.9082149292705877e-10lf;
  var series = 1.0lf;
  for (var k = 14.0lf; k >= 1.0; k -= 1.0) { series = 1.0 + rest / k * series; }
  return select(tw_scale_f64(series, i32(n)), x, tw_isnan_f64(x));
}

fn tw_log_f64(x: f64) -> f64 {
  let tiny = x < 1e-300lf;
  let bits = bitcast<i64>(select(x, x * 18446744073709551616.0lf, tiny));
  let n = (bits - 0x3fe6a09e667f3bcdli) >> 52u;  // leaves a fraction between the roots of a half and of two
  let fraction = bitcast<f64>(bits - (n << 52u));
  let s = (fraction - 1.0) / (fraction + 1.0);
  var series = 0.0lf;
  for (var k = 23.0lf; k >= 1.0; k -= 2.0) { series = 2.0 / k + s * s * series; }
  let finite = s * series + f64(i32(n) - select(0, 64, tiny)) * 0.6931471805599453lf;
  let edge = tw_f64(select(0x7ff8000000000000lu, 0xfff0000000000000lu, x == 0.0));
  return select(select(finite, edge, x <= 0.0), x, bits >= 0x7ff0000000000000li || tw_isnan_f64(x));
}

fn tw_small_expm1(x: f32) -> f32 {
  let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0))));
  return x + x * tw_left_f32(x * (0.5 + x * (1.0 / 6.0 + x * tail)));
}

fn tw_exp_of_sum(high: f32, low: f32) -> f32 {
  let n = round(clamp(high + low, -110.0, 110.0) * 1.44269504089);
  let rest = tw_left_f32(high - n * 0.693359375) + tw_left_f32(low + n * 2.12194440e-4);
  let inside = tw_scale_f32(1.0 + tw_left_f32(tw_small_expm1(rest)), i32(n));
  let outside = select(0.0, tw_infinity_f32(), high > 0.0);
  return select(select(inside, outside, abs(high) > 109.0), high, tw_isnan_f32(high));
}

fn tw_exp_f32(x: f32) -> f32 { return tw_exp_of_sum(x, 0.0); }

fn tw_exp2_f32(x: f32) -> f32 {
  let inside = clamp(x, -160.0, 160.0);
  let fraction = tw_small_expm1(tw_left_f32(inside - round(inside)) * 0.69314718056);
  return select(tw_scale_f32(1.0 + tw_left_f32(fraction), i32(round(inside))), x, tw_isnan_f32(x));
}

fn tw_expm1_f32(x: f32) -> f32 {
  let value = select(tw_exp_f32(x) - 1.0, tw_small_expm1(x), tw_magnitude_f32(x) < 0x3f000000u);
  return tw_copysign_f32(value, x);
}

fn tw_half_exp(x: f32) -> f32 { return tw_exp_of_sum(x, -0.69314718056); }

fn tw_cosh_f32(x: f32) -> f32 { return tw_half_exp(x) + tw_half_exp(-x); }

fn tw_sinh_f32(x: f32) -> f32 {
  let moderate = 0.5 * (tw_expm1_f32(abs(x)) - tw_expm1_f32(-abs(x)));
  return tw_copysign_f32(select(moderate, tw_half_exp(abs(x)), abs(x) > 20.0), x);
}

fn tw_leading(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }

fn tw_split_log(x: f32) -> vec2<f32> {
  // The logarithm of the magnitude to 30 bits, as a sum of 12 bits and the rest.
  let parts = tw_normalised(x);
  let halved = parts.x > 11863283;  // leaves a fraction between the roots of a half and of two
  let m = tw_left_f32(f32(parts.x) * select(0x1p-23f, 0x1p-24f, halved));
  let n = f32(parts.y + i32(halved));
  let top = tw_left_f32(m - 1.0);
  let bottom = tw_leading(m + 1.0);
  let bottom_low = tw_left_f32(m - tw_left_f32(bottom - 1.0));
  let high = tw_leading(top / (m + 1.0));
  let low = (tw_left_f32(top - high * bottom) - high * bottom_low) / (m + 1.0);
  let s = tw_left_f32(high + low);
  let q = s * s;
  let series = s * q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0 + q * (2.0 / 11.0)))));
  let rest = tw_left_f32(2.0 * low + series - n * 2.12194440e-4);
  let sum = tw_leading(n * 0.693359375 + 2.0 * high + rest);
  return vec2(sum, tw_left_f32(tw_left_f32(tw_left_f32(n * 0.693359375 - sum) + 2.0 * high) + rest));
}

fn tw_log_times(x: f32, high: f32, low: f32) -> f32 {
  let parts = tw_split_log(x);
  let product = parts.x * high + tw_left_f32(parts.x * low + parts.y * (high + low));
  let special = select(x, tw_f32(0xff800000u), tw_magnitude_f32(x) == 0u);
  return select(select(special, product, tw_is_ordinary_f32(x)), tw_nan_f32(), bitcast<u32>(x) > 0x80000000u);
}

fn tw_log_f32(x: f32) -> f32 { return tw_log_times(x, 1.0, 0.0); }

fn tw_log2_f32(x: f32) -> f32 { return tw_log_times(x, 1.4423828125, 3.12228389e-4); }

fn tw_log10_f32(x: f32) -> f32 { return tw_log_times(x, 0.4342041015625, 9.03803408e-5); }

fn tw_log1p_f32(x: f32) -> f32 {
  let sum = tw_left_f32(1.0 + x);
  let lost = tw_left_f32(x - tw_left_f32(sum - 1.0));
  let is_moderate = tw_is_ordinary_f32(sum) && sum < 1e8;
  let value = tw_log_f32(sum) + select(0.0, lost / sum, is_moderate);
  return select(value, x, tw_magnitude_f32(x) < 0x33000000u);
}

fn tw_asinh_f32(x: f32) -> f32 {
  let moderate = tw_log1p_f32(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
  return tw_copysign_f32(select(moderate, tw_log_f32(abs(x)) + 0.69314718056, abs(x) > 1e8), x);
}

fn tw_acosh_f32(x: f32) -> f32 {
  let excess = tw_left_f32(x - 1.0);
  let moderate = tw_log1p_f32(excess + tw_sqrt_f32(excess) * sqrt(x + 1.0));
  return select(moderate, tw_log_f32(x) + 0.69314718056, x > 1e8);
}

fn tw_atanh_f32(x: f32) -> f32 { return tw_copysign_f32(0.5 * (tw_log1p_f32(x) - tw_log1p_f32(-x)), x); }

fn tw_pow_f32(x: f32, y: f32) -> f32 {
  if (bitcast<u32>(y) == 0x40000000u) { return x * x; }
  if (tw_magnitude_f32(y) == 0u || bitcast<u32>(x) == 0x3f800000u) { return 1.0; }
  let is_whole = bitcast<u32>(y) == bitcast<u32>(trunc(y));
  let is_imaginary = tw_is_ordinary_f32(x) && bitcast<i32>(x) < 0 && !is_whole;
  if (tw_isnan_f32(x) || tw_isnan_f32(y) || is_imaginary) { return tw_nan_f32(); }
  let exponent = clamp(y, -1e10, 1e10);
  let parts = tw_split_log(x);
  let high = tw_leading(exponent);
  let low = tw_left_f32(exponent - high) * parts.x + exponent * parts.y;
  let extreme = select(0.0, tw_infinity_f32(), (tw_magnitude_f32(x) == 0u) == (bitcast<i32>(y) < 0));
  let magnitude = select(extreme, tw_exp_of_sum(tw_left_f32(high * parts.x), tw_left_f32(low)), tw_is_ordinary_f32(x));
  let is_odd = is_whole && (i32(clamp(y, -0x1p24f, 0x1p24f)) & 1) == 1;
  return select(magnitude, tw_copysign_f32(magnitude, x), is_odd);
}"""

_ANGLES = """\
fn tw_high_word(significand: u32, word: u32) -> u32 {
  var sum = (significand * (word & 255u)) >> 8u;
  sum = (sum + significand * ((word >> 8u) & 255u)) >> 8u;
  sum = (sum + significand * ((word >> 16u) & 255u)) >> 8u;
  return (sum + significand * (word >> 24u)) >> 8u;
}

fn tw_quarter_turns(x: f32) -> vec2<u32> {
  // The magnitude, a half or more, times 2 / pi modulo 4, with 62 bits of fraction. Only 96 bits of that factor matter.
  var factor = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
  let first = u32(max(tw_exponent_f32(x) - 120, 0));
  let at = first >> 5u;
  let words = vec4(factor[at], factor[at + 1u], factor[at + 2u], factor[at + 3u]);
  let window = (words.xyz << vec3(first & 31u)) | ((words.yzw >> vec3(1u)) >> vec3(31u - (first & 31u)));
  let significand = tw_significand_f32(x);
  let low = significand * window.y + tw_high_word(significand, window.z);
  let carry = u32(low < significand * window.y);
  return vec2(significand * window.x + tw_high_word(significand, window.y) + carry, low);
}

fn tw_shifted_sine(x: f32, quarters: u32) -> f32 {
  var r = abs(x);
  var quadrant = quarters;
  if (tw_magnitude_f32(x) > 0x3f490fdbu) {
    let turns = tw_quarter_turns(x);
    let nearest = (turns.x + (1u << 29u)) >> 30u;
    let high = i32(turns.x - (nearest << 30u) + (turns.y >> 31u));
    r = tw_left_f32(f32(high) + f32(i32(turns.y)) * 0x1p-32f) * (1.57079632679 * 0x1p-30);
    quadrant += nearest;
  }
  let s = r * r;
  let sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s / 362880.0)));
  let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s / 3628800.0))));
  let value = bitcast<u32>(select(sine, cosine, (quadrant & 1u) != 0u)) ^ ((quadrant >> 1u) << 31u);
  return select(bitcast<f32>(value), tw_nan_f32(), tw_magnitude_f32(x) >= 0x7f800000u);
}

fn tw_sin_f32(x: f32) -> f32 { return tw_shifted_sine(x, (bitcast<u32>(x) >> 31u) * 2u); }

fn tw_cos_f32(x: f32) -> f32 { return tw_shifted_sine(x, 1u); }

fn tw_tan_f32(x: f32) -> f32 { return tw_divide_f32(tw_sin_f32(x), tw_cos_f32(x)); }

fn tw_atan2_f32(y: f32, x: f32) -> f32 {
  let across = tw_magnitude_f32(x);
  let up = tw_magnitude_f32(y);
  let slope = tw_divide_f32(tw_f32(min(across, up)), tw_f32(max(across, up)));
  let ratio = select(slope, select(1.0, 0.0, up == 0u), across == up);
  let t = ratio / (1.0 + sqrt(1.0 + ratio * ratio));  // the tangent of half the angle, where the series is quick
  var series = 0.0f;
  for (var n = 17.0f; n >= 1.0; n -= 2.0) { series = 2.0 / n - t * t * series; }
  let least = select(t * series, ratio, ratio < 1e-4);
  let acute = select(least, 1.57079632679 - least, up > across);
  let angle = tw_copysign_f32(select(acute, 3.14159265359 - acute, bitcast<i32>(x) < 0i), y);
  return select(angle, tw_nan_f32(), tw_isnan_f32(x) || tw_isnan_f32(y));
}

fn tw_atan_f32(x: f32) -> f32 { return tw_atan2_f32(x, 1.0); }

fn tw_other_leg(x: f32) -> f32 { return tw_sqrt_f32(tw_left_f32(1.0 - x) * tw_left_f32(1.0 + x)); }

fn tw_asin_f32(x: f32) -> f32 { return tw_atan2_f32(x, tw_other_leg(x)); }

fn tw_acos_f32(x: f32) -> f32 { return tw_atan2_f32(tw_other_leg(x), x); }"""

_GROUPS = (*map(_EACH_WIDTH.substitute, _WIDTHS), _WHOLE_NUMBERS, _INTEGERS, _ROUNDED, _EXPONENTIALS, _ANGLES)
LIBRARY = {text[len("fn ") : text.index("(")]: text for group in _GROUPS for text in group.split("\n\n")}
