//! How a run can fail, and what tells one failure from another.

use std::fmt;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureKind {
    Crash,
    Hang,
    /// llama.cpp returned an error that its own rules don't call for.
    Refused,
    /// The machine's fault, not llama.cpp's.
    OutOfMemory,
    /// The build lacks a knob or a device, or refuses the run by rule.
    Unsupported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Load,
    Tokenize,
    Context,
    Decode,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub stage: Stage,
    /// One line, such as "killed by SIGSEGV".
    pub message: String,
    pub signal: Option<i32>,
    /// llama.cpp's last lines.
    pub log: Vec<String>,
}

/// Why a run gave no result.
#[derive(Debug)]
pub enum Stop {
    Failed(Failure),
    Error(Error),
}

const MEMORY_MESSAGES: &[&str] = &[
    "bad_alloc",
    "out of memory",
    "outofdevicememory",
    "outofhostmemory",
    "insufficient memory",
    "failed to allocate",
    "unable to allocate",
    "cannot allocate memory",
    "memory allocation of",
    "thread creation failed",
];

/// llama.cpp's words for refusals by rule that `case::rules` can't foresee.
const RULE_MESSAGES: &[&str] = &[
    "requires flash_attn",
    "does not divide",
    "does not support",
    "n_seq_max must",
    "not implemented for",
    "invalid value for main_gpu",
];

impl Failure {
    /// Reads the log, which may show that the fault isn't llama.cpp's.
    pub fn new(kind: FailureKind, stage: Stage, message: String, log: Vec<String>) -> Failure {
        let log: Vec<String> = log.into_iter().map(without_source_folder).collect();
        // Without pinned memory llama.cpp only warns, and goes on.
        let text: String =
            log.iter().filter(|line| !line.contains("pinned memory")).map(|line| line.to_lowercase() + "\n").collect();
        let mentions = |messages: &[&str]| messages.iter().any(|message| text.contains(message));
        let kind = match kind {
            FailureKind::Crash | FailureKind::Refused if mentions(MEMORY_MESSAGES) => FailureKind::OutOfMemory,
            FailureKind::Refused if stage != Stage::Decode && mentions(RULE_MESSAGES) => FailureKind::Unsupported,
            kind => kind,
        };
        Failure { kind, stage, message, signal: None, log }
    }

    /// The log line that says most about the cause.
    pub fn reason(&self) -> Option<&str> {
        let find = |marks: &[&str]| self.log.iter().find(|line| marks.iter().any(|mark| line.contains(mark)));
        let refusal = self.log.last().filter(|_| !matches!(self.kind, FailureKind::Crash | FailureKind::Hang));
        let line =
            find(&["ASSERT", "what():", "Assertion"]).or(find(&["error", ".cpp:", ".c:", ".cu:"])).or(refusal)?;
        Some(line.trim())
    }

    /// Whether it happened in the tokenizer, or names the line of llama.cpp that gave up.
    pub fn explains_itself(&self) -> bool {
        let names_line = |reason: &str| reason.split(':').nth(1).is_some_and(|line| line.parse::<u32>().is_ok());
        self.stage == Stage::Tokenize || self.reason().is_some_and(names_line)
    }

    /// Equal for failures that look like the same fault, whatever the sizes involved.
    pub fn signature(&self) -> String {
        // Lines move from build to build, and sizes from case to case; digits inside a name stay.
        static NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\b\d[[:alnum:]]*").expect("a valid pattern"));
        // A bare abort has nothing but its line to be told by.
        let telling = |reason: &str| {
            if reason.ends_with("fatal error") || reason.ends_with("not implemented") {
                reason.to_owned()
            } else {
                NUMBER.replace_all(reason, "N").into_owned()
            }
        };
        let reason = self.reason().map(|reason| format!(": {}", telling(reason)));
        // Corrupted memory ends in one signal or another by chance.
        format!("{:?} in {:?}", self.kind, self.stage).to_lowercase() + &reason.unwrap_or_default()
    }
}

/// An assertion starts with the path that its file had on the machine that built it.
fn without_source_folder(line: String) -> String {
    let path = line.split(':').next().filter(|path| path.starts_with('/') && path.len() < line.len());
    path.and_then(|path| path.rfind('/')).map_or(line.clone(), |slash| line[slash + 1..].to_owned())
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        match (self.kind, self.stage) {
            (FailureKind::Unsupported, _) => {}
            (_, Stage::Load) => f.write_str(" while loading the model")?,
            (_, Stage::Tokenize) => f.write_str(" while tokenizing")?,
            (_, Stage::Context) => f.write_str(" while making the context")?,
            (_, Stage::Decode) => f.write_str(" while decoding")?,
        }
        self.reason().map_or(Ok(()), |reason| write!(f, ": {reason}"))
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Stop {
        Stop::Error(error)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Stop {
        Stop::Failed(failure)
    }
}

impl Stop {
    pub fn unsupported(stage: Stage, cause: impl Into<String>) -> Stop {
        Failure::new(FailureKind::Unsupported, stage, cause.into(), Vec::new()).into()
    }

    /// Parts llama.cpp's failures, which are results, from errors that end the command.
    pub fn settle<T>(result: Result<T, Stop>) -> Result<Result<T, Failure>, Error> {
        match result {
            Ok(value) => Ok(Ok(value)),
            Err(Stop::Failed(failure)) => Ok(Err(failure)),
            Err(Stop::Error(error)) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crash(line: &str) -> Failure {
        Failure::new(
            FailureKind::Crash,
            Stage::Decode,
            "killed by SIGABRT".into(),
            vec!["warming up".into(), line.into()],
        )
    }

    #[test]
    fn an_assertion_is_known_by_its_text_and_not_by_its_path_or_line() {
        let old = crash("/a/ggml.c:10: GGML_ASSERT(n / 2 > 0) failed");
        assert_eq!(old.reason(), Some("ggml.c:10: GGML_ASSERT(n / 2 > 0) failed"));
        assert_eq!(old.signature(), crash("/b/c/ggml.c:977: GGML_ASSERT(n / 2 > 0) failed").signature());
        assert_ne!(old.signature(), crash("/a/ggml.c:10: GGML_ASSERT(data) failed").signature());
    }

    #[test]
    fn running_out_of_memory_is_no_crash() {
        assert_eq!(crash("  what():  std::bad_alloc").kind, FailureKind::OutOfMemory);
    }
}
