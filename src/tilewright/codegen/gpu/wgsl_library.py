"""The functions that WGSL lacks. Drivers may assume that there is no NaN, so NaN is told by its bits."""

_DEFINITIONS = """\
fn tw_f32(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn tw_f64(bits: u64) -> f64 { return bitcast<f64>(bits); }

fn tw_isnan_f32(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }

fn tw_isnan_f64(x: f64) -> bool { return (bitcast<u64>(x) & 0x7ffffffffffffffflu) > 0x7ff0000000000000lu; }

fn tw_min_f32(a: f32, b: f32) -> f32 { return select(select(min(a, b), b, tw_isnan_f32(b)), a, tw_isnan_f32(a)); }

fn tw_max_f32(a: f32, b: f32) -> f32 { return select(select(max(a, b), b, tw_isnan_f32(b)), a, tw_isnan_f32(a)); }

fn tw_min_f64(a: f64, b: f64) -> f64 { return select(select(min(a, b), b, tw_isnan_f64(b)), a, tw_isnan_f64(a)); }

fn tw_max_f64(a: f64, b: f64) -> f64 { return select(select(max(a, b), b, tw_isnan_f64(b)), a, tw_isnan_f64(a)); }

fn tw_to_float16(x: f32) -> u32 {
  let bits = bitcast<u32>(x) & 0x7fffffffu;
  let normal = (bits - (112u << 23u) + 0xfffu + ((bits >> 13u) & 1u)) >> 13u;
  let finite = select(normal, u32(round(abs(x) * 16777216.0)), bits < (113u << 23u));
  let magnitude = select(select(finite, 0x7c00u, bits >= (143u << 23u)), 0x7e00u, tw_isnan_f32(x));
  return magnitude | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn tw_copysign_f32(x: f32, y: f32) -> f32 {
  return bitcast<f32>((bitcast<u32>(x) & 0x7fffffffu) | (bitcast<u32>(y) & 0x80000000u));
}

fn tw_copysign_f64(x: f64, y: f64) -> f64 { return select(abs(x), -abs(x), bitcast<i64>(y) < 0li); }

fn tw_divide_i64(a: i64, b: i64) -> i64 {
  if ((u64(a | b) >> 32u) == 0lu) { return i64(u32(a) / u32(b)); }  // which is far quicker
  return a / b;
}

fn tw_divide_u64(a: u64, b: u64) -> u64 {
  if (((a | b) >> 32u) == 0lu) { return u64(u32(a) / u32(b)); }
  return a / b;
}

fn tw_popcount_u64(x: u64) -> u64 { return u64(countOneBits(u32(x)) + countOneBits(u32(x >> 32u))); }

fn tw_exp_f64(x: f64) -> f64 {
  let inside = clamp(x, -750.0lf, 710.0lf);
  let n = round(inside * 1.4426950408889634lf);
  let coarse = fma(n, -0.6931471803691238lf, inside);
  let rest = fma(n, -1.9082149292705877e-10lf, clamp(coarse, -1.0lf, 1.0lf));  // the clamp stops regrouping
  var series = 1.0lf;
  for (var k = 14.0lf; k >= 1.0; k -= 1.0) { series = 1.0 + rest / k * series; }
  let half = i32(n) / 2;
  let scaled = series * tw_f64(u64(half + 1023) << 52u) * tw_f64(u64(i32(n) - half + 1023) << 52u);
  return select(scaled, x, tw_isnan_f64(x));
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

fn tw_expm1_f32(x: f32) -> f32 {
  var series = 0.0f;
  for (var n = 8.0f; n >= 1.0; n -= 1.0) { series = x / n * (1.0 + series); }
  return select(exp(x) - 1.0, series, abs(x) < 0.5);
}

fn tw_log1p_f32(x: f32) -> f32 {
  let s = x / (2.0 + x);
  var series = 0.0f;
  for (var n = 15.0f; n >= 1.0; n -= 2.0) { series = 2.0 / n + s * s * series; }
  return select(log(1.0 + x), s * series, -0.5 < x && x < 1.0);
}

fn tw_log10_f32(x: f32) -> f32 { return log2(x) * 0.30102999566; }

fn tw_sinh_f32(x: f32) -> f32 { return 0.5 * (tw_expm1_f32(x) - tw_expm1_f32(-x)); }

fn tw_asinh_f32(x: f32) -> f32 {
  let moderate = tw_log1p_f32(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
  return tw_copysign_f32(select(moderate, log(abs(x)) + 0.69314718056, abs(x) > 1e8), x);
}

fn tw_acosh_f32(x: f32) -> f32 {
  let moderate = tw_log1p_f32(x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0));
  return select(moderate, log(x) + 0.69314718056, x > 1e8);
}

fn tw_atanh_f32(x: f32) -> f32 { return 0.5 * (tw_log1p_f32(x) - tw_log1p_f32(-x)); }

fn tw_shifted_sine(x: f32, quarters: i32) -> f32 {
  let n = round(x * 0.63661977237);
  let coarse = clamp(fma(n, -1.5703125, x), -16.0, 16.0);  // the clamps stop regrouping
  let r = fma(n, -7.5497899549e-8, clamp(fma(n, -4.8375129699707e-4, coarse), -1.0, 1.0));
  let s = r * r;
  let sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s / 362880.0)));
  let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s / 3628800.0))));
  let quadrant = i32(n) + quarters;
  return select(sine, cosine, (quadrant & 1) != 0) * select(1.0, -1.0, (quadrant & 2) != 0);
}

fn tw_is_moderate(x: f32) -> bool { return bitcast<u32>(abs(x)) < 0x47000000u; }

fn tw_sin_f32(x: f32) -> f32 { return select(sin(x), tw_shifted_sine(x, 0), tw_is_moderate(x)); }

fn tw_cos_f32(x: f32) -> f32 { return select(cos(x), tw_shifted_sine(x, 1), tw_is_moderate(x)); }

fn tw_tan_f32(x: f32) -> f32 { return tw_sin_f32(x) / tw_cos_f32(x); }

fn tw_atan2_f32(y: f32, x: f32) -> f32 {
  let ratio = select(min(abs(x), abs(y)) / max(abs(x), abs(y)), select(1.0, 0.0, x == 0.0), abs(x) == abs(y));
  let t = ratio / (1.0 + sqrt(1.0 + ratio * ratio));  // the tangent of half the angle, where the series is quick
  var series = 0.0f;
  for (var n = 17.0f; n >= 1.0; n -= 2.0) { series = 2.0 / n - t * t * series; }
  let acute = select(t * series, 1.57079632679 - t * series, abs(y) > abs(x));
  let angle = tw_copysign_f32(select(acute, 3.14159265359 - acute, bitcast<i32>(x) < 0i), y);
  return select(angle, x + y, tw_isnan_f32(x) || tw_isnan_f32(y));
}

fn tw_atan_f32(x: f32) -> f32 { return tw_atan2_f32(x, 1.0); }

fn tw_asin_f32(x: f32) -> f32 { return tw_atan2_f32(x, sqrt((1.0 - x) * (1.0 + x))); }

fn tw_acos_f32(x: f32) -> f32 { return tw_atan2_f32(sqrt((1.0 - x) * (1.0 + x)), x); }

fn tw_pow_f32(x: f32, y: f32) -> f32 {
  if (y == 2.0) { return x * x; }
  if (y == 0.0 || x == 1.0) { return 1.0; }
  if (tw_isnan_f32(x) || tw_isnan_f32(y) || (x < 0.0 && y != trunc(y))) { return tw_f32(0x7fc00000u); }
  let magnitude = select(pow(abs(x), y), select(0.0, tw_f32(0x7f800000u), y < 0.0), x == 0.0);
  return select(magnitude, tw_copysign_f32(magnitude, x), abs(y % 2.0) == 1.0);
}"""

LIBRARY = {text[len("fn ") : text.index("(")]: text for text in _DEFINITIONS.split("\n\n")}
