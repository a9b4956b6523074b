//! The pipes to one pplfuzz behind a runner. It watches its own workers, so all that can go wrong here is the way there.

use std::io::{self, BufReader, Read, Write};
use std::process::Command;
use std::time::Duration;

use super::protocol::{HOST_ARGUMENT, Request, Response};
use crate::error::{Error, IoContext, Result};
use crate::result::{Logits, Stop};
use crate::sys::{Child, interrupt, pipe, terminal};
use crate::target::watch::TICK;
use crate::target::{Setup, process};
use crate::worker::protocol;

/// The other end gives a sign of life each second. Only time spent waiting counts.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// Why a request got no answer of the kind wanted.
pub enum Trouble {
    Lost(String),
    Stop(Stop),
}

impl<T: Into<Stop>> From<T> for Trouble {
    fn from(stop: T) -> Trouble {
        Trouble::Stop(stop.into())
    }
}

pub struct Connection {
    child: Child,
    requests: Patient<pipe::Writer>,
    responses: BufReader<Patient<pipe::Reader>>,
}

/// A pipe that is tried again each tick.
struct Patient<P>(P);

impl<P> Patient<P> {
    fn retry(&mut self, mut call: impl FnMut(&mut P) -> io::Result<usize>) -> io::Result<usize> {
        let ticks = LONGEST_SILENCE.as_millis() / TICK.as_millis();
        let mut tries = (0..ticks).take_while(|_| !interrupt::requested()).map(|_| call(&mut self.0));
        let is_timed_out =
            |result: &io::Result<usize>| matches!(result, Err(it) if it.kind() == io::ErrorKind::TimedOut);
        tries.find(|result| !is_timed_out(result)).unwrap_or(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<P: Read> Read for Patient<P> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.retry(|pipe| pipe.read(bytes))
    }
}

impl<P: Write> Write for Patient<P> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|pipe| pipe.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Connection {
    /// `words` end with the pplfuzz of that machine.
    pub fn open(words: &[String], setup: &Setup) -> Result<Connection, Trouble> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg(HOST_ARGUMENT);
        let (child, input, output) = Child::spawn_piped(command, &setup.cache)?;
        let requests = Patient(pipe::Writer::new(input, TICK).cannot("make a pipe for", &words[0])?);
        let responses = Patient(pipe::Reader::new(output, TICK).cannot("make a pipe for", &words[0])?);
        let mut connection = Connection { child, requests, responses: BufReader::with_capacity(128 << 10, responses) };
        // If this fails, so does the next, which tells why.
        let _ = protocol::greet(&mut connection.requests);
        let version = protocol::greeting(&mut connection.responses).map_err(|error| connection.lost(error))?;
        if version != protocol::VERSION {
            let ours = protocol::VERSION;
            return Err(Trouble::Lost(format!(
                "it speaks version {version} of pplfuzz's protocol, and this pplfuzz speaks {ours}; use the same release for both"
            )));
        }
        let runner = words[..words.len() - 1].to_vec();
        connection.ask(&Request::Start { runner, engine: setup.engine, verbose: setup.verbose }, None)?;
        Ok(connection)
    }

    pub fn is_open(&mut self) -> bool {
        self.child.is_running()
    }

    fn lost(&mut self, error: io::Error) -> Trouble {
        if let Err(interrupted) = interrupt::check() {
            return interrupted.into();
        }
        if error.kind() == io::ErrorKind::TimedOut {
            return Trouble::Lost(format!("nothing came for {} s", LONGEST_SILENCE.as_secs()));
        }
        self.child.wait_at_most(TICK * 10);
        Trouble::Lost(process::last_lines(&self.child.output(4096)).pop().unwrap_or("it ended without a word".into()))
    }

    /// For a request that isn't answered.
    pub fn tell(&mut self, request: &Request) -> Result<(), Trouble> {
        protocol::send(&mut self.requests, request).map_err(|error| self.lost(error))
    }

    /// Any rows that come before the answer go to `logits`.
    pub fn ask(&mut self, request: &Request, mut logits: Option<&mut Logits>) -> Result<Response, Trouble> {
        self.tell(request)?;
        loop {
            match protocol::receive(&mut self.responses).map_err(|error| self.lost(error))? {
                Response::Alive => {}
                Response::Log(text) => terminal::log(&text),
                Response::Row { row, logits: bytes } => logits.iter_mut().try_for_each(|it| it.insert(row, &bytes))?,
                Response::Failed(json) => {
                    return Err(serde_json::from_str(&json).map_or_else(|_| garbled(), |it| Stop::Failed(it).into()));
                }
                Response::Error { message, is_bad_input } => {
                    let message = format!("behind the runner: {message}");
                    return Err(if is_bad_input { Error::Input(message) } else { Error::Unusable(message) }.into());
                }
                answer => return Ok(answer),
            }
        }
    }
}

pub fn garbled() -> Trouble {
    Trouble::Lost("it answered with nonsense".into())
}
