//! From `-f` to texts: a file as it is, or the prompts of the chat requests in it.

use std::io::Read;
use std::path::Path;

use super::sides::Sides;
use crate::case::{Knob, Model, Text, limits};
use crate::error::{Error, IoContext, Result, bad_input};
use crate::model::{ChatTemplate, Header, Request};
use crate::sys::host::expand_home;
use crate::sys::terminal::note;

/// Reads a text as `llama-perplexity -f` does.
pub fn read_text(path: &Path) -> Result<Text> {
    read_bytes(path).map(|bytes| Text::from_file_bytes(&bytes))
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    read_file(path).inspect(|bytes| note_encoding(path, bytes))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).cannot("read", path)?;
    file.take(limits::MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).cannot("read", path)?;
    if bytes.len() > limits::MAX_TEXT_BYTES {
        bad_input!("{} is over the limit of {} MiB for a text", path.display(), limits::MAX_TEXT_BYTES >> 20);
    }
    Ok(bytes)
}

fn note_encoding(path: &Path, bytes: &[u8]) {
    let zeros = |start: usize| bytes.iter().skip(start).step_by(2).take(256).filter(|byte| **byte == 0).count();
    let half_zeros = bytes.len() >= 8 && zeros(0).abs_diff(zeros(1)) > bytes.len().min(512) / 3;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || half_zeros {
        note!("{} looks like UTF-16; llama.cpp gets its bytes as they are, so save it as UTF-8", path.display());
    }
}

/// One file, before the model is known.
pub enum Input<'a> {
    Text(Text),
    Requests(&'a Path, Vec<Request>),
}

impl<'a> Input<'a> {
    pub fn read(path: &'a Path) -> Result<Input<'a>> {
        let bytes = read_file(path)?;
        let (json, ..) = encoding_rs::UTF_8.decode(&bytes);
        let is_named = |extension: &str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension));
        let is_named_json = is_named("json") || is_named("jsonl");
        match (!is_named("txt") && Request::are_in(&json)).then(|| Request::parse_all(&json)) {
            Some(Ok(requests)) => return Ok(Input::Requests(path, requests)),
            Some(Err(cause)) if is_named_json => {
                bad_input!("can't read the requests in {}: {cause}. Name it .txt to use it as text", path.display())
            }
            Some(Err(cause)) => note!("{} is used as plain text, and not as requests: {cause}", path.display()),
            None if is_named_json => note!("{} has no `messages` or `prompt`, so it is used as text", path.display()),
            None => note_encoding(path, &bytes),
        }
        Ok(Input::Text(Text::from_file_bytes(&bytes)))
    }

    /// There is at least one. For requests, the sides then parse special tokens, as a server does.
    pub fn texts(self, sides: &mut Sides) -> Result<Vec<Text>> {
        let (path, requests) = match self {
            Input::Text(text) => return Ok(vec![text]),
            Input::Requests(path, requests) => (path.display(), requests),
        };
        let template = template_of(sides, requests.iter().any(Request::is_chat))?;
        let prompt = |(number, request): (u32, &Request)| match template.prompt(request) {
            Ok(prompt) => Ok(Text::from(prompt.as_str())),
            Err(cause) => bad_input!("the chat template fails on request {number} of {path}: {cause}"),
        };
        let prompts = (1..).zip(&requests).map(prompt).collect::<Result<_>>()?;
        if requests.iter().any(Request::has_media) {
            sides.warn(format!("the images and sounds in {path} are not tested"));
        }
        match sides.builds.iter().all(|build| build.capabilities().has(Knob::ParseSpecial)) {
            true => sides.sides.iter_mut().for_each(|side| side.knobs.set(Knob::ParseSpecial, "on")),
            false => sides.warn(format!("the tool engine reads the special tokens of {path} as plain text")),
        }
        Ok(prompts)
    }

    /// For commands that take one text. A log's last request has the conversation at its longest.
    pub fn last_text(self, sides: &mut Sides) -> Result<Text> {
        let mut texts = self.texts(sides)?;
        if texts.len() > 1 {
            note!("the last of {} requests is used; `fuzz` takes them all", texts.len());
        }
        Ok(texts.pop().unwrap_or_default())
    }
}

fn template_of(sides: &Sides, is_needed: bool) -> Result<ChatTemplate> {
    let chat = if is_needed { sides.command.chat.clone() } else { Default::default() };
    let header = match &sides.models {
        Some([Model::File(path), _]) => Some(Header::read(path)?),
        _ => None,
    };
    let from_file = chat.template_file.as_deref().map(|path| read_file(Path::new(&expand_home(path)))).transpose()?;
    let source = from_file.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()).or(chat.template.clone());
    ChatTemplate::new(header.as_ref(), source, chat.template_arguments.as_deref()).map_err(Error::Input)
}
