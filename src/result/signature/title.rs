//! A finding in one line, in the words that a maintainer would search for.

use super::{Condition, Role, Site};
use crate::case::Relation;
use crate::result::{FailureKind, Finding, Tensor, Verdict};

impl Finding {
    pub fn title(&self) -> String {
        let signature = self.signature();
        let verdict = self.minimal.comparison.verdict;
        let outcome = if verdict == Verdict::NonFinite { "NaN or infinity" } else { "wrong values" };
        let culprit = self.explanation.trace.as_ref().and_then(|trace| trace.culprit.as_ref());
        let (mut title, mut detail) = (String::new(), None);
        match &signature.site {
            Site::Failure(site) => {
                title += match site.kind {
                    _ if site.is_stack_overflow() => "Stack overflow",
                    FailureKind::Hang => "Hang",
                    FailureKind::Crash => "Crash",
                    _ => "Error",
                };
                title += &match site.frames.first().filter(|_| !site.is_stack_overflow()) {
                    Some(function) => format!(" in {function}"),
                    None => format!(" while {}", site.stage),
                };
                detail = site.message.clone();
            }
            Site::Unrefused(rule) => {
                return format!("Settings that should be refused are taken, and end in `{verdict}`: {rule}");
            }
            Site::CacheCall(call) => title = format!("{call} leads to {outcome}"),
            Site::Operation { name, .. } => {
                title = format!("{name} {} {outcome}", if name == Tensor::SEVERAL { "give" } else { "gives" });
                title.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
                let audited = self.minimal.comparison.wrong_node().map(|node| node.operands.clone());
                detail = audited.or(culprit.map(operands));
            }
            Site::Verdict(Verdict::Rounding) => title += "Last bits differ",
            Site::Verdict(Verdict::Tokens) => title += "One text is tokenized in two ways",
            Site::Verdict(Verdict::Wrong) => title = format!("Logits hold {outcome}"),
            Site::Verdict(_) => return "No fault was seen".into(),
        }
        let (mut after, mut with) = (Vec::new(), Vec::new());
        for condition in &signature.trigger {
            match condition {
                // Until others are known to pass, the architecture is only where it was found.
                Condition::Family(_) if !self.fully_shrunk => {}
                Condition::Family(name) | Condition::UsersModel(name) => title += &format!(" on {name}"),
                Condition::CacheCall(call) if signature.site != Site::CacheCall(call) => after.push(call.to_string()),
                Condition::CacheCall(_) => {}
                Condition::TwoBuilds => title += " between two builds",
                Condition::Contrast(change) if change.is_empty() && self.two_builds => {}
                _ if condition.role() == Role::Size
                    && matches!(signature.site, Site::Failure(_))
                    && detail.is_some() => {}
                _ => with.push(condition.to_string()),
            }
        }
        let relation = self.minimal.case.relation;
        if matches!(relation, Relation::Future | Relation::Neighbour) && verdict.is_bad_logits() {
            with.push(format!("a change of {relation} tokens"));
        }
        for (word, mut items) in [("after", after), ("with", with)] {
            if let Some(last) = items.pop() {
                title += &format!(" {word} {}{}{last}", items.join(", "), if items.is_empty() { "" } else { " and " });
            }
        }
        detail.into_iter().fold(title, |title, detail| format!("{title}: {detail}")).replace(char::is_control, " ")
    }
}

/// Such as `blk.0.attn_q.weight q4_0[64,32], f32[64,3]`.
fn operands(tensor: &Tensor) -> String {
    let mut described: Vec<String> = tensor.arguments.iter().map(ToString::to_string).collect();
    described.dedup();
    if described.is_empty() { tensor.name.clone() } else { described.join(", ") }
}
