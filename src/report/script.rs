//! repro.sh, which shows a finding with stock llama-perplexity, and what that tool can't show.

use minijinja::context;
use serde::Serialize;

use super::escape::shell;
use super::fault::{Fault, Symptom};
use super::subject::Subject;
use crate::case::{Kind, Knob, Knobs, Model, Relation, Run};
use crate::result::{Evidence, Finding, Variant};
use crate::store::{BIG_ENDIAN_PREFIX, RunFiles, file_names};
use crate::sys::host::Hardware;

/// The least KL that the tool's 16-bit log-probabilities tell from their own rounding, which reaches 5e-9.
const LEAST_KL: f64 = 5e-8;
/// Reading a row of a real vocabulary takes awk a tenth of a second.
const MAX_ROWS_OF_A_REAL_MODEL: usize = 256;

/// How far the stock tool shows a finding.
pub struct Stock<'a> {
    pub subject: Subject<'a>,
    /// Why it can't, where that is known without running it.
    pub obstacle: Option<String>,
    /// What repro.sh printed on the finding's own builds, and its exit code.
    pub output: Option<&'a str>,
    pub exit_code: Option<i32>,
}

impl<'a> Stock<'a> {
    pub fn new(subject: Subject<'a>, output: Option<&'a str>) -> Stock<'a> {
        let last_line = output.and_then(|output| output.trim_end().lines().next_back());
        Stock {
            obstacle: obstacle(subject.evidence),
            subject,
            output,
            exit_code: last_line.and_then(|line| line.rsplit_once("exit code ")?.1.parse().ok()),
        }
    }

    /// Each side's command for a recent llama-perplexity, as a reader would type it.
    pub fn commands(&self) -> [String; 2] {
        [0, 1].map(|index| {
            let (run, names) = self.run(index);
            let model = super::model_name(&run.model, names);
            if run.route.history.is_some() {
                return super::served::command(run, &model);
            }
            let files = ["llama-perplexity", "-m", &model, "-f", &names.text].map(String::from);
            let knobs = run.side.knobs.iter().filter(|(knob, _)| !knob.is_switch());
            let flags = knobs.flat_map(|(knob, value)| Knobs::words(knob, value)).chain(run.side.unknown.clone());
            let words = files.into_iter().chain(flags).map(|word| shell(&word));
            assignments(run).into_iter().chain(words).collect::<Vec<_>>().join(" ")
        })
    }

    pub(super) fn run(&self, index: usize) -> (&Run, &RunFiles) {
        let Subject { evidence, names, .. } = &self.subject;
        [(&evidence.case.a, &names.a), (&evidence.case.b, &names.b)][index]
    }
}

fn obstacle(evidence: &Evidence) -> Option<String> {
    let case = &evidence.case;
    let threshold = Fault::of(evidence).threshold;
    if case.b.route.history.is_some() {
        None
    } else if evidence.comparison.wrong_node().is_some() {
        Some("the fault is in one operation, and the logits need not give it away".into())
    } else if case.relation == Relation::Kernels && !evidence.comparison.a.is_faulty() {
        Some("side B computes one node at a time, and the tool can't".into())
    } else if let Some((name, run)) =
        [("B", &case.b), ("A", &case.a)].into_iter().find(|(_, run)| !run.route.is_plain())
    {
        let who = if case.a.route == case.b.route { "both sides do".into() } else { format!("side {name} does") };
        Some(format!("it has no way to feed a text as {who} ({})", run.route))
    } else if case.runs().any(|run| run.side.knobs.is(Knob::ParseSpecial, "on")) {
        Some("the text has special tokens, which the tool reads as plain text".into())
    } else if case.runs().any(|run| !run.side.knobs.is(Knob::Snapshots, "0")) {
        Some("it has no flag for the snapshots of a recurrent state".into())
    } else if case.runs().any(|run| !run.side.knobs.is(Knob::BatchCalls, "decode")) {
        Some("it has no flag that chooses the batch calls".into())
    } else if case.runs().any(|run| run.side.knobs.is_set(Knob::CpuVariant)) {
        Some("it always loads the best variant of the CPU backend".into())
    } else if case.runs().count() > 2 {
        Some("the fault needs earlier runs in the same process, and the tool makes only one".into())
    } else if threshold.is_some_and(|threshold| threshold.found < 2.0 * LEAST_KL) {
        Some("the difference is smaller than the rounding of the log-probabilities that it saves".into())
    } else {
        None
    }
}

#[derive(Serialize)]
struct ScriptSide {
    name: &'static str,
    variables: String,
    flags: String,
    /// Defaults that only newer builds have a flag for.
    defaults: String,
    text: String,
    /// The model's name beside the script, unless a twin has taken it.
    model: Option<String>,
    /// Where a user's model was.
    recorded: Option<String>,
    model_variable: &'static str,
}

pub fn render(finding: &Finding, stock: &Stock) -> String {
    let subject = &stock.subject;
    if subject.is_served() {
        return super::served::render(finding, subject);
    }
    let (case, fault) = (&subject.evidence.case, visible_fault(subject.evidence));
    let stand_in = subject.stand_in.as_ref().map(|(twin, file)| {
        let fault = visible_fault(twin);
        context! { file, spans => spans(twin, &fault), threshold => fault.threshold }
    });
    let twins: Vec<String> = Variant::ALL.iter().filter_map(|each| file_names(finding, *each).a.model).collect();
    let sides = [0, 1].map(|index| {
        let (run, names) = stock.run(index);
        let (flags, defaults) = spelled_out(run, fault.symptom);
        ScriptSide {
            name: ["a", "b"][index],
            variables: assignments(run).join(" "),
            flags: flags.iter().map(|word| array_item(word)).collect::<Vec<_>>().join(" "),
            defaults: defaults.join(" "),
            text: names.text.clone(),
            model: Some(super::model_name(&run.model, names))
                .filter(|name| names.model.is_some() || !twins.contains(name)),
            recorded: matches!(run.model, Model::File(_)).then(|| run.model.to_string()),
            model_variable: if run.model == case.a.model { "MODEL" } else { "MODEL_B" },
        }
    });
    let context = context! {
        sides,
        stand_in,
        stem => subject.stem,
        has_twin_files => subject.has_twin_files,
        spans => spans(subject.evidence, &fault),
        fault,
        switches => inherited_switches(),
        chunk => case.chunk_tokens(),
        scored => case.a.batching().scored_per_chunk(),
        same_text => case.a.text == case.b.text,
        two_builds => finding.two_builds,
        big_endian => finding.machines().any(Hardware::is_big_endian).then_some(BIG_ENDIAN_PREFIX),
        obstacle => stock.obstacle,
        // Having missed a steady fault on the faulty build, it can't vouch for any other.
        blind => stock.exit_code == Some(0) && !subject.evidence.rate.is_flaky(),
    };
    super::render("repro.sh", context)
}

pub(super) fn visible_fault(evidence: &Evidence) -> Fault {
    let mut fault = Fault::of(evidence);
    fault.threshold.iter_mut().for_each(|threshold| threshold.kl = threshold.kl.max(LEAST_KL));
    fault
}

/// The switches that a side must not inherit from the shell.
pub fn inherited_switches() -> Vec<&'static str> {
    let is_inherited = |knob: &&Knob| knob.is_switch() && !knob.presents_devices();
    Knob::ALL.iter().filter(is_inherited).map(|knob| knob.spelling()).collect()
}

pub(super) fn assignments(run: &Run) -> Vec<String> {
    run.side.environment().iter().map(|(name, value)| format!("{name}={}", shell(value))).collect()
}

/// In an array, shellcheck takes a bare comma or equals sign for a slip.
pub(super) fn array_item(word: &str) -> String {
    let quoted = shell(word);
    if quoted == word && word.contains([',', '=']) { format!("'{word}'") } else { quoted }
}

/// Every setting as flags, and apart from those the defaults that older builds have no flag for.
pub(super) fn spelled_out(run: &Run, symptom: Symptom) -> (Vec<String>, Vec<String>) {
    let knobs = &run.side.knobs;
    let knobs = knobs.clone().with(Knob::Threads, knobs.threads()).with(Knob::BatchThreads, knobs.batch_threads());
    let (mut flags, mut defaults) = (Vec::new(), Vec::new());
    for &knob in Knob::ALL.iter().filter(|knob| !knob.is_switch()) {
        let Some(value) = knobs.get(knob) else { continue };
        let is_default = knob.spec().default == Some(value);
        match knob {
            // The tool saves the tokens of the chunks that it scores, and no others.
            Knob::Chunks if symptom == Symptom::Tokens => {}
            // Older builds take one item a flag.
            Knob::OverrideKv => flags.extend(value.split(',').flat_map(|item| Knobs::words(knob, item))),
            Knob::CpuExpertLayers | Knob::Snapshots | Knob::BatchCalls if is_default => {}
            _ if is_default && matches!(knob.spec().kind, Kind::Toggle { .. }) => {
                defaults.extend(Knobs::words(knob, value));
            }
            _ => flags.extend(Knobs::words(knob, value)),
        }
    }
    flags.extend(run.side.unknown.clone());
    (flags, defaults)
}

/// The rows to compare, each stretch as `FIRST:COUNT`. None at all stands for every row.
pub(super) fn spans(evidence: &Evidence, fault: &Fault) -> Vec<String> {
    let Some(difference) = &evidence.comparison.difference else { return Vec::new() };
    let (case, kls) = (&evidence.case, &difference.kl_by_position);
    let batching = case.a.batching();
    let scored = batching.scored_per_chunk() as usize;
    if case.a.text != case.b.text {
        let compared = |kls: &[Option<f32>]| kls.iter().rposition(Option::is_some).map(|last| last + 1);
        let chunks = kls.chunks(scored).enumerate();
        return chunks.filter_map(|(chunk, kls)| Some(format!("{}:{}", chunk * scored, compared(kls)?))).collect();
    }
    let is_slow = fault.symptom == Symptom::Divergence
        && !matches!(case.a.model, Model::Generated(_))
        && difference.compared > MAX_ROWS_OF_A_REAL_MODEL;
    let around_worst = difference.worst.filter(|_| is_slow).map(|worst| {
        let row = (worst.chunk as usize - 1) * scored + (worst.position - batching.first_scored()) as usize;
        let first =
            row.saturating_sub(MAX_ROWS_OF_A_REAL_MODEL / 2).min(difference.compared - MAX_ROWS_OF_A_REAL_MODEL);
        format!("{first}:{MAX_ROWS_OF_A_REAL_MODEL}")
    });
    around_worst.into_iter().collect()
}
