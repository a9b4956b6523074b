//! Makes a twin's tensors narrower while it shrinks, keeping their types.

use super::{Header, Tensor, Value};

const HIDDEN_SETTINGS: [&str; 3] =
    ["feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"];
const WIDTH_SETTINGS: [&str; 3] = ["embedding_length", "attention.head_count", "attention.head_count_kv"];

/// What the original's sizes are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Narrowing {
    /// The hidden size of feed-forward networks.
    hidden: u32,
    /// The width and the numbers of heads together, which keeps the head size and the heads per KV head.
    width: u32,
}

impl Narrowing {
    pub const NONE: Self = Self { hidden: 1, width: 1 };

    /// The next steps that leave whole blocks and whole heads.
    pub fn further(self, original: &Header) -> impl Iterator<Item = Self> {
        let steps = [16, 8, 7, 5, 4, 3, 2].into_iter().flat_map(move |factor| {
            let hidden = self.hidden.checked_mul(factor).map(|hidden| Self { hidden, ..self });
            let width = self.width.checked_mul(factor).map(|width| Self { width, ..self });
            [hidden, width].into_iter().flatten()
        });
        steps.filter(|step| step.suits(original))
    }

    fn settings(self) -> impl Iterator<Item = (&'static str, u32)> {
        let hidden = HIDDEN_SETTINGS.map(|key| (key, self.hidden));
        hidden.into_iter().chain(WIDTH_SETTINGS.map(|key| (key, self.width))).filter(|(_, by)| *by > 1)
    }

    /// Each axis that narrows, with its divisor; `None` if the tensor's layout is unknown.
    fn axes(self, original: &Header, tensor: &Tensor) -> Option<impl Iterator<Item = (usize, u64)> + use<>> {
        let by_width = if self.width > 1 { width_axes(original, tensor)? } else { &[] };
        let by_width = by_width.iter().map(move |axis| (*axis, self.width.into()));
        let by_hidden = hidden_axis(tensor).filter(|_| self.hidden > 1).map(|axis| (axis, self.hidden.into()));
        let rank = tensor.dimensions.len();
        Some(by_width.chain(by_hidden).filter(move |(axis, _)| *axis < rank))
    }

    fn suits(self, original: &Header) -> bool {
        let divides_setting =
            |(key, by)| original.setting(key).into_iter().flat_map(Value::integers).all(|size| size.is_multiple_of(by));
        let divides_tensor = |tensor: &Tensor| {
            let unit = |axis| if axis == 0 && tensor.dimensions.len() > 1 { tensor.stored_as.block.max(16) } else { 1 };
            let divides = |(axis, by): (usize, u64)| tensor.dimensions[axis].is_multiple_of(by * unit(axis));
            self.axes(original, tensor).is_some_and(|mut axes| axes.all(divides))
        };
        self.settings().all(divides_setting) && original.tensors.iter().all(divides_tensor)
    }

    pub fn rewrite_settings(self, header: &mut Header) {
        for (key, by) in self.settings() {
            if let Some(sizes) = header.setting(key) {
                let narrowed = Value::array(sizes.integers().map(|size| size / by));
                header.put_setting(key, Value { length: sizes.length.and(narrowed.length), ..narrowed });
            }
        }
    }

    pub fn resize(self, original: &Header, tensor: &mut Tensor) {
        for (axis, by) in self.axes(original, tensor).into_iter().flatten() {
            tensor.dimensions[axis] /= by;
        }
    }
}

/// A tensor's role without the ending of experts, and whether it is a weight or a bias.
fn stem_and_part(tensor: &Tensor) -> Option<(&str, &str)> {
    let (stem, part) = tensor.role().rsplit_once('.')?;
    Some((stem.trim_end_matches("_exps").trim_end_matches("_shexp"), part))
}

fn hidden_axis(tensor: &Tensor) -> Option<usize> {
    match stem_and_part(tensor)? {
        ("ffn_gate" | "ffn_up" | "ffn_gate_up" | "channel_mix_key", "weight") => Some(1),
        ("ffn_gate" | "ffn_up" | "ffn_gate_up", "bias") | ("ffn_down" | "channel_mix_value", "weight") => Some(0),
        _ => None,
    }
}

/// The axes that run over the width or over heads. Only the tensors of plain transformers are known.
fn width_axes(original: &Header, tensor: &Tensor) -> Option<&'static [usize]> {
    let sizes = ["attention.key_length", "attention.key_length_swa"].map(|key| original.number(key));
    let implied = original.number("embedding_length").checked_div(original.number("attention.head_count"));
    let head_sizes = if sizes[0] == 0 { [implied?; 2] } else { sizes };
    let one_head = head_sizes.map(u64::from).contains(&tensor.elements());
    Some(match stem_and_part(tensor)? {
        ("attn_q" | "attn_k" | "attn_v" | "attn_qkv" | "attn_output" | "attn_sinks", _) => &[0, 1],
        ("attn_q_norm" | "attn_k_norm", _) if tensor.dimensions.len() > 1 => &[1],
        ("attn_q_norm" | "attn_k_norm", _) if one_head => &[],
        ("rope_freqs" | "rope_factors_long" | "rope_factors_short" | "exp_probs_b" | "layer_output_scale", _) => &[],
        ("ffn_gate" | "ffn_up" | "ffn_gate_up" | "ffn_gate_inp" | "output", "bias") => &[],
        ("ffn_gate" | "ffn_up" | "ffn_gate_up" | "token_embd" | "output", "weight") => &[0],
        ("ffn_gate_inp", _) | ("ffn_down", "bias") => &[0],
        ("ffn_down", "weight") => &[1],
        (stem, _) if stem.contains("norm") => &[0],
        _ => return None,
    })
}
