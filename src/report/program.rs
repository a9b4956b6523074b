//! repro.c, which shows any finding through public llama.h alone.

use minijinja::context;
use serde::Serialize;

use super::calls;
use super::escape::c_string;
use super::fault::{Fault, Symptom};
use super::script::inherited_switches;
use super::settings::{context_settings, literal, model_settings};
use crate::case::{Batching, Case, Expect, Knob, Model, Run, Text};
use crate::result::{Evidence, Finding, Stage, Variant};
use crate::store::{FileNames, RunFiles, around_home, file_names};

/// One run, as statements.
#[derive(Serialize)]
struct ProgramRun {
    model: usize,
    text: usize,
    /// `None` where it goes on with the previous run's.
    model_settings: Option<Vec<String>>,
    context_settings: Option<Vec<String>>,
    batching: Batching,
    /// The chunks that one pass of `statements` decodes.
    together: u32,
    statements: Vec<String>,
    about_route: String,
}

#[derive(Serialize)]
struct ProgramSide {
    name: &'static str,
    variables: Vec<String>,
    steps: Vec<ProgramRun>,
}

/// The amplified case where a threshold must be cleared, and otherwise the smallest.
fn evidence(finding: &Finding) -> (&Evidence, Variant) {
    match &finding.amplified {
        Some(amplified) if amplified.case.expect == Expect::Close => (amplified, Variant::Amplified),
        _ => (&finding.minimal, Variant::Minimal),
    }
}

/// The command that compiles it.
fn compile_command(output: &str, prefix: &str) -> String {
    format!(
        "cc repro.c -o {output} -I {prefix}/include -L {prefix}/lib -Wl,-rpath,{prefix}/lib -lllama -lggml -lggml-base -ldl"
    )
}

/// The commands that compile and run it.
pub fn commands(finding: &Finding) -> Vec<String> {
    let (evidence, variant) = evidence(finding);
    let names = file_names(finding, variant);
    let name = |(_, files): &(&Model, &RunFiles)| files.model.clone().unwrap_or("MODEL.gguf".into());
    let models = models(&evidence.case, &names).iter().map(name).collect::<Vec<_>>().join(" ");
    match finding.two_builds {
        true => vec![
            compile_command("repro-a", "PREFIX_A"),
            compile_command("repro-b", "PREFIX_B"),
            format!("./repro-a {models} ./repro-b"),
        ],
        false => vec![compile_command("repro", "PREFIX"), format!("./repro {models}")],
    }
}

pub fn render(finding: &Finding) -> String {
    let (evidence, variant) = evidence(finding);
    let case = &evidence.case;
    let fault = Fault::of(evidence);
    let names = file_names(finding, variant);
    let models: Vec<&Model> = models(case, &names).into_iter().map(|(model, _)| model).collect();
    let texts: Vec<&Text> = distinct(case.runs().map(|run| &run.text), |text| *text);
    let sides = [("a", &case.a), ("b", &case.b)].map(|(name, run)| ProgramSide {
        name,
        variables: run.side.environment().iter().map(|(name, value)| set_variable(name, value)).collect(),
        steps: runs(run, &models, &texts),
    });
    let steps = || sides.iter().flat_map(|side| &side.steps);
    let uses = |name: &&str| steps().flat_map(|step| &step.statements).any(|line| line.contains(name));
    let has_prelude = steps().count() > 2;
    let stops_early = fault.symptom == Symptom::Tokens || matches!(fault.stage, Some(Stage::Load | Stage::Tokenize));
    let is_changed = |knob: &&Knob| case.runs().any(|run| run.side.knobs.get(**knob) != knob.spec().default);
    let context = context! {
        sides,
        fault,
        has_prelude,
        commands => commands(finding),
        decodes => has_prelude || !stops_early,
        frees => sides.iter().any(|side| side.steps.iter().skip(1).any(|step| step.context_settings.is_some())),
        helpers => ["feed", "decoy", "repeated", "late", "remove_from", "state"].into_iter().filter(uses).collect::<Vec<_>>(),
        knobs => Knob::ALL.iter().filter(is_changed).collect::<Vec<_>>(),
        texts => texts.iter().map(|text| context! { length => text.len(), literal => c_string(text) }).collect::<Vec<_>>(),
        models => models.len(),
        switches => inherited_switches().into_iter().filter(|name| sets(case.runs(), name)).collect::<Vec<_>>(),
        largest_batch => steps().map(|step| step.batching.batch).max(),
        chunk => case.chunk_tokens(),
        same_text => case.a.text == case.b.text,
        two_builds => finding.two_builds,
        unknown_flag => case.runs().find_map(|run| run.side.unknown.first()).map(|flag| c_string(flag.as_bytes())),
    };
    super::render("repro.c", context)
}

fn sets<'a>(mut runs: impl Iterator<Item = &'a Run>, variable: &str) -> bool {
    runs.any(|run| run.side.environment().contains_key(variable))
}

/// The program's arguments: side A's model, then any others.
fn models<'a>(case: &'a Case, names: &'a FileNames) -> Vec<(&'a Model, &'a RunFiles)> {
    let sides = [(&case.a, &names.a), (&case.b, &names.b)];
    let preludes = sides.into_iter().flat_map(|(run, files)| run.prelude.iter().zip(&files.prelude));
    distinct(sides.into_iter().chain(preludes).map(|(run, files)| (&run.model, files)), |(model, _)| *model)
}

fn distinct<T, K: PartialEq>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<T> {
    items.fold(Vec::new(), |mut seen, item| {
        seen.extend(Some(item).filter(|item| seen.iter().all(|other| key(other) != key(item))));
        seen
    })
}

/// A worker keeps its model and its context for as long as their settings stay the same.
fn runs(last: &Run, models: &[&Model], texts: &[&Text]) -> Vec<ProgramRun> {
    let (mut loaded, mut open) = (None, None);
    // Runs with other variables went to another process.
    let runs = last.in_order().filter(|run| run.side.environment() == last.side.environment());
    let step = |run: &Run| {
        let model =
            (models.iter().position(|model| **model == run.model).unwrap_or(0), model_settings(&run.side.knobs));
        let context = context_settings(run);
        let loads = loaded.replace(model.clone()).as_ref() != Some(&model);
        let opens = open.replace(context.clone()).as_ref() != Some(&context) || loads;
        ProgramRun {
            model: model.0,
            text: texts.iter().position(|text| **text == run.text).unwrap_or(0),
            model_settings: loads.then_some(model.1),
            context_settings: opens.then_some(context),
            batching: run.batching(),
            together: if run.route.is_plain() { run.batching().sequences } else { 1 },
            statements: calls::statements(run),
            about_route: run.route.to_string(),
        }
    };
    runs.map(step).collect()
}

fn set_variable(name: &str, value: &str) -> String {
    match &around_home(&value.replace('\0', ""))[..] {
        [value] => format!("setenv({}, {}, 1);", literal(name), literal(value)),
        pieces => {
            let format = pieces.iter().map(|piece| piece.replace('%', "%%")).collect::<Vec<_>>().join("%1$s");
            let print = format!("snprintf(value, sizeof value, {}, getenv(\"HOME\"));", literal(&format));
            format!("{{ char value[4096]; {print} setenv({}, value, 1); }}", literal(name))
        }
    }
}
