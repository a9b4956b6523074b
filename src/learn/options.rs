//! The tensors that an architecture can do without, or take in another form. Each selects other code.

use std::collections::{BTreeMap, BTreeSet};

use super::fit::Formulas;
use crate::model::{Tensor, Variation};

/// No model is without these, so no time is spent on asking.
const ALWAYS_THERE: [&str; 13] = [
    "token_embd",
    "output_norm",
    "attn_norm",
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_qkv",
    "attn_output",
    "ffn_up",
    "ffn_down",
    "ffn_up_exps",
    "ffn_down_exps",
    "ffn_gate_inp",
];
/// The option, the tensors, and the one that holds all of their rows.
const FUSED: [(&str, &[&str], &str); 2] = [
    ("fused_qkv", &["attn_q", "attn_k", "attn_v"], "attn_qkv"),
    ("fused_experts", &["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps"),
];

fn stem_and_part(name: &str) -> (&str, &str) {
    let role = Tensor::role_of(name);
    role.rsplit_once('.').unwrap_or((role, "weight"))
}

/// Some quantized models have a factor beside each matrix, and the loader offers them all to any architecture.
pub fn is_scale(name: &str) -> bool {
    matches!(stem_and_part(name).1, "scale" | "input_scale")
}

fn is_rope_factors(name: &str) -> bool {
    stem_and_part(name).0.starts_with("rope_f")
}

/// The option that leaves this tensor out, with others of its kind.
fn omission(name: &str) -> Option<String> {
    let (stem, part) = stem_and_part(name);
    let kind = match stem {
        _ if stem.ends_with("_shexp") => "shared_expert",
        "attn_q_norm" | "attn_k_norm" => "head_norms",
        _ if is_rope_factors(name) => "rope_factors",
        _ if part == "bias" && stem.contains("norm") => "norm_biases",
        _ if part == "bias" && stem.starts_with("attn_") => "attention_biases",
        _ if part == "bias" && stem.starts_with("ffn_") => "feed_forward_biases",
        _ if part == "bias" => return Some(format!("no_{stem}_bias")),
        _ if ALWAYS_THERE.contains(&stem) => return None,
        _ => stem,
    };
    Some(format!("no_{kind}"))
}

fn fused(tensors: &Formulas, parts: &[&str], whole: &str) -> Option<Variation> {
    let mut variation = Variation::default();
    for name in tensors.keys().filter(|name| stem_and_part(name).0 == parts[0] && !is_scale(name)) {
        let names = Vec::from_iter(parts.iter().map(|part| name.replace(parts[0], part)));
        let all: Vec<Vec<&str>> =
            names.iter().map(|it| Some(tensors.get(it)?.split(',').collect())).collect::<Option<_>>()?;
        // A bias has one value for each row.
        let rows = usize::from(stem_and_part(name).1 == "weight");
        let sum = all.iter().map(|axes| axes.get(rows).copied()).collect::<Option<Vec<_>>>()?.join("+");
        let axes = [&all[0][..rows], &[&sum], &all[0][rows + 1..]].concat().join(",");
        variation.adds.insert(name.replace(parts[0], whole), axes);
        variation.removes.extend(names.iter().map(|name| Tensor::role_of(name).to_owned()));
    }
    // The loader looks for no scale of a matrix that isn't there.
    variation.removes.extend(parts.iter().map(|part| format!("{part}.scale")));
    Some(variation).filter(|variation| !variation.adds.is_empty())
}

/// RoPE's factors, where there are any, are one for each rotated pair.
pub fn partial_rotation(settings: BTreeMap<String, String>, tensors: &Formulas) -> (String, Variation) {
    let factors = tensors.iter().filter(|(name, _)| is_rope_factors(name));
    let adds = factors.map(|(name, length)| (name.clone(), format!("{length}/2"))).collect();
    ("partial_rotation".into(), Variation { settings, adds, ..Variation::default() })
}

/// Whether each is really an option, only a run can tell. `scales` are those that the model isn't given.
pub fn candidates(tensors: &Formulas, scales: &Formulas) -> BTreeMap<String, Variation> {
    let fusions =
        FUSED.iter().filter_map(|(option, parts, whole)| Some((option.to_string(), fused(tensors, parts, whole)?)));
    let mut options = BTreeMap::from_iter(fusions);
    let adds = Formulas::from_iter(scales.clone().into_iter().filter(|(name, _)| name.ends_with(".scale")));
    options.extend((!adds.is_empty()).then(|| ("scales".into(), Variation { adds, ..Variation::default() })));

    let added = options.values().flat_map(|variation| variation.adds.keys());
    let roles = BTreeSet::from_iter(tensors.keys().chain(added).map(|name| Tensor::role_of(name).to_owned()));
    for name in tensors.keys().filter(|name| !is_scale(name)) {
        let Some(option) = omission(name) else { continue };
        // A weight takes its bias and its scale along.
        let (stem, part) = stem_and_part(name);
        let goes = |role: &&String| {
            omission(role).as_ref() == Some(&option) || (part == "weight" && stem_and_part(role).0 == stem)
        };
        let removes = Vec::from_iter(roles.iter().filter(goes).cloned());
        options.entry(option).or_default().removes.extend(removes);
    }
    options
}
