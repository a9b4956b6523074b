//! Random values in any tensor type, without a quantizer.
//!
//! Every type starts from the same stream: a random byte for each value, an amplitude for each group of 32 values,
//! and another for each span of 256. Amplitudes become a block's scales, and the top bits of the bytes its codes, so
//! one seed gives nearly the same values in every type that a recipe can ask for. Only integer and basic IEEE
//! operations are used, so the bytes are the same on every machine.

use std::array;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::TensorType;

const GROUP: usize = 32;
const SPAN: usize = 256;
/// The deviation of a centred byte (73.9) times the root mean squares of both amplitudes (11.73 and 15.67).
const STREAM_DEVIATION: f32 = 13_578.0;
/// The levels of IQ4_NL and IQ4_XS.
const IQ4_LEVELS: [i16; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Halfway between the magnitudes of FP4, which ggml keeps doubled: 0, 1, 2, 3, 4, 6, 8, 12.
const FP4_BOUNDARIES: [f32; 7] = [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0];

/// SplitMix64, spelled out so that no dependency's update can change a model.
struct Stream(u64);

impl Stream {
    fn next(&mut self) -> [u8; 8] {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31).to_le_bytes()
    }

    fn span(&mut self, unit: f32) -> Span {
        let mut bytes = [0; SPAN];
        bytes.as_chunks_mut().0.iter_mut().for_each(|eight| *eight = self.next());
        let amplitudes = self.next().map(|byte| 8 + byte % 8);
        let [amplitude, low, high, ..] = self.next();
        Span { bytes, amplitudes, unit: unit * f32::from(12 + amplitude % 8), coins: u16::from_le_bytes([low, high]) }
    }
}

/// 256 values: each is `(byte - 127.5) * amplitude * unit`.
struct Span {
    bytes: [u8; SPAN],
    amplitudes: [u8; SPAN / GROUP],
    unit: f32,
    /// One bit for every 16 values, to vary how they are stored.
    coins: u16,
}

impl Span {
    fn coin(&self, sixteenth: usize) -> bool {
        self.coins >> sixteenth & 1 == 1
    }

    fn values(&self, centre: f32) -> [f32; SPAN] {
        let mut values = [0.0; SPAN];
        for ((values, bytes), amplitude) in values.chunks_mut(GROUP).zip(self.bytes.chunks(GROUP)).zip(self.amplitudes)
        {
            let step = f32::from(amplitude) * self.unit;
            values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = (f32::from(*byte) - 127.5) * step + centre);
        }
        values
    }

    /// The bytes and amplitude of `N` values. Real quantizers give scales of either sign, so a coin negates both.
    fn signed<const N: usize>(&self, index: usize) -> ([u8; N], i8) {
        let amplitude = self.amplitudes[index * N / GROUP] as i8;
        let (mask, amplitude) = if self.coin(index) { (u8::MAX, -amplitude) } else { (0, amplitude) };
        (self.bytes.as_chunks::<N>().0[index].map(|byte| byte ^ mask), amplitude)
    }

    /// Codes of `bits` bits around the middle code, with the signed amplitude of every 16.
    fn signed_sixteenths(&self, bits: u32) -> ([u8; SPAN], [i8; 16]) {
        let (mut codes, mut amplitudes) = ([0; SPAN], [0; 16]);
        for (index, codes) in codes.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let (bytes, amplitude) = self.signed(index);
            (*codes, amplitudes[index]) = (rounded(bytes, bits), amplitude);
        }
        (codes, amplitudes)
    }

    fn scale(&self, factor: f32) -> [u8; 2] {
        f16::from_f32(self.unit * factor).to_le_bytes()
    }
}

fn rounded<const N: usize>(bytes: [u8; N], bits: u32) -> [u8; N] {
    bytes.map(|byte| byte.saturating_add(0x80 >> bits) >> (8 - bits))
}

/// Packs bits `low..low + BITS` of each code into `N` bytes. Byte `i` holds codes `i`, `i + N` and so on, upwards.
fn pack<const BITS: usize, const N: usize>(codes: &[u8], low: u32) -> [u8; N] {
    let mut packed = [0; N];
    for (place, codes) in codes.as_chunks::<N>().0.iter().take(8 / BITS).enumerate() {
        for (byte, code) in packed.iter_mut().zip(codes) {
            *byte |= (code >> low & ((1 << BITS) - 1)) << (place * BITS);
        }
    }
    packed
}

/// Bit 4 of each of 32 codes, in order.
fn fifth_bits(codes: &[u8; GROUP]) -> [u8; 4] {
    let gather = |eight| {
        ((u64::from_le_bytes(eight) >> 4 & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
    };
    array::from_fn(|index| gather(codes.as_chunks().0[index]))
}

/// For each byte, how many of the rising boundaries lie below it.
fn ranks<const N: usize>(bytes: &[u8; GROUP], boundaries: [u8; N]) -> [u8; GROUP] {
    let mut ranks = [0; GROUP];
    for boundary in boundaries {
        ranks.iter_mut().zip(bytes).for_each(|(rank, byte)| *rank += u8::from(*byte > boundary));
    }
    ranks
}

fn iq4_codes(bytes: &[u8; GROUP]) -> [u8; 16] {
    let boundaries: [u8; 15] = array::from_fn(|index| ((IQ4_LEVELS[index] + IQ4_LEVELS[index + 1] + 255) / 2) as u8);
    pack::<4, 16>(&ranks(bytes, boundaries), 0)
}

/// The exponent of the power of two at or below a positive number, biased by 127.
fn exponent(number: f32) -> u8 {
    (number.to_bits() >> 23) as u8
}

/// Types with a scale for every 32 values.
fn encode_group(stored_as: TensorType, span: &Span, index: usize, out: &mut Vec<u8>) {
    let (plain, amplitude) = (&span.bytes.as_chunks::<GROUP>().0[index], f32::from(span.amplitudes[index]));
    let (signed, signed_amplitude) = span.signed::<GROUP>(index);
    let signed_scale = |step: f32| span.scale(f32::from(signed_amplitude) * step);
    match stored_as {
        TensorType::Q8_0 => {
            out.extend(signed_scale(1.0));
            // No quantizer writes -128, and kernels rely on that.
            out.extend(signed.map(|byte| byte.max(1) ^ 0x80));
        }
        TensorType::Q4_0 => {
            out.extend(signed_scale(16.0));
            out.extend(pack::<4, 16>(&rounded(signed, 4), 0));
        }
        TensorType::Q5_0 => {
            let codes = rounded(signed, 5);
            out.extend(signed_scale(8.0));
            out.extend(fifth_bits(&codes));
            out.extend(pack::<4, 16>(&codes, 0));
        }
        TensorType::Q4_1 => {
            out.extend([16.0, -120.0].map(|step| span.scale(amplitude * step)).as_flattened());
            out.extend(pack::<4, 16>(plain, 4));
        }
        TensorType::Q5_1 => {
            out.extend([8.0, -124.0].map(|step| span.scale(amplitude * step)).as_flattened());
            out.extend(fifth_bits(&plain.map(|byte| byte >> 3)));
            out.extend(pack::<4, 16>(plain, 3));
        }
        TensorType::IQ4_NL => {
            out.extend(signed_scale(1.0));
            out.extend(iq4_codes(&signed));
        }
        _ => {
            // MXFP4's scale is a power of two: the one that puts the largest value between 7 and 14.
            let step = amplitude * span.unit;
            let exponent = exponent(step * (128.0 / 7.0));
            let bytes_per_level = f32::from_bits(u32::from(exponent) << 23) / step;
            let magnitudes = plain.map(|byte| byte.max(!byte) - 128);
            let levels = ranks(&magnitudes, FP4_BOUNDARIES.map(|level| (level * bytes_per_level - 0.5) as u8));
            let codes: [u8; GROUP] = array::from_fn(|index| levels[index] | (!plain[index] >> 4 & 8));
            out.push(exponent + 1);
            out.extend(pack::<4, 16>(&codes, 0));
        }
    }
}

fn encode_q2_k(span: &Span, out: &mut Vec<u8>) {
    out.extend((0..16).map(|index| {
        let amplitude = span.amplitudes[index / 2];
        ((amplitude + u8::from(span.coin(index))) / 2) << 4 | amplitude
    }));
    span.bytes.chunks(128).for_each(|half| out.extend(pack::<2, 32>(half, 6)));
    out.extend([64.0, 192.0].map(|step| span.scale(step)).as_flattened());
}

fn encode_q3_k(span: &Span, out: &mut Vec<u8>) {
    let (codes, amplitudes) = span.signed_sixteenths(3);
    let scales = amplitudes.map(|amplitude| (32 + 2 * amplitude) as u8);
    out.extend(pack::<1, 32>(&codes, 2));
    codes.chunks(128).for_each(|half| out.extend(pack::<2, 32>(half, 0)));
    out.extend(pack::<4, 8>(&scales, 0));
    out.extend(pack::<2, 4>(&scales, 4));
    out.extend(span.scale(16.0));
}

/// Q4_K and Q5_K: six-bit scales and minima, here four and three times the amplitude.
fn encode_q4_or_q5_k(span: &Span, bits: u32, out: &mut Vec<u8>) {
    let step = f32::from(1u8 << (8 - bits));
    let (scales, minima) =
        (span.amplitudes.map(|amplitude| 4 * amplitude), span.amplitudes.map(|amplitude| 3 * amplitude));
    out.extend([step / 4.0, (128.0 - step / 2.0) / 3.0].map(|step| span.scale(step)).as_flattened());
    for six_bits in [scales, minima] {
        out.extend((0..4).map(|index| (six_bits[index + 4] >> 4) << 6 | six_bits[index]));
    }
    out.extend((4..8).map(|index| minima[index] << 4 | scales[index] & 15));
    if bits == 5 {
        out.extend(pack::<1, 32>(&span.bytes, 7));
    }
    span.bytes.chunks(64).for_each(|quarter| out.extend(pack::<4, 32>(quarter, 8 - bits)));
}

fn encode_q6_k(span: &Span, out: &mut Vec<u8>) {
    let (codes, amplitudes) = span.signed_sixteenths(6);
    codes.chunks(128).for_each(|half| out.extend(pack::<4, 64>(half, 0)));
    codes.chunks(128).for_each(|half| out.extend(pack::<2, 32>(half, 4)));
    out.extend(amplitudes.map(|amplitude| (8 * amplitude) as u8));
    out.extend(span.scale(0.5));
}

fn encode_iq4_xs(span: &Span, out: &mut Vec<u8>) {
    let groups: [([u8; GROUP], i8); 8] = array::from_fn(|index| span.signed(index));
    let scales = groups.map(|(_, amplitude)| (32 + 2 * amplitude) as u8);
    out.extend(span.scale(0.5));
    scales.chunks(4).for_each(|four| out.extend(pack::<2, 1>(four, 4)));
    scales.chunks(2).for_each(|two| out.extend(pack::<4, 1>(two, 0)));
    groups.iter().for_each(|(bytes, _)| out.extend(iq4_codes(bytes)));
}

/// Types whose codes are places in a grid, or too few bits to follow the stream. Any bytes are valid codes, so it is enough to fit the scale to `deviation`, the measured
/// deviation of random codes at a scale of 1.
fn encode_random_codes(stored_as: TensorType, deviation: f32, span: &Span, out: &mut Vec<u8>) {
    // 15.67 is the span's own amplitude, which `unit` already holds.
    let factor = STREAM_DEVIATION / 15.67 / deviation;
    let blocks = span.bytes.chunks(stored_as.bytes as usize).take(SPAN / stored_as.block as usize);
    for (index, codes) in blocks.enumerate() {
        let start = out.len();
        out.extend(codes);
        let block = &mut out[start..];
        let scale = span.scale(if span.coin(index) { -factor } else { factor });
        match stored_as {
            TensorType::TQ1_0 => block[52..].copy_from_slice(&scale),
            TensorType::TQ2_0 => {
                // The code 3 is not ternary.
                block.iter_mut().for_each(|byte| *byte &= !((*byte & 0x55) << 1));
                block[64..].copy_from_slice(&scale);
            }
            TensorType::IQ1_M => {
                for (place, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = (scale[place / 2] >> (4 * (place % 2))) << 4 | *byte & 15;
                }
            }
            TensorType::NVFP4 => block[..4].fill(unsigned_e4m3(span.unit * factor)),
            _ => block[..2].copy_from_slice(&scale),
        }
    }
}

fn unsigned_e4m3(number: f32) -> u8 {
    match exponent(number) {
        ..=120 => ((number * 512.0 + 0.5) as u8).max(1),
        _ => ((number.to_bits() >> 20) - (120 << 3)).min(0x7e) as u8,
    }
}

/// Where the scale of a block's offsets lies, and how large it is beside that of the codes.
type Offsets = Option<(usize, f32)>;

/// Where a type's F16 scale lies, and the deviation of its values when every other byte is random and the scale is 1.
fn scale_layout(stored_as: TensorType) -> Option<(usize, Offsets, f32)> {
    Some(match stored_as {
        TensorType::Q4_0 => (0, None, 4.64),
        TensorType::Q4_1 => (0, Some((2, -7.5)), 4.61),
        TensorType::Q5_0 => (0, None, 9.25),
        TensorType::Q5_1 => (0, Some((2, -15.5)), 9.23),
        TensorType::Q8_0 => (0, None, 73.9),
        TensorType::IQ4_NL => (0, None, 67.4),
        TensorType::Q2_K => (80, Some((82, 1.5)), 13.9),
        TensorType::Q3_K => (108, None, 43.3),
        TensorType::Q4_K => (0, Some((2, 7.5)), 258.0),
        TensorType::Q5_K => (0, Some((2, 15.5)), 527.0),
        TensorType::Q6_K => (208, None, 1366.0),
        TensorType::IQ4_XS => (0, None, 1245.0),
        _ => return None,
    })
}

/// Every code and every inner scale that the type has, under scales from zero to twice the usual.
fn encode_whole_range(stored_as: TensorType, deviation: f32, stream: &mut Stream, out: &mut Vec<u8>) -> Option<()> {
    const FACTORS: [f32; 8] = [0.0, 1.0 / 64.0, 0.125, 0.5, 1.0, 1.0, 1.0, 2.2];
    let (place, offsets, unscaled) = scale_layout(stored_as)?;
    let (start, [factor, coin, ..]) = (out.len(), stream.next());
    (0..stored_as.bytes.div_ceil(8)).for_each(|_| out.extend(stream.next()));
    out.truncate(start + stored_as.bytes as usize);
    let block = &mut out[start..];
    if stored_as == TensorType::Q8_0 {
        block.iter_mut().filter(|code| **code == 0x80).for_each(|code| *code += 1);
    }
    // Quantizers give a type with offsets no negative scale.
    let sign = if offsets.is_none() && coin & 1 == 1 { -1.0 } else { 1.0 };
    let scale = sign * FACTORS[usize::from(factor % 8)] * deviation / unscaled;
    for (place, times) in offsets.into_iter().chain([(place, 1.0)]) {
        block[place..][..2].copy_from_slice(&f16::from_f32(scale * times).to_le_bytes());
    }
    Some(())
}

fn encode_span(stored_as: TensorType, span: &Span, centre: f32, out: &mut Vec<u8>) {
    match stored_as {
        TensorType::F8_E4M3 => {
            out.extend(span.values(centre).map(|it| u8::from(it < 0.0) << 7 | unsigned_e4m3(it.abs())))
        }
        TensorType::F32 => out.extend(span.values(centre).map(f32::to_le_bytes).as_flattened()),
        TensorType::F64 => out.extend(span.values(centre).map(|value| f64::from(value).to_le_bytes()).as_flattened()),
        TensorType::BF16 => {
            out.extend(span.values(centre).map(|value| bf16::from_f32(value).to_le_bytes()).as_flattened())
        }
        TensorType::F16 => {
            let mut halves = [f16::ZERO; SPAN];
            halves.convert_from_f32_slice(&span.values(centre));
            out.extend(halves.map(f16::to_le_bytes).as_flattened());
        }
        TensorType::Q2_K => encode_q2_k(span, out),
        TensorType::Q3_K => encode_q3_k(span, out),
        TensorType::Q4_K | TensorType::Q5_K => encode_q4_or_q5_k(span, stored_as.bits, out),
        TensorType::Q6_K => encode_q6_k(span, out),
        TensorType::IQ4_XS => encode_iq4_xs(span, out),
        TensorType { block: 32, .. } => (0..SPAN / GROUP).for_each(|index| encode_group(stored_as, span, index, out)),
        _ => encode_random_codes(stored_as, random_code_deviation(stored_as), span, out),
    }
}

fn random_code_deviation(stored_as: TensorType) -> f32 {
    match stored_as {
        TensorType::IQ2_XXS | TensorType::IQ2_XS | TensorType::IQ2_S => 55.0,
        TensorType::IQ3_XXS => 142.0,
        TensorType::IQ3_S => 140.0,
        TensorType::IQ1_S | TensorType::IQ1_M => 7.2,
        TensorType::TQ1_0 => 0.82,
        TensorType::TQ2_0 => 0.71,
        TensorType::NVFP4 => 2.9,
        TensorType::Q2_0 => 1.22,
        _ => 1.0,
    }
}

/// Random values with this mean and deviation. None lies more than 2.7 deviations from the mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Spread {
    /// Quantized types ignore this: they only ever hold matrices, which are centred on zero.
    pub centre: f32,
    pub deviation: f32,
    /// Whether a quantized type has all of its codes and scales, in place of the values that every type shares.
    pub has_whole_range: bool,
}

impl Spread {
    pub fn times(self, gain: f32) -> Spread {
        Spread { centre: self.centre * gain, deviation: self.deviation * gain, ..self }
    }
}

/// Values of one spread, which must be a whole number of blocks.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub values: u64,
    pub spread: Spread,
    pub seed: u64,
}

pub(super) fn append_random(stored_as: TensorType, Band { values, spread, seed }: Band, out: &mut Vec<u8>) {
    let end = out.len() + (values / stored_as.block * stored_as.bytes) as usize;
    let mut stream = Stream(seed);
    while out.len() < end {
        if !spread.has_whole_range || encode_whole_range(stored_as, spread.deviation, &mut stream, out).is_none() {
            encode_span(stored_as, &stream.span(spread.deviation / STREAM_DEVIATION), spread.centre, out);
        }
    }
    out.truncate(end);
}
