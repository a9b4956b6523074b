//! Where a fault is: an assertion, the top of a backtrace, a cache call, or the first bad operation.

use std::fmt;
use std::sync::LazyLock;

use regex::Regex;

use crate::case::{Case, Relation, rules};
use crate::result::{Comparison, Failure, FailureKind, Stage, Trace, Verdict};
use crate::sys::crash::STACK_OVERFLOW;

/// Frames that only report a failure, or that every failure passes through.
const PLUMBING: &[&str] = &["ggml_abort", "ggml_uncaught", "ggml_print", "ggml_cuda_error", "std::", "__", "pplfuzz"];
const TOP_FRAMES: usize = 2;

/// How far two sites go to show that they are one bug's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Different,
    /// Nothing tells them apart, but they say so little that any two bugs might share them.
    Vague,
    /// They name one place, which several bugs may share.
    Similar,
    Same,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    Failure(FailureSite),
    /// Logits go wrong after this call of llama.h. The operation that first reads the cache is not to blame.
    CacheCall(&'static str),
    /// `weights` is the type of the weight that it reads, if that is known.
    Operation {
        name: String,
        weights: Option<String>,
    },
    /// llama.cpp took settings that break this rule. Whatever then goes wrong, the missing check is the bug.
    Unrefused(String),
    /// Nothing is known but the verdict.
    Verdict(Verdict),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailureSite {
    pub kind: FailureKind,
    pub stage: Stage,
    /// What llama.cpp said, without lines, sizes, addresses and paths.
    pub message: Option<String>,
    pub frames: Vec<String>,
    /// No key, since lines move. But on one build, two lines are two places.
    line: Option<(String, String)>,
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

impl FailureSite {
    /// `build` is equal where the builds are.
    pub fn of(failure: &Failure, build: &str) -> FailureSite {
        static PLACE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([\w.+-]+):(\d+):"));
        static VARYING: LazyLock<Regex> = LazyLock::new(|| pattern(r"\B[~/]\S+|\b\d[[:alnum:]]*"));
        let reason = failure.reason().filter(|_| failure.kind != FailureKind::Hang);
        let line = reason.and_then(|reason| PLACE.captures(reason)).map(|place| (build.into(), place[2].into()));
        let message = reason.map(|reason| PLACE.replace(reason, "$1:")).map(|reason| match is_assertion(&reason) {
            // Its numbers are those of the source.
            true => reason.into_owned(),
            false => VARYING.replace_all(&reason, "N").split_whitespace().collect::<Vec<_>>().join(" "),
        });
        let mut frames = failure.backtrace.clone();
        frames.retain(|frame| !PLUMBING.iter().any(|start| frame.starts_with(start)));
        // Where a stack runs out is chance.
        frames.truncate(if frames.first().is_some_and(|first| first == STACK_OVERFLOW) { 1 } else { TOP_FRAMES });
        FailureSite { kind: failure.kind, stage: failure.stage, message, frames, line }
    }

    /// For two failures on one build, whose models may differ and so have other kernels in their backtraces.
    pub fn looks_alike(one: &Failure, other: &Failure) -> bool {
        let words = |failure| FailureSite { frames: Vec::new(), ..FailureSite::of(failure, "") };
        words(one) == words(other)
    }

    /// For two failures on two builds, which may word one assertion differently, or inline its function.
    pub fn are_plainly_apart(one: &Failure, other: &Failure) -> bool {
        let [one, other] = [one, other].map(|failure| FailureSite::of(failure, ""));
        let tops = one.frames.first().zip(other.frames.first());
        let share_a_key = match (&one.message, &other.message) {
            (None, None) => tops.is_none_or(|(ours, theirs)| ours == theirs),
            (ours, theirs) => ours == theirs || tops.is_some_and(|(ours, theirs)| ours == theirs),
        };
        (one.is_specific() || other.is_specific()) && !share_a_key
    }

    pub fn is_stack_overflow(&self) -> bool {
        self.frames == [STACK_OVERFLOW]
    }

    /// Whether it tells a bug by itself, with no help from the trigger.
    pub fn is_specific(&self) -> bool {
        let is_telling = |message: &String| is_assertion(message) || message.contains("what():");
        self.kind == FailureKind::Crash && (self.is_stack_overflow() || self.message.as_ref().is_some_and(is_telling))
    }

    fn likeness(&self, other: &FailureSite) -> Likeness {
        let lines = self.line.as_ref().zip(other.line.as_ref());
        let are_two_lines = lines.is_some_and(|(ours, theirs)| ours.0 == theirs.0 && ours.1 != theirs.1);
        let have_frames = !self.frames.is_empty() && !other.frames.is_empty();
        let frames_differ = have_frames && self.frames != other.frames;
        let is_specific = self.is_specific() && other.is_specific();
        // A bare "fatal error" says little, but its line or its function says which one it is.
        let is_one_abort = self.kind == FailureKind::Crash
            && lines.is_some_and(|(ours, theirs)| ours == theirs || (have_frames && !frames_differ));
        if (self.kind, &self.message) != (other.kind, &other.message) || are_two_lines {
            Likeness::Different
        } else if (is_specific && self.message.is_some()) || is_one_abort {
            // Compilers inline differently, and one assertion may guard against many callers.
            if frames_differ { Likeness::Similar } else { Likeness::Same }
        } else if self.stage != other.stage || (have_frames && self.frames[0] != other.frames[0]) {
            Likeness::Different
        } else if is_specific {
            Likeness::Same
        } else if have_frames || self.message.is_some() {
            Likeness::Similar
        } else {
            Likeness::Vague
        }
    }
}

fn is_assertion(message: &str) -> bool {
    message.contains("ASSERT") || message.contains("Assertion")
}

impl Site {
    /// `is_shrunk` says that the case needs all that it has.
    pub fn of(case: &Case, comparison: &Comparison, trace: Option<&Trace>, is_shrunk: bool, build: &str) -> Site {
        if let Some(rule) = rules::broken_rule(case).filter(|_| comparison.verdict >= Verdict::Wrong) {
            return Site::Unrefused(rule);
        }
        let call = [&case.b, &case.a].into_iter().find_map(|run| run.route.main_cache_call());
        // Sides that differ in nothing but their cache calls need no shrinking to blame those.
        let call = call.filter(|_| is_shrunk || (case.relation != Relation::Given && case.a.route != case.b.route));
        if let Some(node) = comparison.wrong_node().filter(|_| comparison.verdict.is_bad_logits()) {
            // In ggml's own spelling, as a trace has it.
            let weights = node.op.contains("MUL_MAT").then(|| node.element_type.replace("_k", "_K"));
            return Site::Operation { name: node.op.clone(), weights };
        }
        match (comparison.failure(), call, trace.and_then(|trace| trace.culprit.as_ref())) {
            (Some(failure), ..) => Site::Failure(FailureSite::of(failure, build)),
            _ if !comparison.verdict.is_bad_logits() => Site::Verdict(comparison.verdict),
            (_, Some(call), _) => Site::CacheCall(call),
            (.., Some(tensor)) => Site::Operation {
                name: tensor.operation.clone(),
                weights: tensor
                    .weight()
                    .filter(|_| tensor.operation.starts_with("MUL_MAT"))
                    .map(|it| it.element_type.clone()),
            },
            _ => Site::Verdict(Verdict::Wrong),
        }
    }

    pub fn likeness(&self, other: &Site) -> Likeness {
        match (self, other) {
            (Site::Failure(ours), Site::Failure(theirs)) => ours.likeness(theirs),
            (Site::Unrefused(_), _) if self == other => Likeness::Same,
            (Site::CacheCall(_), _) if self == other => Likeness::Similar,
            (Site::Operation { name, weights }, Site::Operation { name: other, weights: others })
                if name == other
                    && weights.as_ref().zip(others.as_ref()).is_none_or(|(ours, theirs)| ours == theirs) =>
            {
                Likeness::Similar
            }
            (Site::Verdict(_), _) if self == other => Likeness::Vague,
            // A trace can fail, or run out of time.
            (Site::Verdict(Verdict::Wrong), Site::Operation { .. })
            | (Site::Operation { .. }, Site::Verdict(Verdict::Wrong)) => Likeness::Vague,
            _ => Likeness::Different,
        }
    }

    /// On whatever types.
    pub fn is_same_operation(&self, other: &Site) -> bool {
        matches!((self, other), (Site::Operation { name, .. }, Site::Operation { name: other, .. }) if name == other)
    }

    pub fn failure(&self) -> Option<&FailureSite> {
        if let Site::Failure(site) = self { Some(site) } else { None }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Site::Failure(site) => {
                write!(f, "{}", format!("{:?}", site.kind).to_lowercase())?;
                match (&site.message, site.frames.first()) {
                    (Some(message), _) if site.is_specific() => write!(f, ": {message}"),
                    (message, frame) => {
                        write!(f, " while {}", site.stage)?;
                        frame.into_iter().chain(message).try_for_each(|part| write!(f, ": {part}"))
                    }
                }
            }
            Site::Unrefused(rule) => write!(f, "not refused: {rule}"),
            Site::CacheCall(call) => write!(f, "wrong: {call}"),
            Site::Operation { name, weights: None } => write!(f, "wrong: {name}"),
            Site::Operation { name, weights: Some(weights) } => write!(f, "wrong: {name} of {weights}"),
            Site::Verdict(verdict) => verdict.fmt(f),
        }
    }
}
