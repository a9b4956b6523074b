//! The pplfuzz behind a runner: it opens a build on its own machine, and makes one side's runs on it.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::protocol::{HOST_ARGUMENT, Opened, Request, Response, Scored, SentModel, SentRun, Task};
use super::received::{Arriving, Shelf};
use crate::case::{Model, Run};
use crate::error::{Error, Exit, Result};
use crate::model::Header;
use crate::result::{Scores, Stop, little_endian};
use crate::sys::{Child, host, own_process, terminal};
use crate::target::{Build, Engine, Setup, help};
use crate::worker::protocol;

const PULSE_PERIOD: Duration = Duration::from_secs(1);

static IS_BUSY: AtomicBool = AtomicBool::new(false);

/// With nobody to hear, the process ends, and its workers with it.
fn send(response: &Response) {
    static WRITING: Mutex<()> = Mutex::new(());
    let _whole = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut pipe = BufWriter::new(io::stdout().lock());
    if protocol::send(&mut pipe, response).and_then(|()| pipe.flush()).is_err() {
        own_process::exit_at_once()
    }
}

/// It never returns in a program that a runner has started.
pub fn serve_if_host() {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == HOST_ARGUMENT) {
        // The only way out is a closed pipe.
        let _ = serve();
        own_process::exit_at_once()
    }
}

fn serve() -> io::Result<()> {
    let mut requests = io::stdin().lock();
    protocol::greet(&mut io::stdout())?;
    if protocol::greeting(&mut requests)? != protocol::VERSION {
        return Ok(());
    }
    let Request::Start { runner, engine, verbose } = protocol::receive(&mut requests)? else { return Ok(()) };
    terminal::divert_log(|text| send(&Response::Log(text.into())));
    Child::start_programs_through(&runner);
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(PULSE_PERIOD);
            IS_BUSY.load(Ordering::Relaxed).then(|| send(&Response::Alive));
        }
    });
    let setup = Setup::new(engine, verbose).inspect_err(|error| send(&complaint(error))).map_err(io::Error::other)?;
    let mut host = Host { shelf: Shelf::in_cache(&setup.cache), setup, open: None, arriving: Err(out_of_turn()) };
    send(&Response::Done);
    loop {
        let request = protocol::receive(&mut requests)?;
        IS_BUSY.store(true, Ordering::Relaxed);
        match host.answer(request) {
            Ok(answer) => answer.iter().for_each(send),
            Err(Stop::Failed(failure)) => send(&Response::Failed(serde_json::json!(failure).to_string())),
            Err(Stop::Error(error)) => send(&complaint(&error)),
        }
        IS_BUSY.store(false, Ordering::Relaxed);
    }
}

fn complaint(error: &Error) -> Response {
    Response::Error { message: error.to_string(), is_bad_input: error.exit() == Exit::BadInput }
}

fn out_of_turn() -> Error {
    Error::Unusable("a request came out of turn".into())
}

struct Host {
    setup: Arc<Setup>,
    shelf: Shelf,
    open: Option<(Arc<Build>, Box<dyn Engine>)>,
    /// A failure is kept until the last piece, since only that is answered.
    arriving: Result<Arriving>,
}

impl Host {
    fn answer(&mut self, request: Request) -> Result<Option<Response>, Stop> {
        Ok(Some(match request {
            Request::Start { .. } => return Err(out_of_turn().into()),
            Request::Help { program } => Response::Help(help::text_of(&host::expand_home(&program), &self.setup)?),
            Request::FirstMissing { builds } => Response::Missing(Build::first_missing(&builds)),
            Request::Open { build, environment } => {
                let build = Build::open(&host::expand_home(&build), &environment, &self.setup)?;
                let opened = opened(&build);
                self.open = Some((build.clone(), build.engine()));
                Response::Opened(opened.into())
            }
            Request::Describe => {
                Response::Described(serde_json::json!(self.open.as_ref().ok_or_else(out_of_turn)?.0.info()).to_string())
            }
            Request::HasModel { hash } => Response::HasModel(self.shelf.find(hash).is_some()),
            Request::BeginModel { hash, parts } => {
                self.arriving = self.shelf.begin(hash, parts);
                return Ok(None);
            }
            Request::Piece { part, bytes } => {
                let model = std::mem::replace(&mut self.arriving, Err(out_of_turn()));
                self.arriving = model.and_then(|model| model.add(part, &bytes).map(|()| model));
                return Ok(None);
            }
            Request::EndModel => {
                self.shelf.keep(std::mem::replace(&mut self.arriving, Err(out_of_turn()))?)?;
                Response::Done
            }
            Request::Work { task, restarts, timeout } => {
                let (_, engine) = self.open.as_mut().ok_or_else(out_of_turn)?;
                restarts.then(|| engine.restart());
                engine.set_timeout(timeout);
                work(&mut **engine, *task, &self.shelf)?
            }
        }))
    }
}

fn opened(build: &Build) -> Opened {
    let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
    Opened {
        capabilities: build.capabilities().clone(),
        has_server: build.has_server(),
        files: build.files().each_ref().map(|file| file.as_deref().map(text)),
        stamp: build.edition().iter().map(|(path, changed)| (text(path), *changed)).collect(),
        hardware: host::hardware(),
        available_memory: host::available_memory(),
    }
}

fn received(run: SentRun, shelf: &Shelf) -> Result<Run> {
    let model = match run.model {
        SentModel::Recipe(json) => serde_json::from_str(&json).ok().map(Model::Generated),
        SentModel::File { hash } => shelf.find(hash).map(Model::File),
    };
    Ok(Run {
        model: model.ok_or_else(|| Error::Unusable("a model has gone from the cache".into()))?,
        side: run.side.into(),
        text: run.text.into_vec().into(),
        route: run.route,
        prelude: run.prelude.into_iter().map(|earlier| received(earlier, shelf)).collect::<Result<_>>()?,
    })
}

fn work(engine: &mut dyn Engine, task: Task, shelf: &Shelf) -> Result<Response, Stop> {
    Ok(match task {
        Task::Nothing => Response::Done,
        Task::Tokenize(run) => Response::Tokens(engine.tokenize(&received(run, shelf)?)?.to_vec()),
        Task::Vocabulary(run) => Response::Vocabulary(engine.vocabulary(&received(run, shelf)?)?.to_vec()),
        Task::WantedTensors { side, header } => {
            Response::Tensors(engine.wanted_tensors(&side.into(), &parsed(&header)?)?)
        }
        Task::SizeName { side, header } => Response::SizeName(engine.size_name(&side.into(), &parsed(&header)?)?),
        Task::Run { run, options, trace_from } => {
            let (run, before) = (received(run, shelf)?, engine.decode_time());
            let outcome = match trace_from {
                None => Some((engine.run(&run, &options)?, None)),
                Some(from) => engine.trace(&run, &options, from)?.map(|(scores, graph)| (scores, Some(graph))),
            };
            let Some((scores, graph)) = outcome else { return Ok(Response::Scored(None)) };
            send_rows(&scores)?;
            let Scores { tokens, vocabulary, rows, names, declined, audit, exact, printed, .. } = scores;
            let (tokens, decode_time) = (tokens.to_vec(), engine.decode_time() - before);
            let scored =
                Scored { tokens, vocabulary, rows, names, declined, audit, exact, printed, graph, decode_time };
            Response::Scored(Some(scored.into()))
        }
    })
}

fn send_rows(scores: &Scores) -> Result<()> {
    let mut logits = vec![0.0; scores.vocabulary];
    for row in 0..scores.rows.len() {
        for take in 0..scores.logits.takes(row) {
            scores.logits.read(row, take, &mut logits)?;
            send(&Response::Row { row, logits: little_endian(&logits).into_owned().into() });
        }
    }
    Ok(())
}

fn parsed(header: &[u8]) -> Result<Header> {
    Header::parse(header).map_err(|error| Error::Unusable(error.to_string()))
}
