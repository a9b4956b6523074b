//! Which of a finding's cases each pair of reproducers shows, and what it does without the user's model.

use crate::case::Expect;
use crate::result::{Evidence, Finding, Variant};
use crate::store::{FileNames, file_names};

/// The case of one reproducer.
pub struct Subject<'a> {
    /// The reproducer's name, without its extension.
    pub stem: &'static str,
    pub variant: Variant,
    pub evidence: &'a Evidence,
    pub names: FileNames,
    /// A twin that shows the fault with the same text and flags, and the name of its file.
    pub stand_in: Option<(&'a Evidence, String)>,
    /// Whether the twin's own reproducers lie beside this one.
    pub has_twin_files: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reproducer {
    Script,
    Program,
}

impl<'a> Subject<'a> {
    /// For repro.sh or repro.c: the case on the model that the fault was found with.
    pub fn lead(finding: &'a Finding, reproducer: Reproducer) -> Subject<'a> {
        if finding.original.is_none() {
            return Subject::new(finding, "repro", smallest(finding, reproducer));
        }
        let twin = if finding.has_smaller_twin_case() { Variant::StandIn } else { Variant::Minimal };
        Subject {
            stand_in: twin.of(finding).zip(file_names(finding, twin).a.model),
            has_twin_files: Subject::twin(finding, reproducer).is_some(),
            ..Subject::new(finding, "repro", Variant::Original)
        }
    }

    /// For twin-repro.sh or twin-repro.c, where the twin has a text or flags of its own.
    pub fn twin(finding: &'a Finding, reproducer: Reproducer) -> Option<Subject<'a>> {
        let is_needed = finding.has_smaller_twin_case() || (finding.original.is_some() && finding.amplified.is_some());
        (is_needed && !super::operation::is_the_fault(finding))
            .then(|| Subject::new(finding, "twin-repro", smallest(finding, reproducer)))
    }

    /// Such a case has a script alone.
    pub fn is_served(&self) -> bool {
        self.evidence.case.b.route.history.is_some()
    }

    fn new(finding: &'a Finding, stem: &'static str, variant: Variant) -> Subject<'a> {
        let evidence = variant.of(finding).unwrap_or(&finding.minimal);
        Subject { stem, variant, evidence, names: file_names(finding, variant), stand_in: None, has_twin_files: false }
    }
}

/// The program sees every bit, so it needs the amplified case only where a threshold must be cleared.
fn smallest(finding: &Finding, reproducer: Reproducer) -> Variant {
    match &finding.amplified {
        Some(loud) if reproducer == Reproducer::Script || loud.case.expect == Expect::Close => Variant::Amplified,
        _ => Variant::Minimal,
    }
}
