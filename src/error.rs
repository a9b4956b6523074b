//! Errors that end a command, and the exit codes of all commands.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Something that stops pplfuzz. A failure of llama.cpp is not an error but a verdict.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Bad usage or input. The message names the cause.
    #[error("{0}")]
    Input(String),
    /// The build can't run what was asked of it, so nothing was compared.
    #[error("{0}")]
    Unusable(String),
    #[error("can't {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn exit(&self) -> Exit {
        match self {
            Error::Input(_) | Error::Io { .. } => Exit::BadInput,
            Error::Unusable(_) => Exit::NothingCompared,
            Error::Interrupted => Exit::Interrupted,
        }
    }
}

/// Returns early with an [`Error::Input`].
macro_rules! bad_input {
    ($($message:tt)*) => { return Err($crate::error::Error::Input(format!($($message)*))) };
}
pub(crate) use bad_input;

/// Says what was being done to which file when an I/O error came.
pub trait IoContext<T> {
    fn cannot(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.as_ref().to_owned(), source })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Clean = 0,
    Finding = 1,
    BadInput = 2,
    /// The code that makes `git bisect run` skip a commit.
    NothingCompared = 125,
    Interrupted = 130,
}
