//! report.html: a finding's facts, with charts and its marked text.

use minijinja::{Value, context};
use serde::Serialize;

use super::chart::{Chart, about_token, is_above_noise, kl_by_token};
use super::escape::for_readers;
use super::facts::{Facts, cases};
use crate::result::{Evidence, Finding, Variant};

const MAX_TOKENS: usize = 6000;
const MAX_TEXT_BYTES: usize = 30_000;

/// A stretch of the text: one token that differs, or many that don't.
#[derive(Serialize)]
struct Stretch {
    text: String,
    mark: Option<&'static str>,
    title: Option<String>,
}

#[derive(Serialize)]
struct MarkedText {
    stretches: Vec<Stretch>,
    is_cut: bool,
}

pub fn render(finding: &Finding, facts: &Facts) -> String {
    let cases = cases(finding);
    let text = |(variant, _, evidence): &(Variant, _, &Evidence)| match variant {
        Variant::Minimal => Some(marked_text(evidence, &finding.pieces)),
        Variant::Original => Some(marked_text(evidence, &[])),
        _ => None,
    };
    let context = context! {
        by_position => cases.iter().map(|(.., evidence)| Chart::by_position(evidence)).collect::<Vec<_>>(),
        by_layer => finding.explanation.trace.as_ref().and_then(Chart::by_layer),
        texts => for_readers(cases.iter().map(text).collect::<Vec<_>>()),
        ..Value::from_serialize(for_readers(facts))
    };
    super::render("report.html", context)
}

fn marked_text(evidence: &Evidence, pieces: &[String]) -> MarkedText {
    let plain = |text: String| Stretch { text, mark: None, title: None };
    if pieces.is_empty() {
        let text = &evidence.case.a.text;
        let shown = text.between(0, MAX_TEXT_BYTES);
        return MarkedText {
            stretches: vec![plain(String::from_utf8_lossy(shown).into())],
            is_cut: shown.len() < text.len(),
        };
    }
    let kls = kl_by_token(evidence);
    let start = kls.iter().position(|kl| *kl > 0.0).map_or(0, |first| first.saturating_sub(MAX_TOKENS / 2));
    let mut stretches: Vec<Stretch> = Vec::new();
    for (token, piece) in pieces.iter().enumerate().skip(start).take(MAX_TOKENS) {
        match (kls.get(token).filter(|kl| **kl > 0.0), stretches.last_mut()) {
            (Some(&kl), _) => stretches.push(Stretch {
                text: piece.clone(),
                mark: Some(if is_above_noise(evidence, kl) { "above-noise" } else { "faint" }),
                title: Some(about_token(evidence, token, kl)),
            }),
            (None, Some(last)) if last.mark.is_none() => last.text.push_str(piece),
            (None, _) => stretches.push(plain(piece.clone())),
        }
    }
    MarkedText { stretches, is_cut: start > 0 || pieces.len() > MAX_TOKENS }
}
