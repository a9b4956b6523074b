//! Pipes that are waited on for a limited time. An anonymous pipe can't be polled here, so a thread tends each.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, SendTimeoutError, Sender, bounded};
use tempfile::NamedTempFile;

const PIECE_BYTES: usize = 64 << 10;
const PIECES: usize = 4;

/// A read that can't begin within the time limit fails with `TimedOut`.
pub struct Reader {
    pieces: Receiver<Vec<u8>>,
    piece: Cursor<Vec<u8>>,
    limit: Duration,
}

impl Reader {
    pub fn new(mut pipe: impl Read + Send + 'static, limit: Duration) -> io::Result<Reader> {
        let (sender, pieces) = bounded(PIECES);
        std::thread::Builder::new().spawn(move || {
            let mut bytes = vec![0; PIECE_BYTES];
            while pipe.read(&mut bytes).is_ok_and(|read| read > 0 && sender.send(bytes[..read].to_vec()).is_ok()) {}
        })?;
        Ok(Reader { pieces, piece: Cursor::default(), limit })
    }
}

impl Read for Reader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            match self.pieces.recv_timeout(self.limit) {
                Ok(piece) => self.piece = Cursor::new(piece),
                Err(RecvTimeoutError::Timeout) => return Err(ErrorKind::TimedOut.into()),
                Err(RecvTimeoutError::Disconnected) => {}
            }
        }
        self.piece.read(bytes)
    }
}

/// The same for a write.
pub struct Writer {
    pieces: Sender<Vec<u8>>,
    limit: Duration,
}

impl Writer {
    pub fn new(mut pipe: impl Write + Send + 'static, limit: Duration) -> io::Result<Writer> {
        let (pieces, receiver) = bounded::<Vec<u8>>(PIECES);
        std::thread::Builder::new().spawn(move || receiver.iter().try_for_each(|piece| pipe.write_all(&piece)))?;
        Ok(Writer { pieces, limit })
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        match self.pieces.send_timeout(piece.to_vec(), self.limit) {
            Ok(()) => Ok(piece.len()),
            Err(SendTimeoutError::Timeout(_)) => Err(ErrorKind::TimedOut.into()),
            Err(SendTimeoutError::Disconnected(_)) => Err(ErrorKind::BrokenPipe.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A program's input, which is its standard input too, and its results, each under a name that it can open.
pub struct Exchange {
    pub input: OsString,
    pub output: OsString,
    pub results: Growing,
    _input: NamedTempFile,
}

/// A file that is read as it is written. At its end a read times out, since more may come.
pub struct Growing(NamedTempFile, Duration);

impl Exchange {
    pub fn with(command: &mut Command, input: &[u8], scratch: &Path, limit: Duration) -> io::Result<Exchange> {
        let (mut file, results) = (NamedTempFile::new_in(scratch)?, NamedTempFile::new_in(scratch)?);
        file.write_all(input)?;
        command.stdin(File::open(file.path())?);
        let [input, output] = [&file, &results].map(|file| file.path().into());
        Ok(Exchange { input, output, results: Growing(results, limit), _input: file })
    }
}

impl Read for Growing {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let start = Instant::now();
        while start.elapsed() < self.1 {
            match self.0.read(bytes)? {
                0 => std::thread::sleep(self.1 / 16),
                read => return Ok(read),
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
