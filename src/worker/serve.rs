//! The worker process: it holds a model, reads requests on standard input, and answers on standard output.

use std::io::{self, Seek, Write};

use super::auditor::Auditor;
use super::binding::{Adapter, Lesson};
use super::feed::{Halt, Llama, evaluate};
use super::fusion::Unfused;
use super::observed::Observed;
use super::outbox;
use super::protocol::{self, Description, Observing, Request, Response};
use super::trace::Tracer;
use super::weight_file::WeightFile;
use crate::case::{Batching, Knob, Route};
use crate::model::NOT_CAUSAL;
use crate::result::{Auditing, KeptRows, RowScore, little_endian};
use crate::sys::{files, libraries, own_process};

pub const WORKER_ARGUMENT: &str = "--pplfuzz-worker";

/// Workers are copies of the running program. Call this first in `main`: in a worker, it never returns.
pub fn serve_if_worker() {
    if std::env::args_os().nth(1).is_none_or(|argument| argument != WORKER_ARGUMENT) {
        return;
    }
    // The only way out is a closed pipe.
    let _ = serve();
    own_process::exit_at_once()
}

fn serve() -> io::Result<()> {
    let (mut requests, mut answers) = (io::stdin().lock(), own_process::become_worker()?);
    protocol::greet(&mut answers)?;
    if protocol::greeting(&mut requests)? != protocol::VERSION {
        return Ok(());
    }
    outbox::connect(answers);
    let Request::Start { library, verbose, opens_devices } = protocol::receive(&mut requests)? else { return Ok(()) };
    let mut worker = match Adapter::start(library.as_ref(), verbose) {
        Ok(adapter) => Worker { adapter, tokens: Vec::new(), auditor: None },
        Err(cause) => return outbox::send(&Response::Unsupported(cause)),
    };
    if opens_devices {
        worker.adapter.devices();
    }
    outbox::send(&Response::Started { libraries: libraries::loaded() })?;
    loop {
        outbox::send(&worker.answer(protocol::receive(&mut requests)?))?;
    }
}

struct Worker {
    adapter: Adapter,
    tokens: Vec<i32>,
    auditor: Option<Auditor>,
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
                architectures: adapter.architectures(),
                teaches: adapter.teaches(),
                types: adapter.types(),
                max_sequences: adapter.max_sequences(),
                system: adapter.system_info(),
                version: adapter.version(),
            }),
            Request::Load { path, settings } => match adapter.prepare_model(&settings) {
                Err(cause) => Response::Unsupported(cause),
                Ok(()) if !adapter.load_model(&path) => Response::Refused("llama.cpp gave up".into()),
                Ok(()) if adapter.adds_eos() => Response::Unsupported(
                    "the model's vocabulary adds EOS, which llama-perplexity doesn't allow".into(),
                ),
                Ok(()) => {
                    self.auditor = None;
                    Response::Done
                }
            },
            Request::ListTensors { header } => {
                self.list_tensors(&header).unwrap_or_else(|error| Response::Unsupported(error.to_string()))
            }
            Request::Vocabulary => {
                Response::Vocabulary((0..adapter.vocabulary_size()).map(|token| adapter.piece(token)).collect())
            }
            Request::Tokenize { text, parses_special } => {
                self.tokens = adapter.tokenize(&text, parses_special);
                Response::Tokens(self.tokens.clone())
            }
            Request::Open { settings } => match adapter.prepare_context(&settings) {
                Err(cause) => Response::Unsupported(cause),
                Ok(()) if !adapter.open_context() => Response::Refused("llama.cpp gave up".into()),
                Ok(()) if !adapter.has_memory() => {
                    Response::Unsupported(format!("the model keeps no cache, so it {NOT_CAUSAL}"))
                }
                Ok(()) => Response::Done,
            },
            Request::Evaluate { batching, route, keep, observing } => self.evaluate(batching, &route, &keep, observing),
        }
    }

    fn list_tensors(&mut self, header: &[u8]) -> io::Result<Response> {
        // It has no name, so that an abort leaves nothing behind.
        let mut file = tempfile::tempfile()?;
        file.write_all(header).and_then(|()| file.rewind())?;
        self.adapter.prepare_model(&vec![("device".into(), "none".into())]).map_err(io::Error::other)?;
        Ok(match self.adapter.list_tensors(&files::path_of(&file)) {
            (Lesson::Taught, tensors) => Response::Tensors(tensors),
            (Lesson::NotCausal, _) => Response::Unsupported(format!("the model {NOT_CAUSAL}")),
            (Lesson::Refused | Lesson::CannotTeach, _) => Response::Refused("llama.cpp gave up".into()),
        })
    }

    fn evaluate(
        &mut self,
        batching: Batching,
        route: &Route,
        keep: &KeptRows,
        observing: Option<Observing>,
    ) -> Response {
        let (vocabulary, bos) = (self.adapter.vocabulary_size(), self.adapter.added_bos());
        let count = batching.chunks_in(self.tokens.len()) * batching.scored_per_chunk() as usize;
        let mut rows: Vec<Option<RowScore>> = vec![None; count];
        outbox::begin_evaluation();
        let mut feed = |llama: &mut dyn Llama| {
            evaluate(llama, &self.tokens, bos, batching, route, &mut |row, logits, next| {
                let bytes = little_endian(logits);
                let score = RowScore::of(logits, &bytes, next);
                rows[row] = Some(rows[row].map_or(score, |earlier| score.after(earlier)));
                // Getting a row is a call into llama.cpp too, and a long batch has thousands.
                outbox::call_ended();
                if keep.includes(row, count, vocabulary) {
                    let queued = outbox::queue(&Response::Row { row, logits: bytes.into() });
                    queued.map_err(|error| Halt::Refused(error.to_string()))?;
                }
                Ok(())
            })
        };
        let adapter = &mut self.adapter;
        let (fed, graph, audit) = match observing {
            None => (feed(adapter), None, None),
            Some(Observing::TraceFrom(position)) => {
                let mut tracer = Tracer::new(position);
                (feed(&mut Observed { adapter, observer: &mut tracer }), Some(tracer.finish()), None)
            }
            Some(Observing::Audit(Auditing::Fusion)) => {
                let mut unfused = Unfused::default();
                let first = feed(&mut Observed { adapter, observer: &mut unfused });
                let mut fused = unfused.into_fused();
                (first.and_then(|_| feed(&mut Observed { adapter, observer: &mut fused })), None, Some(fused.audit))
            }
            Some(Observing::Audit(auditing)) => {
                let auditor =
                    match self.auditor.take().map_or_else(|| WeightFile::open(&adapter.model).map(Auditor::new), Ok) {
                        Ok(auditor) => self.auditor.insert(auditor),
                        Err(error) => {
                            return Response::Unsupported(format!("the model's weights can't be read: {error}"));
                        }
                    };
                auditor.begin_run(auditing == Auditing::Export);
                (feed(&mut Observed { adapter, observer: auditor }), None, Some(std::mem::take(&mut auditor.audit)))
            }
        };
        let decode_nanos = std::mem::take(&mut self.adapter.decode_time).as_nanos() as u64;
        let halted = |halt| match halt {
            Halt::Refused(cause) => Response::Refused(cause),
            Halt::Unsupported(cause) => Response::Unsupported(cause),
        };
        fed.map_or_else(halted, |declined| Response::Scored {
            declined: declined.map(String::from),
            rows: rows.into_iter().flatten().collect(),
            vocabulary,
            decode_nanos,
            graph,
            audit: audit.map(Box::new),
        })
    }
}
