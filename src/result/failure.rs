//! How a run can fail, and what tells one failure from another.

use std::fmt;

use regex::Regex;
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;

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
    /// Of a crash in a worker: the names of the functions, innermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backtrace: Vec<String>,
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

/// The loader's words for a model that is newer than the build, or needs what it was compiled without.
static LACK_MESSAGE: LazyLock<Regex> = LazyLock::new(|| {
    let words = "unknown (model architecture|pre-tokenizer|tokenizer)|invalid ggml type|error loading.*(unsupported|not supported)";
    Regex::new(words).expect("a valid pattern")
});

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
        Failure { kind, stage, message, signal: None, log, backtrace: Vec::new() }
    }

    /// The log line that says most about the cause.
    pub fn reason(&self) -> Option<&str> {
        let find = |marks: &[&str]| self.log.iter().find(|line| marks.iter().any(|mark| line.contains(mark)));
        let refusal = self.log.last().filter(|_| !matches!(self.kind, FailureKind::Crash | FailureKind::Hang));
        let line =
            find(&["ASSERT", "what():", "Assertion"]).or(find(&["error", ".cpp:", ".c:", ".cu:"])).or(refusal)?;
        Some(line.trim())
    }

    /// Whether the build cleanly said that it lacks the model's architecture, tokenizer or types.
    pub fn is_lack_of_support(&self) -> bool {
        let says_so = |line: &String| LACK_MESSAGE.is_match(line);
        (self.kind, self.stage) == (FailureKind::Refused, Stage::Load) && self.log.iter().any(says_so)
    }

    /// Such a hang is a matter of the text's size, with no sharp edge and no chance in it.
    pub fn is_slow_tokenizer(&self) -> bool {
        (self.stage, self.kind) == (Stage::Tokenize, FailureKind::Hang)
    }

    /// Whether it happened in the tokenizer, or names the line of llama.cpp that gave up.
    pub fn explains_itself(&self) -> bool {
        let names_line = |reason: &str| reason.split(':').nth(1).is_some_and(|line| line.parse::<u32>().is_ok());
        self.stage == Stage::Tokenize || self.reason().is_some_and(names_line)
    }
}

/// An assertion starts with the path that its file had on the machine that built it.
fn without_source_folder(line: String) -> String {
    static FOLDER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(?:/[^:]*/|(?:\.\.?|[A-Za-z]:)[/\\](?:[^:]*[/\\])?)([^:/\\]*:)").expect("a valid pattern")
    });
    FOLDER.replace(&line, "$1").into_owned()
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Stage::Load => "loading the model",
            Stage::Tokenize => "tokenizing",
            Stage::Context => "making the context",
            Stage::Decode => "decoding",
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if self.kind != FailureKind::Unsupported {
            write!(f, " while {}", self.stage)?;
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
    fn an_assertion_loses_the_path_of_the_machine_that_built_it() {
        for folder in ["/a/", "./src/", "../", r"D:\a\llama.cpp\", "C:/a/"] {
            let old = crash(&format!("{folder}ggml.c:10: GGML_ASSERT(n / 2 > 0) failed"));
            assert_eq!(old.reason(), Some("ggml.c:10: GGML_ASSERT(n / 2 > 0) failed"));
        }
    }

    #[test]
    fn running_out_of_memory_is_no_crash() {
        assert_eq!(crash("  what():  std::bad_alloc").kind, FailureKind::OutOfMemory);
    }
}
