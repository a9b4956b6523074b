//! repro.sh for a history of requests, which shows it with the stock llama-server and curl.

use minijinja::context;

use super::escape::shell;
use super::fault::Fault;
use super::script::{array_item, assignments, inherited_switches, spelled_out};
use super::subject::Subject;
use crate::case::{Batching, Completion, Knobs, Model, Request, Run, Side};
use crate::result::Finding;

/// The side as the server gets it, with its `-np`.
fn served(run: &Run) -> (Side, [String; 2]) {
    let history = run.route.history.clone().unwrap_or_else(|| crate::case::History::alone(run.batching()));
    (run.served_side(&history), ["-np".into(), history.slots.to_string()])
}

/// A side's command for a recent llama-server, as a reader would type it.
pub fn command(run: &Run, model: &str) -> String {
    let (side, slots) = served(run);
    let flags =
        side.knobs.iter().filter(|(knob, _)| !knob.is_switch()).flat_map(|(knob, value)| Knobs::words(knob, value));
    let words = ["llama-server".into(), "-m".into(), model.into()].into_iter().chain(slots).chain(flags);
    assignments(run).into_iter().chain(words.map(|word: String| shell(&word))).collect::<Vec<_>>().join(" ")
}

/// The arguments of the script's `ask` and `cancel`.
fn arguments(completion: &Completion, batching: Batching, is_scored: bool) -> String {
    let prompts = completion.prompts.iter().map(|it| format!("$(prompt {} {} {})", it.text, it.draft, it.resumed));
    let prompts = Vec::from_iter(prompts).join(",");
    let prompts = if completion.prompts.len() > 1 { format!("[{prompts}]") } else { prompts };
    let options = [
        ("n_cmpl", Some(completion.completions).filter(|it| *it > 1)),
        ("n_cache_reuse", Some(completion.reuse).filter(|it| *it > 0)),
        ("id_slot", completion.slot),
    ];
    let options: String =
        options.into_iter().filter_map(|(name, value)| Some(format!(",\"{name}\":{}", value?))).collect();
    let rows = completion.rows(batching);
    let names = rows.iter().map(|row| row.map_or("-".into(), |position| position.to_string()));
    let rows =
        if is_scored && rows.iter().any(Option::is_some) { Vec::from_iter(names).join(" ") } else { String::new() };
    format!("\"{prompts}\" {} {} '{options}' '{rows}'", completion.prompts[0].end(), completion.predict)
}

pub fn render(finding: &Finding, subject: &Subject) -> String {
    let (case, fault) = (&subject.evidence.case, Fault::of(subject.evidence));
    let sides = [("a", &case.a, &subject.names.a), ("b", &case.b, &subject.names.b)].map(|(name, run, files)| {
        let (side, slots) = served(run);
        let (flags, defaults) = spelled_out(&Run { side, ..run.clone() }, fault.symptom);
        let requests = run.route.history.iter().flat_map(|history| &history.requests).map(|request| {
            let call = match request {
                Request::Complete(completion) => format!("ask {}", arguments(completion, run.batching(), true)),
                Request::Cancel(completion) => format!("cancel {}", arguments(completion, run.batching(), false)),
                Request::Save { slot } | Request::Restore { slot } | Request::Erase { slot } => {
                    format!("on_slot {slot} {}", request.action())
                }
            };
            context! { call, meaning => request.to_string() }
        });
        context! {
            name,
            variables => assignments(run).join(" "),
            flags => Vec::from_iter(slots.iter().chain(&flags).map(|word| array_item(word))).join(" "),
            defaults => defaults.join(" "),
            model => super::model_name(&run.model, files),
            recorded => matches!(run.model, Model::File(_)).then(|| run.model.to_string()),
            requests => Vec::from_iter(requests),
        }
    });
    let text = serde_json::json!({
        "content": String::from_utf8_lossy(&case.a.text),
        "add_special": true,
        "parse_special": case.a.side.knobs.is(crate::case::Knob::ParseSpecial, "on"),
    });
    let context = context! {
        sides,
        fault,
        text => text.to_string(),
        chunk => case.chunk_tokens(),
        stem => subject.stem,
        stand_in => subject.stand_in.as_ref().map(|(_, file)| file),
        has_twin_files => subject.has_twin_files,
        two_builds => finding.two_builds,
        switches => inherited_switches(),
    };
    super::render("repro-server.sh", context)
}
