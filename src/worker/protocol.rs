//! What a worker is asked and what it answers: postcard messages, each after its length.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::rows::KeptRows;
use crate::case::{Batching, Route};
use crate::result::{Device, Graph, RowScore};

/// Above the tokens of the largest text.
const MAX_MESSAGE_BYTES: u64 = 1 << 30;

/// Keys and values for the adapter's `set`.
pub type Settings = Vec<(String, String)>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Always first. Without a library, the worker uses the built-in llama.cpp.
    Start {
        library: Option<LibraryPaths>,
        verbose: bool,
    },
    Describe,
    Load {
        path: PathBuf,
        settings: Settings,
    },
    Vocabulary,
    Tokenize {
        text: Vec<u8>,
    },
    Open {
        settings: Settings,
    },
    /// Scores the text that was tokenized last, and writes rows to an inherited file.
    Evaluate {
        batching: Batching,
        route: Route,
        descriptor: i32,
        keep: KeptRows,
        /// Needs a context that was opened with the setting `trace`.
        traced: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LibraryPaths {
    pub llama: PathBuf,
    pub adapter: PathBuf,
    pub backend_folders: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    /// The llama and ggml libraries that the worker has mapped.
    Started {
        libraries: Vec<PathBuf>,
    },
    Described(Description),
    Done,
    /// These two are signs of life, and the answer is still to come.
    CallEnded,
    OperationEnded,
    Vocabulary(Vec<Vec<u8>>),
    Tokens(Vec<i32>),
    Scored {
        rows: Vec<RowScore>,
        vocabulary: usize,
        decode_nanos: u64,
        graph: Option<Graph>,
    },
    Refused(String),
    Unsupported(String),
    /// The rows couldn't be written; holds the system's error number.
    WriteFailed(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub devices: Vec<Device>,
    /// Names of the knobs, other than switches, that the build has.
    pub knobs: Vec<String>,
    pub max_sequences: u32,
    pub system: String,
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
