//! A worker's way to its parent. While llama.cpp decodes, it carries signs of life, which tell a hang from a long run.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::protocol::{self, Response};

const PULSE_PERIOD: Duration = Duration::from_millis(250);
const BUFFER_BYTES: usize = 128 << 10;

struct Outbox {
    pipe: BufWriter<File>,
    /// When each kind of sign was last sent in this evaluation.
    call: Option<Instant>,
    operation: Option<Instant>,
}

/// A static, since llama.cpp calls back without any state of ours.
static OUTBOX: Mutex<Option<Outbox>> = Mutex::new(None);

pub fn connect(pipe: File) {
    let outbox = Outbox { pipe: BufWriter::with_capacity(BUFFER_BYTES, pipe), call: None, operation: None };
    *OUTBOX.lock().unwrap_or_else(PoisonError::into_inner) = Some(outbox);
}

fn with(work: impl FnOnce(&mut Outbox) -> io::Result<()>) -> io::Result<()> {
    OUTBOX.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map_or(Ok(()), work)
}

/// It goes with the next message that is sent, or sooner.
pub fn queue(response: &Response) -> io::Result<()> {
    with(|outbox| protocol::send(&mut outbox.pipe, response))
}

pub fn send(response: &Response) -> io::Result<()> {
    queue(response).and_then(|()| with(|outbox| outbox.pipe.flush()))
}

/// The first operation is told at once, since only then may the parent expect more.
pub fn begin_evaluation() {
    let _ = with(|outbox| {
        (outbox.call, outbox.operation) = (Some(Instant::now()), None);
        Ok(())
    });
}

// A closed pipe shows when the answer is sent.
pub fn call_ended() {
    let _ = with(|outbox| pulse(&mut outbox.pipe, &mut outbox.call, &Response::CallEnded));
}

pub fn operation_ended() {
    let _ = with(|outbox| pulse(&mut outbox.pipe, &mut outbox.operation, &Response::OperationEnded));
}

fn pulse(pipe: &mut impl Write, last: &mut Option<Instant>, sign: &Response) -> io::Result<()> {
    if last.is_some_and(|last| last.elapsed() < PULSE_PERIOD) {
        return Ok(());
    }
    *last = Some(Instant::now());
    protocol::send(pipe, sign).and_then(|()| pipe.flush())
}
