//! Which file of a finding holds each text and model.

use crate::case::{Case, Model, Run, Text};
use crate::result::{Finding, Variant};

/// Before the name of a model's big-endian copy, which no record names.
pub const BIG_ENDIAN_PREFIX: &str = "big-endian-";

/// Shaped like a case. Runs with equal texts or models share a file, across variants too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileNames {
    pub a: RunFiles,
    pub b: RunFiles,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunFiles {
    pub text: String,
    /// `None` for a user's model, which stays where it is.
    pub model: Option<String>,
    pub prelude: Vec<RunFiles>,
}

/// A variant that the finding lacks has the names of the minimal one.
pub fn file_names(finding: &Finding, variant: Variant) -> FileNames {
    let mut all = Namer::default().finding(finding);
    let wanted = if variant.of(finding).is_some() { variant } else { Variant::Minimal };
    all.swap_remove(all.iter().position(|(each, _)| *each == wanted).expect("every variant is named")).1
}

/// Gives each distinct text and model the name of the first run that has it.
#[derive(Default)]
pub(super) struct Namer {
    pub texts: Vec<(String, Text)>,
    pub models: Vec<(String, Model)>,
}

impl Namer {
    /// The case on the user's model comes first, so that `data.txt` is always the text for the model that they have.
    pub fn finding(&mut self, finding: &Finding) -> Vec<(Variant, FileNames)> {
        let twin = if finding.has_smaller_twin_case() { "twin-" } else { "" };
        let order = [
            (Variant::Original, ""),
            (Variant::StandIn, ""),
            (Variant::Minimal, twin),
            (Variant::Amplified, &format!("{twin}loud-")),
        ];
        order
            .into_iter()
            .filter_map(|(variant, prefix)| Some((variant, self.case(&variant.of(finding)?.case, prefix))))
            .collect()
    }

    pub fn case(&mut self, case: &Case, prefix: &str) -> FileNames {
        let mut a = self.run(&case.a, format!("{prefix}data.txt"), format!("{prefix}model.gguf"));
        let mut b = self.run(&case.b, format!("{prefix}data-b.txt"), format!("{prefix}model-b.gguf"));
        let mut numbers = 1..;
        for (files, run) in [(&mut a, &case.a), (&mut b, &case.b)] {
            for (earlier, number) in run.prelude.iter().zip(&mut numbers) {
                let stem = format!("{prefix}prelude-{number}");
                files.prelude.push(self.run(earlier, format!("{stem}.txt"), format!("{stem}.gguf")));
            }
        }
        FileNames { a, b }
    }

    fn run(&mut self, run: &Run, text: String, model: String) -> RunFiles {
        RunFiles {
            text: name_of(&mut self.texts, &run.text, text),
            model: (!matches!(run.model, Model::File(_))).then(|| name_of(&mut self.models, &run.model, model)),
            prelude: Vec::new(),
        }
    }
}

fn name_of<T: Clone + PartialEq>(named: &mut Vec<(String, T)>, content: &T, fresh: String) -> String {
    named.iter().find(|(_, other)| other == content).map(|(name, _)| name.clone()).unwrap_or_else(|| {
        named.push((fresh.clone(), content.clone()));
        fresh
    })
}
