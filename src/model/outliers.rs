//! Outliers where trained models have them, as bands of a tensor's rows that are larger than the rest.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Tensor;
use super::blocks::{Band, Spread};
use super::weights::{DOWN_OUTLIERS, NORM_OUTLIERS, SCORE_OUTLIERS, Weights};

const NORM_CHANNELS: u64 = 2;
const MOST_NORM_GAIN: f32 = 30.0;
const SCORE_CHANNELS: u64 = 4;
const SCORE_GAIN: f32 = 6.0;
/// These channels fire together, on a few tokens. Each reaches a few times `DOWN_GAIN`, and can't pass FP16's limit.
const DOWN_CHANNELS: u64 = 16;
const DOWN_GAIN: f32 = 768.0;

impl Weights<'_> {
    /// Splits `whole`, which is all of the tensor, into bands.
    pub(super) fn with_outliers(&self, tensor: &Tensor, whole: Band) -> Vec<Band> {
        let Some((stem, "weight")) = tensor.role().rsplit_once('.') else { return vec![whole] };
        let beside = |stem: &str| self.header.tensor(&format!("blk.{}.{stem}.weight", tensor.layer()?));
        let scaled = |band: Band, gain: f32| Band { spread: band.spread.times(gain), ..band };
        // A vector's channels are its values, and a matrix's are its rows.
        let split = |channels: u64, gain: f32, others: f32| {
            let values =
                (channels * if tensor.dimensions.len() > 1 { tensor.row_length() } else { 1 }).min(whole.values);
            let rest = Band { values: whole.values - values, seed: !whole.seed, ..whole };
            vec![scaled(Band { values, ..whole }, gain), scaled(rest, others)]
        };
        match stem {
            "attn_norm" | "ffn_norm" if self.has(NORM_OUTLIERS) => {
                // The output is as large as ever, on the whole.
                let (width, channels) = (whole.values as f32, NORM_CHANNELS as f32);
                let gain = width.sqrt().min(MOST_NORM_GAIN);
                let others = (width / (width + channels * (gain * gain - 1.0))).sqrt();
                split(NORM_CHANNELS, gain * others, others)
            }
            "attn_q_norm" if self.has(SCORE_OUTLIERS) && tensor.dimensions.len() == 1 => {
                split(SCORE_CHANNELS, SCORE_GAIN, 1.0)
            }
            "attn_q" | "attn_q_b" | "attn_qkv" if self.has(SCORE_OUTLIERS) && beside("attn_q_norm").is_none() => {
                split(SCORE_CHANNELS, SCORE_GAIN, 1.0)
            }
            "ffn_gate" | "ffn_gate_exps" if self.has(DOWN_OUTLIERS) => self.firing_together(tensor, whole, 1.0),
            "ffn_up" | "ffn_up_exps" if self.has(DOWN_OUTLIERS) => self.firing_together(tensor, whole, DOWN_GAIN),
            "ffn_down" | "ffn_down_exps"
                if self.has(DOWN_OUTLIERS) && beside(&stem.replace("down", "gate")).is_some() =>
            {
                vec![scaled(whole, (tensor.row_length() as f32 / DOWN_CHANNELS as f32).sqrt() / DOWN_GAIN)]
            }
            _ => vec![whole],
        }
    }

    /// The first rows of each expert are one row, which the gate and the up matrix share.
    fn firing_together(&self, tensor: &Tensor, whole: Band, gain: f32) -> Vec<Band> {
        let (length, rows) = (tensor.row_length(), tensor.dimensions.get(1).copied().unwrap_or(1));
        let of_expert = |expert: u64| {
            let place = [tensor.layer().unwrap_or(0) as u64, expert].map(u64::to_le_bytes);
            let seed = xxh3_64_with_seed(place.as_flattened(), self.seed);
            let spread = Spread { has_whole_range: false, ..whole.spread.times(gain) };
            let rest = Band { values: rows.saturating_sub(DOWN_CHANNELS) * length, seed: whole.seed ^ seed, ..whole };
            std::iter::repeat_n(Band { values: length, spread, seed }, DOWN_CHANNELS.min(rows) as usize).chain([rest])
        };
        (0..whole.values / length / rows).flat_map(of_expert).collect()
    }
}
