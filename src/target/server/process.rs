//! One llama-server on a free port of the loopback address. It ends with this value, and with the thread that made it.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use serde_json::Value;
use tempfile::TempDir;
use ureq::Agent;

use crate::error::IoContext;
use crate::result::{Failure, FailureKind, Stage, Stop};
use crate::sys::{Child, Ending, terminal};
use crate::target::watch::{TICK, Watch};
use crate::target::{Setup, process};

const POLL: Duration = Duration::from_millis(4);
/// Another program may take the port between our choosing it and the server's binding it.
const PORT_TRIES: u32 = 4;
/// How long a server whose connection broke may take to end.
const DYING_TIME: Duration = Duration::from_secs(2);

pub struct Running {
    child: Child,
    client: Client,
    verbose: bool,
    /// For saved slots.
    _folder: TempDir,
}

#[derive(Clone)]
struct Client {
    agent: Agent,
    port: u16,
    /// It keeps others from this server, and us from another's.
    key: String,
}

pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Client {
    /// Without a body it is a GET. With `hangs_up`, only the reply's first byte is read.
    fn send(&self, path: &str, body: Option<&Value>, hangs_up: bool) -> Result<Reply, ureq::Error> {
        let (url, key) =
            (format!("http://{}:{}{path}", Ipv4Addr::LOCALHOST, self.port), format!("Bearer {}", self.key));
        let response = match body {
            Some(body) => self
                .agent
                .post(url)
                .header("Authorization", key)
                .content_type("application/json")
                .send(body.to_string()),
            None => self.agent.get(url).header("Authorization", key).call(),
        }?;
        let mut reply = Reply { status: response.status().as_u16(), body: Vec::new() };
        let most = if hangs_up && reply.status == 200 { 1 } else { u64::MAX };
        response.into_body().into_reader().take(most).read_to_end(&mut reply.body)?;
        Ok(reply)
    }
}

impl Running {
    pub fn start(
        command: impl Fn() -> Result<Command, Stop>,
        watch: impl Fn() -> Watch,
        setup: &Setup,
    ) -> Result<Running, Stop> {
        let mut tries = 1..PORT_TRIES;
        loop {
            let mut running = Running::spawn(command()?, setup)?;
            match running.wait_until_ready(watch()) {
                Ok(true) => return Ok(running),
                Ok(false) if tries.next().is_some() => {}
                Ok(false) => return Err(Stop::unsupported(Stage::Load, "llama-server could bind no port")),
                Err(stop) => return Err(stop),
            }
        }
    }

    fn spawn(mut command: Command, setup: &Setup) -> Result<Running, Stop> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let port = free.cannot("find a free port for", command.get_program())?.port();
        let folder = tempfile::tempdir_in(&setup.cache).cannot("make a folder in", &setup.cache)?;
        let key = format!("{:032x}", rand::random::<u128>());
        command.args(["--host", &Ipv4Addr::LOCALHOST.to_string(), "--port", &port.to_string(), "--api-key", &key]);
        command.arg("--slot-save-path").arg(folder.path()).stdin(Stdio::null());
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let client = Client { agent: config.max_idle_connections(0).build().into(), port, key };
        Ok(Running { child: Child::spawn(command, &setup.cache)?, client, verbose: setup.verbose, _folder: folder })
    }

    /// `false` where the port was taken.
    fn wait_until_ready(&mut self, mut watch: Watch) -> Result<bool, Stop> {
        let mut checked = Instant::now();
        while self.child.is_running() {
            // Until the server says that it listens, whatever answers on the port is another's.
            let log = self.child.output(1 << 20);
            if log.contains("listening")
                && self.exchange("/props", None, false, &mut watch, Stage::Load)?.is_ok_and(|it| it.status == 200)
            {
                return Ok(true);
            }
            std::thread::sleep(POLL);
            if checked.elapsed() >= TICK {
                checked = Instant::now();
                process::check(&self.child, &mut watch, Stage::Load)?;
            }
        }
        let log = self.child.output(1 << 20);
        if log.contains("couldn't bind") {
            return Ok(false);
        }
        if let Some(objection) = crate::target::tool::output::objection(&log) {
            return Err(Stop::unsupported(Stage::Load, objection));
        }
        let stage = if log.contains("failed to load model") && !log.contains("llama_context") {
            Stage::Load
        } else {
            Stage::Context
        };
        // The cause is among many other lines.
        let is_cause = |line: &&str| ["error", "fail", "requires", "does not"].iter().any(|word| line.contains(word));
        let causes = process::last_lines(&Vec::from_iter(log.lines().filter(is_cause)).join("\n"));
        let refusal = Failure::new(FailureKind::Refused, stage, "llama-server gave up".into(), causes);
        // Some servers go on to use the context that llama.cpp has rightly refused them.
        let is_refusal = refusal.kind == FailureKind::Unsupported || matches!(self.child.ending(), Ending::Exited(_));
        Err(if is_refusal { refusal } else { process::death(&mut self.child, stage) }.into())
    }

    /// Watches the server while another thread waits for its reply. That thread ends when the server does.
    fn exchange(
        &mut self,
        path: &str,
        body: Option<&Value>,
        hangs_up: bool,
        watch: &mut Watch,
        stage: Stage,
    ) -> Result<Result<Reply, ureq::Error>, Stop> {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let (client, path, body) = (self.client.clone(), path.to_owned(), body.cloned());
        std::thread::spawn(move || sender.send(client.send(&path, body.as_ref(), hangs_up)));
        loop {
            match receiver.recv_timeout(TICK) {
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Timeout) => process::check(&self.child, watch, stage)?,
                Err(RecvTimeoutError::Disconnected) => return Ok(Err(ureq::Error::ConnectionFailed)),
            }
        }
    }

    /// A reply with any status but one that says the server failed.
    pub fn post(&mut self, path: &str, body: &Value, hangs_up: bool, mut watch: Watch) -> Result<Reply, Stop> {
        let reply = self.exchange(path, Some(body), hangs_up, &mut watch, Stage::Decode)?;
        let refusal = |child: &Child, message: String, said: Option<String>| {
            let mut failure = process::failure(child, FailureKind::Refused, Stage::Decode, message);
            failure.log.retain(|line| !line.contains("error"));
            failure.log.extend(said.map(|said| format!("error: {said}")));
            Err(failure.into())
        };
        match reply {
            Ok(reply) if reply.status < 500 => Ok(reply),
            Ok(reply) => refusal(&self.child, format!("HTTP {}", reply.status), Some(reply.complaint())),
            Err(_) if self.child.wait_at_most(DYING_TIME) => Err(process::death(&mut self.child, Stage::Decode).into()),
            Err(error) => refusal(&self.child, "the server broke the connection".into(), Some(error.to_string())),
        }
    }
}

impl Reply {
    /// The message of an error.
    pub fn complaint(&self) -> String {
        let json: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        process::last_lines(json["error"]["message"].as_str().unwrap_or("no message")).join(" ")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.verbose {
            terminal::log(&self.child.output(1 << 20));
        }
    }
}
