//! repro.c, which shows any finding through public llama.h alone.

use minijinja::context;

use super::body::{Body, text_name};
use super::calls::Needs;
use super::escape::c_string;
use super::fault::{Fault, Symptom};
use super::script::inherited_switches;
use super::settings::literal;
use super::subject::Subject;
use crate::case::{Case, Knob, Model, Relation, Run};
use crate::result::{Finding, Stage};
use crate::store::{FileNames, RunFiles, around_home};

/// Longer texts go to the end of the file, out of the reader's way.
const MAX_LEADING_TEXT: usize = 88;

/// The commands that compile and run it.
pub fn commands(finding: &Finding, subject: &Subject) -> Vec<String> {
    if subject.is_served() {
        return Vec::new();
    }
    let name = |(_, files): &(&Model, &RunFiles)| files.model.clone().unwrap_or("MODEL.gguf".into());
    let models = models(&subject.evidence.case, &subject.names).iter().map(name).collect::<Vec<_>>().join(" ");
    let compile = |output: &str, prefix: &str| {
        let folders = format!("-I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib");
        format!("cc {}.c -o {output} {folders} -lllama -lggml -lggml-base -ldl", subject.stem)
    };
    match finding.two_builds {
        true => vec![compile("repro-a", "DIR_A"), compile("repro-b", "DIR_B"), format!("./repro-a {models} ./repro-b")],
        false => vec![compile("repro", "PREFIX"), format!("./repro {models}")],
    }
}

pub fn render(finding: &Finding, subject: &Subject) -> String {
    let case = &subject.evidence.case;
    let fault = Fault::of(subject.evidence);
    let has_prelude = case.runs().count() > 2;
    let stops_early = fault.symptom == Symptom::Tokens || matches!(fault.stage, Some(Stage::Load | Stage::Tokenize));
    let refused_if = |is_the_fault| if is_the_fault { "REFUSED" } else { "CANNOT_TELL" };
    let body = Body {
        case,
        models: models(case, &subject.names).into_iter().map(|(model, _)| model).collect(),
        texts: distinct(case.runs().map(|run| &run.text), |text| *text),
        needs: Needs::of(case),
        decodes: has_prelude || !stops_early,
        keeps_logits: !matches!(fault.symptom, Symptom::Failure | Symptom::Tokens),
        unloadable: refused_if(fault.stage == Some(Stage::Load)),
        refused: refused_if(fault.symptom == Symptom::Failure),
    };
    let lines = body.lines();
    let variables = [&case.a, &case.b]
        .map(|run| run.side.environment().iter().map(|(name, value)| set_variable(name, value)).collect::<Vec<_>>());
    // Libraries read variables as they load, and a stack gets its limit as a program starts.
    let execs =
        finding.two_builds || variables.iter().any(|set| !set.is_empty()) || fault.stage == Some(Stage::Tokenize);
    let is_changed = |knob: &&Knob| case.runs().any(|run| run.side.knobs.get(**knob) != knob.spec().default);
    let texts = body.texts.iter().enumerate().map(|(index, text)| {
        let literal = c_string(text);
        context! { name => text_name(index), length => text.len(), leads => literal.len() <= MAX_LEADING_TEXT, literal }
    });
    let overrides = [&case.a, &case.b].map(|run| run.side.knobs.get(Knob::OverrideKv));
    let context = context! {
        stand_in => subject.stand_in.as_ref().map(|(twin, file)| context! { file, threshold => Fault::of(twin).threshold }),
        has_twin_files => subject.has_twin_files,
        commands => commands(finding, subject),
        apart => execs || has_prelude || fault.symptom == Symptom::Failure,
        execs,
        variables,
        has_prelude,
        observes => body.decodes && case.relation == Relation::Kernels,
        needs => body.needs,
        decodes => body.decodes,
        keeps_logits => body.keeps_logits,
        refused => body.refused,
        frees => lines.iter().any(|line| line.trim_start().starts_with("release(")),
        sides_are_alike => !lines.iter().any(|line| line.starts_with("if (side ==")),
        lines,
        knobs => Knob::ALL.iter().filter(is_changed).collect::<Vec<_>>(),
        texts => texts.collect::<Vec<_>>(),
        // A space can become three tokens, and special ones are added.
        max_tokens => body.texts.iter().map(|text| 4 * text.len() + 16).max(),
        models => body.models.len(),
        switches => inherited_switches().into_iter().filter(|name| sets(case.runs(), name)).collect::<Vec<_>>(),
        largest_batch => case.runs().map(|run| run.batching().batch).max(),
        chunk => case.chunk_tokens(),
        same_text => case.a.text == case.b.text,
        two_tokenizers => execs || case.a.model != case.b.model || overrides[0] != overrides[1],
        two_chunk_counts => case.a.text != case.b.text || case.a.batching().chunks != case.b.batching().chunks,
        two_builds => finding.two_builds,
        unknown_flag => case.runs().find_map(|run| run.side.unknown.first()).map(|flag| c_string(flag.as_bytes())),
        stem => subject.stem,
        fault,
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

pub fn set_variable(name: &str, value: &str) -> String {
    match &around_home(&value.replace('\0', ""))[..] {
        [value] => format!("setenv({}, {}, 1);", literal(name), literal(value)),
        pieces => {
            let format = pieces.iter().map(|piece| piece.replace('%', "%%")).collect::<Vec<_>>().join("%1$s");
            let print = format!("snprintf(value, sizeof value, {}, getenv(\"HOME\"));", literal(&format));
            format!("{{ char value[4096]; {print} setenv({}, value, 1); }}", literal(name))
        }
    }
}
