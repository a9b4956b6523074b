//! A worker's signs of life while it decodes, which let the parent tell a hang from a long run in seconds.

use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::protocol::{self, Response};

const PERIOD: Duration = Duration::from_millis(250);

struct Pulse {
    socket: UnixStream,
    /// When each kind of sign was last sent in this evaluation.
    call: Option<Instant>,
    operation: Option<Instant>,
}

static PULSE: Mutex<Option<Pulse>> = Mutex::new(None);

pub fn connect(socket: UnixStream) {
    if let Ok(mut pulse) = PULSE.lock() {
        *pulse = Some(Pulse { socket, call: None, operation: None });
    }
}

/// The first operation is told at once, since only then may the parent expect more.
pub fn begin_evaluation() {
    with(|pulse| (pulse.call, pulse.operation) = (Some(Instant::now()), None));
}

pub fn call_ended() {
    with(|pulse| beat(&mut pulse.socket, &mut pulse.call, &Response::CallEnded));
}

pub extern "C" fn operation_ended() {
    with(|pulse| beat(&mut pulse.socket, &mut pulse.operation, &Response::OperationEnded));
}

fn with(work: impl FnOnce(&mut Pulse)) {
    if let Ok(Some(pulse)) = PULSE.lock().as_deref_mut() {
        work(pulse);
    }
}

fn beat(socket: &mut UnixStream, last: &mut Option<Instant>, sign: &Response) {
    if last.is_none_or(|last| last.elapsed() >= PERIOD) {
        *last = Some(Instant::now());
        // A closed socket shows when the answer is sent.
        let _ = protocol::send(socket, sign);
    }
}
