//! A finding in words and figures, for issue.md and report.html alike.

use std::collections::BTreeSet;

use serde::Serialize;

use super::escape::{grouped, shell};
use super::operation::{self, OperationFacts};
use super::script::Stock;
use super::subject::{Reproducer, Subject};
use crate::case::{Case, Expect, Model, Relation, Side};
use crate::result::{
    BuildInfo, Comparison, Evidence, Finding, Flip, Level, SideResult, Site, Tensor, Trace, Variant, Verdict,
};
use crate::store::{FileNames, file_names};
use crate::sys::host::Hardware;

const MAX_CHUNKS: usize = 16;

#[derive(Serialize)]
pub struct Facts<'a> {
    verdict: Verdict,
    title: String,
    signature: String,
    relation: String,
    fully_shrunk: bool,
    cases: Vec<CaseFacts>,
    builds: Vec<&'a BuildInfo>,
    system: String,
    backends: BTreeSet<&'a str>,
    hardware: Vec<String>,
    flips: Vec<FlipFacts<'a>>,
    edges: &'a [String],
    odd_one_out: &'a Option<String>,
    trace: Option<String>,
    operation: Option<OperationFacts>,
    stock: StockFacts<'a>,
    program_api: &'static str,
    program_commands: Vec<String>,
    without_the_model: Option<String>,
    twin_commands: Option<Vec<String>>,
    replay_command: String,
    origin: String,
}

#[derive(Serialize)]
struct CaseFacts {
    title: &'static str,
    verdict: Verdict,
    sides: Vec<SideFacts>,
    figures: Vec<(&'static str, String)>,
    chunks: Vec<ChunkFacts>,
    more_chunks: usize,
}

#[derive(Serialize)]
struct SideFacts {
    name: &'static str,
    build: Option<String>,
    /// Each knob or variable as typed, and whether the other side lacks it.
    settings: Vec<(String, bool)>,
    model: String,
    text: String,
    remarks: Vec<String>,
    trouble: Option<String>,
    log: Vec<String>,
    backtrace: Vec<String>,
}

#[derive(Serialize)]
struct ChunkFacts {
    number: usize,
    /// Each side's perplexity: the digits that both share, then the rest.
    values: [(String, String); 2],
    change: String,
}

#[derive(Serialize)]
struct FlipFacts<'a> {
    change: &'a str,
    sides: String,
    verdict: Verdict,
    outcome: &'static str,
    remark: &'a Option<String>,
}

#[derive(Serialize)]
struct StockFacts<'a> {
    summary: String,
    script: String,
    commands: Option<[String; 2]>,
    output: Option<&'a str>,
}

impl<'a> Facts<'a> {
    pub fn is_rounding(&self) -> bool {
        self.verdict == Verdict::Rounding
    }

    pub fn new(finding: &'a Finding, stock: &Stock<'a>) -> Facts<'a> {
        let Evidence { case, comparison, .. } = &finding.minimal;
        let builds: Vec<&BuildInfo> = finding.builds.iter().take(1 + usize::from(finding.two_builds)).collect();
        let devices = || builds.iter().flat_map(|build| &build.devices);
        let describe = |it: &Hardware| format!("{} ({}, {} hardware threads)", it.cpu, it.architecture, it.cores);
        let mut hardware = Vec::from_iter(finding.machines().map(describe));
        hardware.dedup();
        let mut systems = Vec::from_iter(finding.machines().map(|machine| match machine.system.as_str() {
            "linux" => "Linux",
            "macos" => "Mac",
            "windows" => "Windows",
            other => other,
        }));
        systems.dedup();
        let gpus = devices().filter(|device| device.is_gpu).map(|gpu| format!("{}: {}", gpu.name, gpu.description));
        hardware.extend(gpus.collect::<BTreeSet<_>>());
        let case_facts =
            |(variant, title, evidence)| CaseFacts::new(finding, title, evidence, &file_names(finding, variant));
        let (signature, program) = (finding.signature(), Subject::lead(finding, Reproducer::Program));
        // Any change moves last bits, so one that hides them cures nothing.
        let is_rounding = comparison.verdict == Verdict::Rounding;
        let is_one_operation = operation::is_the_fault(finding);
        let builds_to_name = if finding.two_builds { "BUILD_A BUILD_B" } else { "BUILD" };
        let (origin, explanation) = (&finding.origin, &finding.explanation);
        let replay = super::replay_words(finding, "finding.zip");
        Facts {
            verdict: comparison.verdict,
            title: finding.title(),
            signature: signature.to_string(),
            relation: relation(case),
            fully_shrunk: finding.fully_shrunk,
            cases: cases(finding).into_iter().map(case_facts).collect(),
            system: systems.join(", "),
            backends: devices().map(|device| form_name(&device.backend)).collect(),
            hardware,
            builds,
            flips: explanation.flips.iter().filter(|_| !is_rounding).map(FlipFacts::new).collect(),
            edges: &explanation.edges,
            odd_one_out: &explanation.odd_one_out,
            trace: trace(explanation.trace.as_ref(), &signature.site),
            stock: StockFacts {
                summary: stock_summary(stock),
                script: format!("bash repro.sh {builds_to_name}"),
                commands: stock.obstacle.is_none().then(|| stock.commands()),
                output: stock.output.filter(|_| stock.obstacle.is_none()),
            },
            operation: OperationFacts::of(finding),
            program_api: if is_one_operation { "ggml" } else { "llama.h" },
            program_commands: match is_one_operation {
                true => operation::commands(finding),
                false => super::program::commands(finding, &program),
            },
            without_the_model: without_the_model(&program).filter(|_| !is_one_operation),
            twin_commands: Subject::twin(finding, Reproducer::Program).map(|twin| {
                [vec![format!("bash twin-repro.sh {builds_to_name}")], super::program::commands(finding, &twin)]
                    .concat()
            }),
            replay_command: replay.iter().map(|word| shell(word)).collect::<Vec<_>>().join(" "),
            origin: format!(
                "pplfuzz {}, seed {}, comparison {}",
                origin.pplfuzz,
                origin.seed,
                grouped(origin.comparisons)
            ),
        }
    }
}

/// Each case with its heading, the one on the user's model first.
pub fn cases(finding: &Finding) -> Vec<(Variant, &'static str, &Evidence)> {
    let smallest = match &finding.original {
        None => "Smallest case",
        Some(_) if finding.has_smaller_twin_case() => "A smaller case, on a twin",
        Some(_) => "The same case on a twin",
    };
    let all = [
        (Variant::Original, "On the original model"),
        (Variant::StandIn, "The same case on a twin"),
        (Variant::Minimal, smallest),
        (Variant::Amplified, if finding.original.is_some() { "Amplified case, on a twin" } else { "Amplified case" }),
    ];
    all.into_iter().filter_map(|(variant, title)| Some((variant, title, variant.of(finding)?))).collect()
}

/// A backend's name in llama.cpp's issue form, which isn't always the one that it registers under.
fn form_name(backend: &str) -> &str {
    match backend {
        "ROCm" => "HIP",
        "MTL" => "Metal",
        "MUSA" => "Musa",
        "HTP" => "Hexagon",
        "OPENVINO" => "OpenVINO",
        _ if backend.starts_with("RPC") => "RPC",
        _ => backend,
    }
}

fn relation(case: &Case) -> String {
    let expected = if case.expect == Expect::Identical { "identical logits" } else { "logits equal but for rounding" };
    match case.relation {
        Relation::Given => format!("Two given sides. Expected: {expected}."),
        Relation::Kernels => format!("Relation kernels: {}. Expected: only rounding.", case.relation.help()),
        relation => format!("Relation {relation}: {}. Expected: {expected}.", relation.help()),
    }
}

/// Each variable, knob and unknown flag of a side, as typed.
fn settings(side: &Side) -> Vec<String> {
    let variables = side.variables.iter().map(|(name, value)| format!("{name}={}", shell(value)));
    let line = |words: &[String]| words.iter().map(|word| shell(word)).collect::<Vec<_>>().join(" ");
    let knobs = side.knobs.iter().map(|(knob, value)| line(&crate::case::Knobs::words(knob, value)));
    variables.chain(knobs).chain([line(&side.unknown)]).filter(|setting| !setting.is_empty()).collect()
}

impl CaseFacts {
    fn new(finding: &Finding, title: &'static str, evidence: &Evidence, names: &FileNames) -> CaseFacts {
        let Evidence { case, comparison, .. } = evidence;
        let sides =
            [("A", &case.a, &case.b, &comparison.a, &names.a), ("B", &case.b, &case.a, &comparison.b, &names.b)];
        let sides = sides.into_iter().zip(&finding.builds).map(|((name, run, other, result, files), build)| {
            let others = settings(&other.side);
            let mut remarks = Vec::from_iter((!run.route.is_plain()).then(|| format!("Fed: {}.", run.route)));
            remarks.extend(run.prelude.iter().zip(&files.prelude).map(|(earlier, files)| {
                format!("Earlier in the same process: {} with {}.", files.text, settings(&earlier.side).join(" "))
            }));
            SideFacts {
                name,
                build: finding.two_builds.then(|| build.name.clone()),
                settings: settings(&run.side).into_iter().map(|each| (each.clone(), !others.contains(&each))).collect(),
                model: match &run.model {
                    Model::File(_) => super::model_name(&run.model, files),
                    Model::Twin(_) => format!("{}: {}", super::model_name(&run.model, files), run.model),
                    Model::Generated(recipe) => {
                        format!("{}, random weights: {recipe}", super::model_name(&run.model, files))
                    }
                },
                text: files.text.clone(),
                remarks,
                trouble: trouble(result),
                log: result.failure.iter().flat_map(|failure| failure.log.clone()).collect(),
                backtrace: result.failure.iter().flat_map(|failure| failure.backtrace.clone()).collect(),
            }
        });
        let total = comparison.a.summary.chunks.len().max(comparison.b.summary.chunks.len());
        // Chunks before the first difference say nothing.
        let first = comparison.difference.as_ref().and_then(|difference| difference.first);
        let start = first.map_or(0, |first| first.chunk as usize - 1).min(total.saturating_sub(MAX_CHUNKS));
        let chunks: Vec<_> = (start..total).take(MAX_CHUNKS).map(|index| ChunkFacts::new(comparison, index)).collect();
        CaseFacts {
            title,
            verdict: comparison.verdict,
            sides: sides.collect(),
            figures: figures(evidence),
            more_chunks: total - chunks.len(),
            chunks,
        }
    }
}

fn trouble(result: &SideResult) -> Option<String> {
    let non_finite = result.non_finite.map(|position| format!("NaN or infinity from {position}"));
    result.failure.as_ref().map(ToString::to_string).or(non_finite).or(result.wrong_node().map(ToString::to_string))
}

fn size(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        0.1..1000.0 => format!("{value:.2}"),
        _ => format!("{value:.1e}"),
    }
}

fn figures(Evidence { case, comparison, rate }: &Evidence) -> Vec<(&'static str, String)> {
    let batching = case.a.batching();
    let count = |number: usize| grouped(number as u64);
    let level = |level: Level| format!("{} / {}", size(level.median), size(level.worst));
    let chunks = batching.chunks.filter(|chunks| *chunks > 1).map_or(String::new(), |chunks| format!("{chunks} × "));
    let mut figures = vec![
        ("Tokens", format!("{chunks}{}", grouped(batching.chunk.into()))),
        ("Shows in", format!("{} of {} fresh runs", rate.hits, rate.runs)),
    ];
    if comparison.verdict == Verdict::Tokens {
        let [a, b] = [&comparison.a, &comparison.b].map(|side| count(side.summary.tokens));
        figures.push(("Tokens in the text", format!("{a} against {b}")));
    }
    if let Some(difference) = &comparison.difference {
        figures.push((
            "Positions that differ",
            format!("{} of {}", count(difference.differing), count(difference.compared)),
        ));
        figures.extend(difference.first.map(|first| ("First difference", first.to_string())));
        figures.push(("Top-1 flips", count(difference.top1_flips)));
        if difference.worst.is_some() {
            figures.push(("Mean KL", size(difference.mean_kl)));
            figures.push(("KL (median / worst)", level(difference.level())));
            figures.push(("Largest logit difference", size(difference.max_logit_difference.into())));
        }
    }
    if let Some(noise) = &comparison.noise {
        figures.extend(noise.measured.map(|measured| ("KL of harmless changes", level(measured))));
        figures.push(("KL that rounding explains", level(noise.limit)));
    }
    figures.extend(comparison.remark.clone().map(|remark| ("Remark", remark)));
    figures
}

impl ChunkFacts {
    fn new(comparison: &Comparison, index: usize) -> ChunkFacts {
        let values =
            [&comparison.a, &comparison.b].map(|side| side.summary.chunks.get(index).map(|chunk| chunk.perplexity));
        let [a, b] = values.map(|value| match value {
            None => "none".into(),
            Some(None) => "not finite".into(),
            Some(Some(value)) if value < 1e12 => value.to_string(),
            Some(Some(value)) => format!("{value:e}"),
        });
        let shared = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
        let change = match values.map(Option::flatten) {
            [Some(a), Some(b)] if a == b => "same bits".into(),
            [Some(a), Some(b)] if (1e-4..10.0).contains(&(b / a - 1.0).abs()) => {
                format!("{:+.2}%", (b / a - 1.0) * 100.0)
            }
            [Some(a), Some(b)] => format!("{:+.1e}%", (b / a - 1.0) * 100.0),
            _ => String::new(),
        };
        let split = |text: String| (text[..shared].to_owned(), text[shared..].to_owned());
        ChunkFacts { number: index + 1, values: [split(a), split(b)], change }
    }
}

impl FlipFacts<'_> {
    fn new(flip: &Flip) -> FlipFacts<'_> {
        FlipFacts {
            change: &flip.change,
            sides: if flip.sides.len() == 1 { flip.sides.to_uppercase() } else { flip.sides.clone() },
            verdict: flip.verdict,
            remark: &flip.remark,
            outcome: flip.fault_stays.map_or("unknown", |stays| if stays { "stays" } else { "goes away" }),
        }
    }
}

fn trace(trace: Option<&Trace>, site: &Site) -> Option<String> {
    if let Site::CacheCall(call) = site {
        return Some(format!(
            "The logits go wrong after {call}. The operations that then read the cache are not to blame."
        ));
    }
    let trace = trace?;
    let found = match &trace.culprit {
        _ if trace.vanished => {
            "The fault goes away under the evaluation callback, which forces synchronisation and stops fusion.".into()
        }
        None => return Some(trace.remark.clone().unwrap_or("Tracing names no tensor.".into())),
        Some(tensor) => culprit(tensor),
    };
    Some(trace.remark.iter().fold(found, |found, remark| format!("{found} {remark}")))
}

fn culprit(tensor: &Tensor) -> String {
    let arguments: Vec<String> = tensor.arguments.iter().map(ToString::to_string).collect();
    format!(
        "The first tensor that differs beyond its inputs is {}{}: {}, {} {:?} on {}, with a relative difference of {}.{}",
        tensor.name,
        tensor.layer.map_or(String::new(), |layer| format!(" in layer {layer}")),
        tensor.operation,
        tensor.element_type,
        tensor.shape,
        tensor.backend,
        size(tensor.relative_difference),
        if arguments.is_empty() { String::new() } else { format!(" Its arguments: {}.", arguments.join(", ")) },
    )
}

/// What the reproducers do on a machine that lacks the user's model.
fn without_the_model(subject: &Subject) -> Option<String> {
    match &subject.stand_in {
        Some((_, file)) => Some(format!(
            "Without the original model, the reproducers say so and use {file}: a twin with random weights, which \
             shows the fault with the same text and flags."
        )),
        None => subject.has_twin_files.then(|| {
            "Without the original model, repro.sh says so and runs twin-repro.sh: no twin is known to show the fault \
             with this text and these flags."
                .into()
        }),
    }
}

fn stock_summary(stock: &Stock) -> String {
    let case = if stock.subject.variant == Variant::Amplified { " on the amplified case" } else { "" };
    match (&stock.obstacle, stock.exit_code) {
        (_, Some(1)) if stock.subject.is_served() => format!("Stock llama-server shows this fault{case}."),
        _ if stock.subject.is_served() => {
            "repro.sh sends these requests to stock llama-server; it has not shown the fault yet.".into()
        }
        (Some(obstacle), _) => format!("Stock llama-perplexity cannot show this fault: {obstacle}. Use repro.c."),
        (None, Some(1)) => format!("Stock llama-perplexity shows this fault{case}."),
        (None, Some(0)) => format!("Stock llama-perplexity was run{case}, and did not show this fault. Use repro.c."),
        (None, _) if stock.output.is_some() => {
            format!("Stock llama-perplexity was run{case}, and could not tell; its output says why. Use repro.c.")
        }
        (None, _) => "Stock llama-perplexity has not been run on this finding.".into(),
    }
}
