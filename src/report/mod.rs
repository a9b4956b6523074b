//! From a finding to the files that a maintainer reads and runs. Nothing here does I/O.

mod backend_ops;
mod body;
mod calls;
pub mod campaign;
mod chart;
mod escape;
mod facts;
mod fault;
mod operation;
mod page;
mod powershell;
mod program;
mod script;
mod served;
mod settings;
mod subject;
#[cfg(test)]
mod tests;

use minijinja::{Environment, UndefinedBehavior};
use serde::Serialize;

use self::subject::{Reproducer, Subject};
use crate::case::{Model, quote};
use crate::result::Finding;
use crate::store::RunFiles;
use crate::target::Build;

/// The names and contents of a finding's reproducers and reports. `stock_output` is what repro.sh printed on the
/// finding's own builds, with a last line `exit code N`.
pub fn files(finding: &Finding, stock_output: Option<&str>) -> Vec<(String, Vec<u8>)> {
    let stock = script::Stock::new(Subject::lead(finding, Reproducer::Script), stock_output);
    let facts = facts::Facts::new(finding, &stock);
    let mut files = vec![
        ("repro.sh", script::render(finding, &stock)),
        ("issue.md", render(if facts.is_rounding() { "rounding.md" } else { "issue.md" }, escape::for_readers(&facts))),
        ("report.html", page::render(finding, &facts)),
    ];
    let has_program = !operation::is_the_fault(finding) && !stock.subject.is_served();
    let program = has_program.then(|| program::render(finding, &Subject::lead(finding, Reproducer::Program)));
    files.splice(1..1, program.map(|program| ("repro.c", program)));
    files.extend(finding.is_of_windows().then(|| ("repro.ps1", powershell::render(finding, &stock))));
    let twin_stock = Subject::twin(finding, Reproducer::Script).map(|twin| script::Stock::new(twin, None));
    files.extend(twin_stock.map(|stock| ("twin-repro.sh", script::render(finding, &stock))));
    let twin = Subject::twin(finding, Reproducer::Program).filter(|twin| !twin.is_served());
    files.extend(twin.map(|twin| ("twin-repro.c", program::render(finding, &twin))));
    files.extend(stock_output.map(|output| ("stock-output.txt", escape::readable(output.trim_end()) + "\n")));
    files
        .into_iter()
        .map(|(name, content)| (name.to_owned(), content.into_bytes()))
        .chain(operation::files(finding))
        .collect()
}

/// The command that replays the finding saved at `path`.
pub fn replay_command(finding: &Finding, path: &str) -> String {
    // cmd.exe knows no single quotes, and a path there needs none for its backslashes.
    let is_plain = |word: &str| cfg!(windows) && !quote(&word.replace('\\', "/")).contains('\'');
    replay_words(finding, path)
        .iter()
        .map(|word| if is_plain(word) { word.clone() } else { quote(word) })
        .collect::<Vec<_>>()
        .join(" ")
}

fn replay_words(finding: &Finding, path: &str) -> Vec<String> {
    let not_a_flag = |path: &str| if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    let [path, a, b] = &[path, &finding.builds[0].name, &finding.builds[1].name].map(not_a_flag);
    let mut words = vec!["pplfuzz", "replay", path];
    match finding.two_builds {
        true => words.extend(["--build-a", a, "--build-b", b]),
        false if a != Build::BUILTIN || finding.builds[0].machine.is_some() => words.extend(["--build", a]),
        false => {}
    }
    let runners = finding.builds.iter().zip(["--runner-a", "--runner-b"]).take(1 + usize::from(finding.two_builds));
    words.extend(runners.filter(|(build, _)| build.machine.is_some()).flat_map(|(_, flag)| [flag, "RUNNER"]));
    let runs = || finding.minimal.case.runs();
    let variables: std::collections::BTreeSet<_> = runs().flat_map(|run| run.side.variables.keys()).collect();
    words.extend(variables.into_iter().flat_map(|name| ["--allow-env", name]));
    words.into_iter().map(String::from).collect()
}

/// What the model of a run is called in the finding's folder, or else the last part of its path.
fn model_name(model: &Model, files: &RunFiles) -> String {
    match model {
        Model::File(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        _ => files.model.clone().unwrap_or_default(),
    }
}

macro_rules! templates {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("templates/", $name)))),*] };
}

fn render(name: &str, context: impl Serialize) -> String {
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.set_keep_trailing_newline(true);
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    escape::add_filters(&mut templates);
    templates.add_filter("powershell", powershell::literal);
    for (name, source) in templates!("repro.sh" "repro-server.sh" "repro.c" "repro-decode.c" "repro-verdict.c"
            "repro-embedding.c" "repro-lora.c" "repro.ps1" "operation.c" "issue.md"
            "rounding.md" "parts.md" "layout.html" "report.html" "index.html" "summary.md")
    {
        templates.add_template(name, source).expect("the embedded templates parse");
    }
    let rendered = templates.get_template(name).and_then(|template| template.render(context));
    // A finding is worth more than its report, so a slip in a template must not end the campaign.
    rendered.unwrap_or_else(|error| format!("pplfuzz could not write this file: {error}\n"))
}
