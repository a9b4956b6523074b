//! What a worker is asked and what it answers. Each side first sends a line that names its version of the protocol, and
//! then postcard messages, each after its length. Nothing in them depends on a machine's byte order.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, Read, Write};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::case::{Batching, Route};
use crate::result::{Audit, Auditing, Device, Graph, KeptRows, RowScore};

/// Raise it with any change to the messages, or to a type that they carry.
pub const VERSION: u32 = 9;
const GREETING: &str = "pplfuzz worker protocol ";
/// Of what a shell's start-up files or a preloaded library may print before the greeting.
const MAX_NOISE_BYTES: u64 = 64 << 10;
/// Above the tokens of the largest text.
const MAX_MESSAGE_BYTES: u64 = 1 << 30;

/// Knobs by their names, with each item of a list on its own; and `sequences` and `trace`.
pub type Settings = Vec<(String, String)>;

/// The lengths of each tensor, by its name.
pub type WantedTensors = BTreeMap<String, [u64; 4]>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Always first. Without a library, the worker uses the built-in llama.cpp.
    Start {
        library: Option<LibraryPaths>,
        layout: Layout,
        verbose: bool,
        /// For a spare worker, which has the time.
        opens_devices: bool,
    },
    Describe,
    /// Finds the layout, without these trials. The worker is of no use afterwards.
    Probe {
        spent: BTreeSet<String>,
    },
    Load {
        path: PathBuf,
        settings: Settings,
    },
    /// Frees the model, and asks which tensors one with this header would have.
    ListTensors {
        #[serde(with = "serde_bytes")]
        header: Vec<u8>,
    },
    /// The same, and asks what llama.cpp calls the size of such a model.
    NameSize {
        #[serde(with = "serde_bytes")]
        header: Vec<u8>,
    },
    Vocabulary,
    Tokenize {
        #[serde(with = "serde_bytes")]
        text: Vec<u8>,
        parses_special: bool,
    },
    Open {
        settings: Settings,
    },
    /// Scores the text that was tokenized last, and sends the rows to keep before the answer.
    Evaluate {
        batching: Batching,
        route: Route,
        keep: KeptRows,
        /// It needs a context that was opened with the setting `trace`.
        observing: Option<Observing>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Observing {
    /// Records the tensors of the calls from this position on.
    TraceFrom(u32),
    Audit(Auditing),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LibraryPaths {
    pub llama: PathBuf,
    pub backend_folders: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    /// The llama and ggml libraries that the worker has mapped.
    Started {
        libraries: Vec<PathBuf>,
    },
    Described(Description),
    Probed(Layout),
    Done,
    /// These four are signs of life, and the answer is still to come.
    Trying {
        trial: String,
        is_on_gpu: bool,
    },
    CallEnded,
    OperationEnded,
    Row {
        row: usize,
        #[serde(with = "serde_bytes")]
        logits: Vec<u8>,
    },
    Tensors(WantedTensors),
    SizeName(String),
    Vocabulary(Vec<Vec<u8>>),
    Tokens(Vec<i32>),
    Scored {
        rows: Vec<RowScore>,
        vocabulary: usize,
        decode_nanos: u64,
        graph: Option<Graph>,
        audit: Option<Box<Audit>>,
        declined: Option<String>,
    },
    Refused(String),
    Unsupported(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub devices: Vec<Device>,
    pub cpu_variants: Vec<String>,
    pub architectures: Vec<String>,
    /// Whether it answers `ListTensors`.
    pub teaches: bool,
    /// Whether the fields of its tensors were found.
    pub shows_tensors: bool,
    pub has_both_batch_calls: bool,
    pub is_older_fork: bool,
    pub max_sequences: u32,
    pub system: String,
    pub version: String,
}

pub fn greet(stream: &mut impl Write) -> io::Result<()> {
    stream.write_all(format!("\n{GREETING}{VERSION}\n").as_bytes())
}

/// The version in the other side's greeting.
pub fn greeting(stream: &mut impl BufRead) -> io::Result<u32> {
    for line in stream.take(MAX_NOISE_BYTES).split(b'\n') {
        if let Some(version) = String::from_utf8_lossy(&line?).strip_prefix(GREETING) {
            return version.parse().map_err(io::Error::other);
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

pub fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&frame)
}

/// A worker with corrupted memory can send anything, so nothing is allocated before its bytes have come.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u64::from(u32::from_le_bytes(length));
    let mut body = Vec::with_capacity(length.min(1 << 16) as usize);
    if length > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    if stream.take(length).read_to_end(&mut body)? as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_is_found_after_noise_and_leaves_the_first_message_unread() {
        let mut bytes = b"Welcome to \xff\nno newline".to_vec();
        greet(&mut bytes).and_then(|()| send(&mut bytes, &Request::Describe)).unwrap();
        let mut stream = &bytes[..];
        assert_eq!(greeting(&mut stream).unwrap(), VERSION);
        assert!(matches!(receive(&mut stream), Ok(Request::Describe)));
    }
}
