//! What exact arithmetic says of each side, and the operation that it finds wrong.

use crate::compare::{Harness, Which};
use crate::error::Result;
use crate::result::{Evidence, Operation, Verdict};

/// The wrong node of a case that has one.
pub fn operation(harness: &mut Harness, Evidence { case, comparison, .. }: &Evidence) -> Result<Option<Operation>> {
    let Some(node) = comparison.wrong_node() else { return Ok(None) };
    let (which, run) = if comparison.a.wrong_node().is_some() { (Which::A, &case.a) } else { (Which::B, &case.b) };
    Ok(harness.export(which, run)?.filter(|operation| operation.node.op == node.op))
}

/// For logits that differ: a sentence on which side is wrong, and its node.
pub fn wrong_side(harness: &mut Harness, evidence: &Evidence) -> Result<(Option<String>, Option<Operation>)> {
    if !evidence.comparison.verdict.is_bad_logits() {
        return Ok((None, None));
    }
    let mut audited = evidence.clone();
    harness.audit_sides(&evidence.case, &mut audited.comparison)?;
    let comparison = &audited.comparison;
    let sentence = match [&comparison.a, &comparison.b].map(|side| side.audit.as_ref().map(|_| side.wrong_node())) {
        [Some(Some(a)), Some(Some(b))] => format!("By an audit, both sides are wrong. On A, {a}. On B, {b}."),
        [Some(Some(node)), _] => format!("By an audit, side A is wrong: {node}."),
        [_, Some(Some(node))] => format!("By an audit, side B is wrong: {node}."),
        [Some(None), Some(None)] if comparison.verdict == Verdict::Wrong => {
            "An audit finds each operation right on both sides, given its inputs.".into()
        }
        _ => return Ok((None, None)),
    };
    Ok((Some(sentence), operation(harness, &audited)?))
}
