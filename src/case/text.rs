//! The bytes that a run tokenizes.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// Cheap to clone, since most runs of a case share one text.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Text(Arc<[u8]>);

impl Text {
    /// With a letter for each byte that is no printable ASCII.
    pub fn in_ascii(&self) -> Text {
        let is_kept = |byte: u8| byte.is_ascii_graphic() || b" \n".contains(&byte);
        Vec::from_iter(self.iter().map(|&byte| if is_kept(byte) { byte } else { b'a' + byte % 26 })).into()
    }

    /// What `llama-perplexity -f` makes of a file: it drops one trailing LF, and nothing else.
    pub fn from_file_bytes(bytes: &[u8]) -> Text {
        bytes.strip_suffix(b"\n").unwrap_or(bytes).into()
    }

    /// The file from which `llama-perplexity -f` reads exactly this text.
    pub fn to_file_bytes(&self) -> Vec<u8> {
        [&self[..], if self.ends_with(b"\n") { &b"\n"[..] } else { b"" }].concat()
    }

    /// The first offset from `offset` on that isn't inside a UTF-8 character.
    pub fn boundary(&self, offset: usize) -> usize {
        (offset..self.len()).take(4).find(|&at| self[at] & 0xc0 != 0x80).unwrap_or((offset + 3).min(self.len()))
    }

    /// The bytes between two offsets, each moved forward to a character boundary.
    pub fn between(&self, start: usize, end: usize) -> &[u8] {
        let end = self.boundary(end);
        &self[self.boundary(start).min(end)..end]
    }
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Text {
    fn from(bytes: &[u8]) -> Text {
        Text(bytes.into())
    }
}

impl From<Vec<u8>> for Text {
    fn from(bytes: Vec<u8>) -> Text {
        Text(bytes.into())
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Text {
        text.as_bytes().into()
    }
}

/// A quoted, escaped preview that is safe to print on a terminal.
impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self.between(0, 48);
        write!(f, "{:?}", String::from_utf8_lossy(start))?;
        if start.len() < self.len() { write!(f, "... ({} bytes)", self.len()) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_survives_its_file() {
        for text in ["", "a", "a\n", "a\r\n", "\n\n", "\u{feff}a\0"] {
            assert_eq!(Text::from_file_bytes(&Text::from(text).to_file_bytes()), Text::from(text));
        }
    }

    #[test]
    fn cuts_fall_between_characters() {
        assert_eq!(Text::from("aé😀b").between(2, 4), "😀".as_bytes());
        assert_eq!(Text::from("a😀").between(0, 2), "a😀".as_bytes());
        assert_eq!(Text::from("ab").between(5, 9), b"");
    }
}
