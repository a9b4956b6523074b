//! The worker process: it holds a model, and answers requests on the socket that is its standard input.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::binding::Adapter;
use super::protocol::{self, Description, Request, Response};
use super::rows::{KeptRows, RowWriter, as_bytes};
use super::trace::Traced;
use super::{Llama, evaluate, pulse};
use crate::case::{Batching, Knob, Route};
use crate::result::RowScore;

pub const WORKER_ARGUMENT: &str = "--pplfuzz-worker";

/// Workers are copies of the running program. Call this first in `main`: in a worker, it never returns.
pub fn serve_if_worker() {
    if std::env::args_os().nth(1).is_none_or(|argument| argument != WORKER_ARGUMENT) {
        return;
    }
    // SAFETY: the parent made descriptor 0 a socket for us alone. Rust's own handlers would turn a stack overflow
    // into an abort, where llama.cpp's programs get SIGSEGV.
    let socket = unsafe {
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        UnixStream::from_raw_fd(0)
    };
    #[cfg(not(target_os = "linux"))]
    std::thread::spawn(exit_with_parent);
    // The only way out is a closed socket. Backends' destructors can hang or crash, so they don't run.
    let _ = serve(&socket);
    unsafe { libc::_exit(0) }
}

/// Linux does this for us; see `child::spawn`.
#[cfg(not(target_os = "linux"))]
fn exit_with_parent() {
    while std::os::unix::process::parent_id() != 1 {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    unsafe { libc::_exit(0) }
}

fn serve(mut socket: &UnixStream) -> io::Result<()> {
    let mut requests = BufReader::new(socket);
    let Request::Start { library, verbose } = protocol::receive(&mut requests)? else { return Ok(()) };
    let mut worker = match Adapter::start(library.as_ref(), verbose) {
        Ok(adapter) => Worker { adapter, tokens: Vec::new() },
        Err(cause) => return protocol::send(&mut socket, &Response::Unsupported(cause)),
    };
    pulse::connect(socket.try_clone()?);
    protocol::send(&mut socket, &Response::Started { libraries: mapped_libraries() })?;
    loop {
        let response = worker.answer(protocol::receive(&mut requests)?);
        protocol::send(&mut socket, &response)?;
    }
}

fn mapped_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths: BTreeSet<&str> = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..])).collect();
    let is_ours =
        |path: &&str| path.rsplit('/').next().is_some_and(|n| n.starts_with("libllama") || n.starts_with("libggml"));
    paths.into_iter().filter(is_ours).map(PathBuf::from).collect()
}

struct Worker {
    adapter: Adapter,
    tokens: Vec<i32>,
}

impl Worker {
    fn answer(&mut self, request: Request) -> Response {
        let adapter = &mut self.adapter;
        match request {
            Request::Start { .. } => Response::Unsupported("the worker has started already".into()),
            Request::Describe => Response::Described(Description {
                devices: adapter.devices(),
                knobs: (Knob::ALL.iter().map(|knob| knob.spec().name.to_owned()))
                    .filter(|name| adapter.has_setting(name))
                    .collect(),
                max_sequences: adapter.max_sequences(),
                system: adapter.system_info(),
            }),
            Request::Load { path, settings } => match adapter.prepare_model(&settings) {
                Err(cause) => Response::Unsupported(cause),
                Ok(()) if !adapter.load_model(&path) => Response::Refused("llama.cpp gave up".into()),
                Ok(()) if adapter.adds_eos() => Response::Unsupported(
                    "the model's vocabulary adds EOS, which llama-perplexity doesn't allow".into(),
                ),
                Ok(()) => Response::Done,
            },
            Request::Vocabulary => {
                Response::Vocabulary((0..adapter.vocabulary_size()).map(|token| adapter.piece(token)).collect())
            }
            Request::Tokenize { text } => {
                self.tokens = adapter.tokenize(&text);
                Response::Tokens(self.tokens.clone())
            }
            Request::Open { settings } => match adapter.prepare_context(&settings) {
                Err(cause) => Response::Unsupported(cause),
                Ok(()) if adapter.open_context() => Response::Done,
                Ok(()) => Response::Refused("llama.cpp gave up".into()),
            },
            Request::Evaluate { batching, route, descriptor, keep, traced } => {
                // SAFETY: the descriptor was inherited, and stays open for the next request.
                let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
                self.evaluate(batching, &route, &file, &keep, traced)
            }
        }
    }

    fn evaluate(&mut self, batching: Batching, route: &Route, file: &File, keep: &KeptRows, traced: bool) -> Response {
        let (vocabulary, bos) = (self.adapter.vocabulary_size(), self.adapter.added_bos());
        let count = batching.chunks_in(self.tokens.len()) * batching.scored_per_chunk() as usize;
        let mut rows = vec![RowScore::default(); count];
        let mut writer = RowWriter::new(file);
        let mut written = Ok(());
        pulse::begin_evaluation();
        let mut feed = |llama: &mut dyn Llama| {
            evaluate(llama, &self.tokens, bos, batching, route, &mut |row, logits, next| {
                rows[row] = RowScore::of(logits, as_bytes(logits), next);
                // Getting a row is a call into llama.cpp too, and a long batch has thousands.
                pulse::call_ended();
                if let Some(place) = keep.place(row, count, vocabulary) {
                    written = writer.write(place, logits);
                }
                written.as_ref().copied().map_err(ToString::to_string)
            })
        };
        let (fed, graph) = if traced {
            let mut llama = Traced::new(&mut self.adapter, route);
            (feed(&mut llama), Some(llama.finish()))
        } else {
            (feed(&mut self.adapter), None)
        };
        let decode_nanos = std::mem::take(&mut self.adapter.decode_time).as_nanos() as u64;
        match (written.and_then(|()| writer.flush()), fed) {
            (Err(error), _) => Response::WriteFailed(error.raw_os_error().unwrap_or(libc::EIO)),
            (_, Err(cause)) => Response::Refused(cause),
            _ => Response::Scored { rows, vocabulary, decode_nanos, graph },
        }
    }
}
