//! The worker process: it holds a model, reads requests on standard input, and answers on standard output.

use std::io;
use std::path::Path;
use std::rc::Rc;

use super::auditor::Auditor;
use super::binding::{Api, Context, Model};
use super::feed::{Halt, Llama, evaluate};
use super::fusion::Unfused;
use super::observed::Observed;
use super::outbox;
use super::protocol::{self, Observing, Request, Response, Settings};
use super::trace::Tracer;
use super::weight_file::WeightFile;
use crate::case::{Batching, Route};
use crate::model::ByteOrder;
use crate::result::{Auditing, KeptRows, RowScore, little_endian};
use crate::sys::files::Lent;
use crate::sys::{libraries, own_process};

pub const WORKER_ARGUMENT: &str = "--pplfuzz-worker";

/// Workers are copies of the running program. Call this first in `main`: in a worker, it never returns.
pub fn serve_if_worker() {
    if std::env::args_os().nth(1).is_none_or(|argument| argument != WORKER_ARGUMENT) {
        return;
    }
    extern "C-unwind" fn serve_and_exit() -> ! {
        // The only way out is a closed pipe.
        let _ = serve();
        own_process::exit_at_once()
    }
    own_process::run_uncaught(serve_and_exit)
}

fn serve() -> io::Result<()> {
    let (mut requests, mut answers) = (io::stdin().lock(), own_process::become_worker()?);
    protocol::greet(&mut answers)?;
    if protocol::greeting(&mut requests)? != protocol::VERSION {
        return Ok(());
    }
    outbox::connect(answers);
    let Request::Start { library, layout, verbose, opens_devices } = protocol::receive(&mut requests)? else {
        return Ok(());
    };
    let api = match Api::start(library, layout, verbose) {
        Ok(api) => api,
        Err(cause) => return outbox::send(&Response::Unsupported(cause)),
    };
    if opens_devices {
        api.open_devices();
    }
    // It is never dropped, since freeing a model only takes time.
    let worker = Box::leak(Box::new(Worker { api, context: None, model: None, tokens: Vec::new(), auditor: None }));
    outbox::send(&Response::Started { libraries: libraries::loaded() })?;
    loop {
        outbox::send(&worker.answer(protocol::receive(&mut requests)?).unwrap_or_else(|halt| match halt {
            Halt::Refused(cause) => Response::Refused(cause),
            Halt::Unsupported(cause) => Response::Unsupported(cause),
        }))?;
    }
}

struct Worker {
    api: &'static Api,
    context: Option<Context>,
    model: Option<Rc<Model>>,
    tokens: Vec<i32>,
    auditor: Option<Auditor>,
}

fn unsupported(cause: impl ToString) -> Halt {
    Halt::Unsupported(cause.to_string())
}

impl Worker {
    fn model(&self) -> Result<&Rc<Model>, Halt> {
        self.model.as_ref().ok_or_else(|| unsupported("no model is loaded"))
    }

    fn unload(&mut self) {
        (self.context, self.auditor) = (None, None);
        self.model = None;
    }

    fn in_place_of_model(&mut self, header: &[u8]) -> Result<Lent, Halt> {
        self.unload();
        ByteOrder::NATIVE.of_header(header).and_then(|it| Lent::new(&it)).map_err(unsupported)
    }

    fn answer(&mut self, request: Request) -> Result<Response, Halt> {
        Ok(match request {
            Request::Start { .. } => return Err(unsupported("the worker has started already")),
            Request::Describe => Response::Described(self.api.describe()),
            Request::Probe { spent } => Response::Probed(self.api.probe(spent).map_err(unsupported)?),
            Request::Load { path, settings } => self.load(&path, &settings)?,
            Request::ListTensors { header } => {
                Response::Tensors(self.api.list_tensors(&self.in_place_of_model(&header)?.path())?)
            }
            Request::NameSize { header } => {
                Response::SizeName(self.api.name_size(&self.in_place_of_model(&header)?.path())?)
            }
            Request::Vocabulary => {
                let model = self.model()?;
                Response::Vocabulary((0..model.vocabulary_size()).map(|token| model.piece(token)).collect())
            }
            Request::Tokenize { text, parses_special } => {
                self.tokens = self.model()?.tokenize(&text, parses_special);
                Response::Tokens(self.tokens.clone())
            }
            Request::Open { settings } => {
                self.context = None;
                self.context = Some(Context::open(self.model()?, &settings)?);
                Response::Done
            }
            Request::Evaluate { batching, route, keep, observing } => {
                self.evaluate(batching, &route, &keep, observing)?
            }
        })
    }

    fn load(&mut self, path: &Path, settings: &Settings) -> Result<Response, Halt> {
        self.unload();
        match self.model.insert(Rc::new(self.api.load(path, settings)?)).adds_eos() {
            true => Err(unsupported("the model's vocabulary adds EOS, which llama-perplexity doesn't allow")),
            false => Ok(Response::Done),
        }
    }

    fn evaluate(
        &mut self,
        batching: Batching,
        route: &Route,
        keep: &KeptRows,
        observing: Option<Observing>,
    ) -> Result<Response, Halt> {
        let context = self.context.as_mut().ok_or_else(|| unsupported("no context is open"))?;
        let (vocabulary, bos) = (context.model.vocabulary_size(), context.model.added_bos());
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
        let (fed, graph, audit) = match observing {
            None => (feed(context), None, None),
            Some(Observing::TraceFrom(position)) => {
                let mut tracer = Tracer::new(position);
                (feed(&mut Observed { context, observer: &mut tracer }), Some(tracer.finish()), None)
            }
            Some(Observing::Audit(Auditing::Fusion)) => {
                let mut unfused = Unfused::default();
                let first = feed(&mut Observed { context, observer: &mut unfused });
                let mut fused = unfused.into_fused();
                (first.and_then(|_| feed(&mut Observed { context, observer: &mut fused })), None, Some(fused.audit))
            }
            Some(Observing::Audit(auditing)) => {
                let open = || WeightFile::open(&context.model.path).map(Auditor::new);
                let auditor = self.auditor.take().map_or_else(open, Ok);
                let auditor =
                    auditor.map_err(|error| unsupported(format!("the model's weights can't be read: {error}")))?;
                let auditor = self.auditor.insert(auditor);
                auditor.begin_run(auditing == Auditing::Export);
                (feed(&mut Observed { context, observer: auditor }), None, Some(std::mem::take(&mut auditor.audit)))
            }
        };
        let decode_nanos = std::mem::take(&mut context.decode_time).as_nanos() as u64;
        Ok(Response::Scored {
            declined: fed?.map(String::from),
            rows: rows.into_iter().flatten().collect(),
            vocabulary,
            decode_nanos,
            graph,
            audit: audit.map(Box::new),
        })
    }
}
