//! repro.ps1, which does on Windows what repro.sh does elsewhere.

use minijinja::context;

use super::script::{Stock, inherited_switches, spans, spelled_out, visible_fault};
use crate::case::Model;
use crate::result::Finding;

/// PowerShell takes curly quotes for straight ones.
pub fn literal(text: &str) -> String {
    let doubled = |c: char| std::iter::repeat_n(c, if "'‘’‚‛".contains(c) { 2 } else { 1 });
    format!("'{}'", String::from_iter(text.chars().flat_map(doubled)))
}

pub fn render(finding: &Finding, stock: &Stock) -> String {
    let subject = &stock.subject;
    let (case, fault) = (&subject.evidence.case, visible_fault(subject.evidence));
    let sides = [0, 1].map(|index| {
        let (run, names) = stock.run(index);
        let (flags, mut defaults) = spelled_out(run, fault.symptom);
        defaults.extend(["--no-escape", "--no-warmup"].map(String::from));
        let is_users = matches!(run.model, Model::File(_));
        context! {
            name => ["a", "b"][index],
            text => names.text,
            model => if is_users { run.model.to_string() } else { super::model_name(&run.model, names) },
            parameter => if run.model == case.a.model { "Model" } else { "ModelB" },
            variables => run.side.environment(),
            flags,
            defaults,
        }
    });
    let served = subject.is_served().then(|| "the fault needs requests to llama-server".to_owned());
    let context = context! {
        sides,
        stem => subject.stem,
        spans => spans(subject.evidence, &fault),
        fault,
        switches => inherited_switches(),
        scored => case.a.batching().scored_per_chunk(),
        same_text => case.a.text == case.b.text,
        two_builds => finding.two_builds,
        obstacle => served.or(stock.obstacle.clone()),
    };
    // Without the mark, Windows PowerShell reads a script in the local code page.
    format!("\u{feff}{}", super::render("repro.ps1", context))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_literal_keeps_every_kind_of_quote_inside_it() {
        assert_eq!(super::literal("a'b’ $(c)"), "'a''b’’ $(c)'");
    }
}
