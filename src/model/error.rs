//! What can go wrong with a model, each as one line for the user.

use std::io;
use std::path::PathBuf;

use crate::error::Error;

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("unknown {what} {name:?}; choose from {known}")]
    Unknown { what: &'static str, name: String, known: String },
    #[error("the recipe is for version {found} of the model generator, and this pplfuzz has version {supported}")]
    Version { found: u32, supported: u32 },
    #[error("impossible {family} model: {reason}")]
    Shape { family: String, reason: String },
    #[error("the model would take {bytes} bytes, and the limit is {limit}")]
    TooLarge { bytes: u64, limit: u64 },
    #[error("there is not enough memory for a model of {bytes} bytes")]
    OutOfMemory { bytes: u64 },
    #[error("cannot read the model {}: {cause}", path.display())]
    Read { path: PathBuf, cause: HeaderError },
    #[error("the model can't be converted to the other byte order: {0}")]
    ByteOrder(io::Error),
    #[error("cannot write a generated model to the cache (PPLFUZZ_CACHE can name another) in {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
}

impl From<ModelError> for Error {
    fn from(error: ModelError) -> Self {
        Error::Input(error.to_string())
    }
}

impl ModelError {
    pub(super) fn unknown<'a>(what: &'static str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Unknown { what, name: excerpt(name), known: Vec::from_iter(known).join(", ") }
    }
}

/// Why some bytes are not a usable GGUF.
#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is not a GGUF file")]
    NotGguf,
    #[error("it has GGUF version {0}, and only versions 2 and 3 are supported")]
    Version(u32),
    #[error("it is cut off inside its header")]
    CutOffHeader,
    #[error("it is cut off: its tensors need {needed} bytes, and it has {present}")]
    CutOffData { needed: u64, present: u64 },
    #[error("{0}")]
    Malformed(String),
}

impl From<io::Error> for HeaderError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::CutOffHeader } else { Self::Io(error) }
    }
}

/// Enough of a name from a stranger's file to recognise it in a message.
pub(super) fn excerpt(name: &str) -> String {
    name.chars().take(80).collect()
}
