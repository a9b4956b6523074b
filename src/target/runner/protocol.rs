//! What the pplfuzz behind a runner is asked, and what it answers. The greeting and the framing are a worker's.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::case::{Knobs, Route, Side};
use crate::result::{Audit, Graph, RowScore};
use crate::sys::host::Hardware;
use crate::target::{Capabilities, EngineChoice, RunOptions, Timeout, WantedTensors};

pub const HOST_ARGUMENT: &str = "--pplfuzz-host";

/// For a type that is stored too, and so leaves fields out, which only a self-describing format can bear.
pub type Json = String;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Always first. `runner` is the command that stood before the program.
    Start {
        runner: Vec<String>,
        engine: EngineChoice,
        verbose: bool,
    },
    Help {
        program: String,
    },
    FirstMissing {
        builds: Vec<String>,
    },
    Open {
        build: String,
        environment: BTreeMap<String, String>,
    },
    Describe,
    HasModel {
        hash: u128,
    },
    /// Pieces and `EndModel` follow, and only the last is answered.
    BeginModel {
        hash: u128,
        parts: u32,
    },
    Piece {
        part: u32,
        bytes: ByteBuf,
    },
    EndModel,
    Work {
        task: Box<Task>,
        restarts: bool,
        timeout: Timeout,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Tokenize(SentRun),
    Vocabulary(SentRun),
    Run {
        run: SentRun,
        options: RunOptions,
        trace_from: Option<u32>,
    },
    WantedTensors {
        side: SentSide,
        header: ByteBuf,
    },
    SizeName {
        side: SentSide,
        header: ByteBuf,
    },
    /// Only to restart, which frees the machine's memory.
    Nothing,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SentRun {
    pub model: SentModel,
    pub side: SentSide,
    pub text: ByteBuf,
    pub route: Route,
    pub prelude: Vec<SentRun>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum SentModel {
    /// It gives the same values on every machine.
    Recipe(Json),
    File {
        hash: u128,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SentSide {
    variables: BTreeMap<String, String>,
    knobs: Knobs,
    unknown: Vec<String>,
}

impl From<&Side> for SentSide {
    fn from(side: &Side) -> SentSide {
        SentSide { variables: side.variables.clone(), knobs: side.knobs.clone(), unknown: side.unknown.clone() }
    }
}

impl From<SentSide> for Side {
    fn from(SentSide { variables, knobs, unknown }: SentSide) -> Side {
        Side { variables, knobs, unknown, ..Side::default() }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    /// These three come before an answer.
    Alive,
    Log(String),
    Row {
        row: usize,
        logits: ByteBuf,
    },
    Done,
    Help(String),
    Missing(Option<String>),
    Opened(Box<Opened>),
    Described(Json),
    HasModel(bool),
    Tokens(Vec<i32>),
    Vocabulary(Vec<Vec<u8>>),
    Tensors(WantedTensors),
    SizeName(String),
    /// `None` where a trace was asked for, and the engine can't make one.
    Scored(Option<Box<Scored>>),
    Failed(Json),
    Error {
        message: String,
        is_bad_input: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub capabilities: Capabilities,
    pub has_server: bool,
    pub files: [Option<String>; 2],
    pub stamp: Vec<(String, Option<SystemTime>)>,
    pub hardware: Hardware,
    pub available_memory: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Scored {
    pub tokens: Vec<i32>,
    pub vocabulary: usize,
    pub rows: Vec<RowScore>,
    pub names: Vec<u64>,
    pub declined: Option<String>,
    pub audit: Option<Audit>,
    pub exact: bool,
    pub printed: Option<(String, Option<String>)>,
    pub graph: Option<Graph>,
    pub decode_time: Duration,
}
