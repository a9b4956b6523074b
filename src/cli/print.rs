//! Results in words, for the terminal.

use std::path::Path;

use serde::Serialize;

use crate::case::{Relation, Side};
use crate::report;
use crate::report::campaign::CampaignPage;
use crate::result::{Comparison, Evidence, Failure, SideResult, Site, Status, Verdict};
use crate::search::Totals;
use crate::sys::terminal::say;
use crate::triage::{Listed, UNSETTLED};

const SHOWN_CHUNKS: usize = 4;
const SHOWN_COUNTS: usize = 32;
const SHOWN_NOTES: usize = 8;
const SHOWN_FINDINGS: usize = 20;

pub fn json(value: &impl Serialize) {
    say!("{}", serde_json::to_string_pretty(value).unwrap_or_default());
}

/// One line, and llama.cpp's last lines below it.
pub fn failure(failure: &Failure) -> String {
    failure.log.iter().fold(format!("{failure}\n"), |text, line| format!("{text}    | {line}\n"))
}

/// The verdict, then its evidence, indented.
pub fn comparison(comparison: &Comparison) -> String {
    format!("{}\n{}", comparison.verdict, evidence(comparison))
}

pub fn evidence(comparison: &Comparison) -> String {
    let mut text = String::new();
    let mut row = |label: &str, value: String| text += &format!("  {label:<11}{}\n", value.trim_end());
    // Chunks before the first difference say nothing.
    let first = comparison.difference.as_ref().and_then(|difference| difference.first);
    let skipped = first.map_or(0, |first| first.chunk as usize - 1);
    row("A gave", side(&comparison.a, skipped));
    row("B gave", side(&comparison.b, skipped));
    if let Some(difference) = &comparison.difference {
        let (differing, compared) = (difference.differing, difference.compared);
        let first = first.map(|first| format!(", first at {first}; top-1 flips: {}", difference.top1_flips));
        row("positions", format!("{differing} of {compared} differ{}", first.unwrap_or_default()));
        if let Some(worst) = difference.worst {
            let (mean, median, most) = (difference.mean_kl, difference.median_kl, difference.worst_kl);
            let sample = (difference.measured < compared).then(|| format!(", over {} positions", difference.measured));
            row(
                "KL",
                format!(
                    "mean {mean:.1e}, median {median:.1e}, worst {most:.1e} at {worst}{}",
                    sample.unwrap_or_default()
                ),
            );
            row("logits", format!("differ by up to {:.2e}", difference.max_logit_difference));
        }
    }
    if let Some(noise) = &comparison.noise {
        let measured =
            noise.measured.map(|level| format!("harmless changes give {:.1e} and {:.1e}; ", level.median, level.worst));
        let (median, worst) = (noise.limit.median, noise.limit.worst);
        row(
            "noise",
            format!("{}`wrong` is above median {median:.1e} or worst {worst:.1e}", measured.unwrap_or_default()),
        );
    }
    for (label, side) in [("audit of A", &comparison.a), ("audit of B", &comparison.b)] {
        let right = side.audit.as_ref().map(|audit| format!("{} within rounding", counted(audit.checked, "node")));
        side.wrong_node().map(ToString::to_string).or(right).into_iter().for_each(|said| row(label, said));
    }
    if comparison.verdict == Verdict::Indistinguishable {
        row("remark", "the tool engine sees 16-bit log-probabilities, so the last bits may still differ".into());
    }
    comparison.remark.iter().for_each(|remark| row("remark", remark.clone()));
    text
}

fn side(side: &SideResult, skipped: usize) -> String {
    if let Some(failed) = &side.failure {
        return failure(failed);
    }
    let chunks = &side.summary.chunks;
    let shown = (1..).zip(chunks).skip(skipped).take(SHOWN_CHUNKS);
    let mut parts: Vec<String> =
        shown.map(|(number, chunk)| format!("[{number}]{}", chunk.perplexity.unwrap_or(f64::NAN))).collect();
    parts.extend((chunks.len() > parts.len()).then(|| format!("({} chunks)", chunks.len())));
    parts.extend(chunks.is_empty().then(|| format!("{} tokens", side.summary.tokens)));
    parts.extend(side.non_finite.map(|position| format!("NaN or infinity from {position}")));
    parts.join(" ")
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// All that a reader needs to decide what to do next, ending with the command for it.
pub fn finding(Listed { path, finding, .. }: &Listed) -> String {
    let Evidence { case, comparison, rate } = finding.own_evidence();
    let rows = |rows: Vec<(&str, Option<String>)>| -> String {
        rows.into_iter().filter_map(|(label, value)| Some(format!("  {label:<11}{}\n", value?))).collect()
    };
    let side = |side: &Side| Some(side.to_string());
    let relation = (case.relation != Relation::Given).then(|| format!("{}: {}; ", case.relation, case.relation.help()));
    let prelude = case.runs().count() as u64 - 2;
    let before = rows(vec![
        ("title", Some(finding.title())),
        ("model", Some(case.a.model.to_string())),
        ("model B", (case.b.model != case.a.model).then(|| case.b.model.to_string())),
        ("side A", side(&case.a.side)),
        ("side B", side(&case.b.side)),
        ("relation", Some(format!("{}expected {}", relation.unwrap_or_default(), case.expect))),
        ("route B", (!case.b.route.is_plain()).then(|| case.b.route.to_string())),
        ("prelude", (prelude > 0).then(|| format!("{} earlier in the same worker", counted(prelude, "run")))),
        // An earlier run's finding is known only in outline.
        ("text", (!case.a.text.is_empty()).then(|| format!("{:?}", case.a.text))),
    ]);
    let explanation = &finding.explanation;
    let cures: Vec<&str> = explanation
        .cures()
        .into_iter()
        .filter(|_| comparison.verdict != Verdict::Rounding)
        .map(|flip| flip.change.as_str())
        .collect();
    let trace = explanation.trace.as_ref().filter(|_| !matches!(finding.signature().site, Site::CacheCall(_)));
    let culprit = trace.and_then(|trace| trace.culprit.as_ref());
    let after = rows(vec![
        ("shows in", Some(format!("{} of {}", rate.hits, counted(rate.runs.into(), "run")))),
        ("edges", (!explanation.edges.is_empty()).then(|| explanation.edges.join("; "))),
        ("gone with", (!cures.is_empty()).then(|| cures.join(", "))),
        ("odd side", explanation.odd_one_out.clone()),
        ("tensor", culprit.map(|tensor| format!("{} ({}, on {})", tensor.name, tensor.operation, tensor.backend))),
        ("shrinking", (!finding.fully_shrunk).then(|| "unfinished; `pplfuzz shrink` goes on from here".into())),
        ("next", Some(report::replay_command(finding, &path.to_string_lossy()))),
    ]);
    let text = format!("{}: {}\n{before}{}{after}", comparison.verdict, path.display(), evidence(comparison));
    text.lines().map(|line| crate::store::printable(line) + "\n").collect()
}

pub fn finding_line(Listed { path, finding, status }: &Listed) -> String {
    let mut line =
        format!("{status:<6} {:<11}{}  {}", finding.minimal.comparison.verdict, path.display(), finding.title());
    if *status == Status::New && finding.explanation.odd_one_out.as_deref() == Some(UNSETTLED) {
        line += " (nothing says which build is right)";
    }
    if *status == Status::New && !finding.fully_shrunk {
        line += " (not fully shrunk)";
    }
    crate::store::printable(&line)
}

/// The first of the lines, and a count of the rest.
fn at_most(most: usize, mut lines: Vec<String>, indent: &str) -> Vec<String> {
    if lines.len() > most {
        let rest = lines.drain(most - 1..).count();
        lines.push(format!("{indent}and {rest} more, in the report"));
    }
    lines
}

/// Fits on one screen, and ends with what matters most.
pub fn summary(totals: &Totals, page: &CampaignPage, index: Option<&Path>) -> String {
    let CampaignPage { seed, seconds, .. } = page;
    let mut findings = counted(totals.findings.len() as u64, "finding");
    if totals.count(Status::New) < totals.findings.len() {
        let [new, known, fixed] = [Status::New, Status::Known, Status::Fixed].map(|status| totals.count(status));
        findings += &format!(" ({new} new, {known} known, {fixed} fixed)");
    }
    let mut lines =
        vec![format!("{} in {seconds:.1} s, {findings}, seed {seed}", counted(totals.comparisons, "comparison"))];
    for row in page.coverage.iter().filter(|row| !row.counts.is_empty()) {
        let (covered, missed): (Vec<_>, Vec<_>) = row.counts.iter().partition(|(_, count)| *count > 0);
        let counts = covered.iter().map(|(_, count)| *count);
        let covered = match (counts.clone().min(), counts.max()) {
            (Some(least), Some(most)) if covered.len() > SHOWN_COUNTS => {
                vec![format!("{}, with {least} to {most} comparisons each", covered.len())]
            }
            _ => covered.iter().map(|(name, count)| format!("{name} ({count})")).collect(),
        };
        let missed: Vec<&str> = missed.iter().map(|(name, _)| name.as_str()).collect();
        let missed = (!missed.is_empty()).then(|| format!("not covered: {}", missed.join(", ")));
        let parts: Vec<String> = (!covered.is_empty()).then(|| covered.join(", ")).into_iter().chain(missed).collect();
        lines.push(format!("  {:<14}{}", row.title, parts.join("; ")));
    }
    lines.extend(at_most(SHOWN_NOTES, page.notes.iter().map(|note| format!("  {note}")).collect(), "  "));
    lines.extend(page.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.extend(at_most(SHOWN_FINDINGS, totals.findings.iter().map(finding_line).collect(), ""));
    lines.extend(index.map(|index| format!("report: {}", index.display())));
    let worst = totals.findings.first().filter(|listed| listed.status == Status::New);
    lines.extend(worst.map(|it| format!("next: {}", report::replay_command(&it.finding, &it.path.to_string_lossy()))));
    lines.iter().map(|line| crate::store::printable(line)).collect::<Vec<_>>().join("\n")
}
