//! A history of requests to llama-server, which is a route of its own kind. A grammar forces each generated token, so
//! the log-probabilities of a prompt that is the start of the chunk are rows of that chunk.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Batching;
use super::limits::MAX_STEPS;

/// Only the last positions of a chunk are scored, since each costs the server a vocabulary's worth of JSON.
const MOST_ROWS: u32 = 24;
const MAX_SLOTS: u32 = 64;
const MAX_PROMPTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct History {
    /// `-np`
    pub slots: u32,
    pub requests: Vec<Request>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    Complete(Completion),
    /// A streamed completion, whose connection is closed at its first answer.
    Cancel(Completion),
    /// To the one file that there is.
    Save {
        slot: u32,
    },
    Restore {
        slot: u32,
    },
    Erase {
        slot: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Completion {
    /// They go in one array, so that they are batched alike every time. All go on as the first does.
    pub prompts: Vec<Prompt>,
    /// `n_predict`
    pub predict: u32,
    /// `n_cmpl`
    pub completions: u32,
    /// `n_cache_reuse`
    #[serde(default)]
    pub reuse: u32,
    /// `id_slot`
    #[serde(default)]
    pub slot: Option<u32>,
}

/// The chunk's first `text` tokens, then a draft that differs from what follows them, then `resumed` more of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prompt {
    pub text: u32,
    #[serde(default)]
    pub draft: u32,
    #[serde(default)]
    pub resumed: u32,
}

impl Prompt {
    pub fn of_text(text: u32) -> Prompt {
        Prompt { text, draft: 0, resumed: 0 }
    }

    pub fn length(self) -> u32 {
        self.text.saturating_add(self.draft).saturating_add(self.resumed)
    }

    /// Where in the chunk's text it ends.
    pub fn end(self) -> u32 {
        self.text.saturating_add(self.resumed)
    }

    /// A draft is the chunk backwards, from its last token that differs from the text's next one. So no draft is ever
    /// taken for a longer prefix of the text. The first token is left out, as it may be a BOS.
    pub fn tokens(self, chunk: &[i32]) -> Vec<i32> {
        let (text, end) = (self.text as usize, self.end() as usize);
        let equal = chunk[1..].iter().rev().take_while(|token| **token == chunk[text]).count();
        let draft = chunk[1..].iter().rev().cycle().skip(equal).take(self.draft as usize);
        chunk[..text].iter().chain(draft).chain(&chunk[text..end]).copied().collect()
    }
}

impl Completion {
    pub fn new(prompt: Prompt, predict: u32) -> Completion {
        Completion { prompts: vec![prompt], predict, completions: 1, reuse: 0, slot: None }
    }

    /// For each answer and each of its tokens: the position of the chunk that it is a scored row of, if it is one.
    pub fn rows(&self, batching: Batching) -> Vec<Option<u32>> {
        let answers = self.prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, self.completions as usize));
        let rows = answers.flat_map(|prompt| {
            let is_text = move |index: u32| prompt.draft == 0 && (index == 0 || prompt.end() == self.prompts[0].end());
            let scored = (0..self.predict).map(move |index| is_text(index).then(|| prompt.end() - 1 + index));
            scored.map(move |position| position.filter(|position| *position >= History::first_scored(batching)))
        });
        rows.collect()
    }

    /// Whether tokens that have seen others may end up in a slot as if they were the start of the text.
    fn may_cut_text(&self) -> bool {
        self.reuse > 0 && self.prompts.iter().any(|prompt| prompt.text > 1 || prompt.draft == 0)
    }

    fn fits(&self, chunk: u32, slots: u32) -> bool {
        let fits = |prompt: &Prompt| prompt.text > 0 && prompt.length().saturating_add(self.predict) <= chunk;
        (1..=MAX_PROMPTS).contains(&self.prompts.len())
            && self.prompts.iter().all(fits)
            && self.predict > 0
            && (1..=slots).contains(&self.completions)
            && (self.completions == 1 || self.prompts.len() == 1)
            && self.slot.is_none_or(|slot| slot < slots)
    }

    fn cut_down(&mut self, chunk: u32, slots: u32) {
        for prompt in &mut self.prompts {
            prompt.text = prompt.text.clamp(1, chunk - 1);
            prompt.draft = prompt.draft.min(chunk - 1 - prompt.text);
            prompt.resumed = prompt.resumed.min(chunk - 1 - prompt.text - prompt.draft);
            self.predict = self.predict.clamp(1, chunk - prompt.length());
        }
        self.completions = self.completions.clamp(1, slots);
        self.slot = self.slot.map(|slot| slot % slots);
    }
}

impl Request {
    pub fn completion(&self) -> Option<&Completion> {
        if let Request::Complete(completion) | Request::Cancel(completion) = self { Some(completion) } else { None }
    }

    /// The server's word for it.
    pub fn action(&self) -> &'static str {
        match self {
            Request::Complete(_) | Request::Cancel(_) => "completion",
            Request::Save { .. } => "save",
            Request::Restore { .. } => "restore",
            Request::Erase { .. } => "erase",
        }
    }

    /// What it has beyond a plain completion, which a fault may need.
    fn features(&self) -> Vec<&'static str> {
        let has = |test: fn(&Completion) -> bool| self.completion().is_some_and(test);
        let features = [
            (has(|it| it.prompts.len() > 1), "several prompts in a request"),
            (matches!(self, Request::Erase { .. }), "erasing a slot"),
            (matches!(self, Request::Cancel(_)), "a cancelled request"),
            (matches!(self, Request::Restore { .. }), "restoring a slot"),
            (has(|it| it.completions > 1), "n_cmpl"),
            (has(|it| it.reuse > 0), "n_cache_reuse"),
        ];
        features.into_iter().filter_map(|(has, name)| has.then_some(name)).collect()
    }

    pub fn numbers_mut(&mut self) -> Vec<&mut u32> {
        let (Request::Complete(it) | Request::Cancel(it)) = self else { return Vec::new() };
        let lengths = it.prompts.iter_mut().flat_map(|it| [&mut it.text, &mut it.draft, &mut it.resumed]);
        lengths.chain([&mut it.predict, &mut it.reuse]).filter(|number| **number > 0).collect()
    }
}

impl History {
    pub const ANY_REQUEST: &str = "a request to llama-server";

    pub fn first_scored(batching: Batching) -> u32 {
        batching.first_scored().max((batching.chunk - 1).saturating_sub(MOST_ROWS))
    }

    /// One request that gives every row.
    pub fn alone(batching: Batching) -> History {
        History { slots: 1, requests: Vec::new() }.repaired(batching)
    }

    /// Its features, the most telling last.
    pub fn features(&self) -> Vec<&'static str> {
        [History::ANY_REQUEST].into_iter().chain(self.requests.iter().flat_map(Request::features)).collect()
    }

    /// The requests that have it lose it, or else go.
    pub fn without(&self, feature: &str) -> History {
        let plainer = |request: &Request| {
            let mut tries = vec![request.clone()];
            tries.extend(request.completion().into_iter().flat_map(Completion::simpler).map(Request::Complete));
            tries.into_iter().find(|it| feature != History::ANY_REQUEST && !it.features().contains(&feature))
        };
        History { slots: self.slots, requests: self.requests.iter().filter_map(plainer).collect() }
    }

    pub fn completions(&self) -> impl Iterator<Item = &Completion> {
        self.requests.iter().filter_map(Request::completion)
    }

    pub fn may_cut_text(&self) -> bool {
        self.completions().any(Completion::may_cut_text)
    }

    /// `-c`, with room in each slot for a chunk.
    pub fn context(&self, batching: Batching) -> u32 {
        self.slots * (batching.chunk + 8).next_multiple_of(256)
    }

    fn first_untaken(&self, batching: Batching) -> Option<u32> {
        let answered =
            self.requests.iter().filter(|it| matches!(it, Request::Complete(_))).filter_map(Request::completion);
        let taken = BTreeSet::from_iter(answered.flat_map(|completion| completion.rows(batching)).flatten());
        (History::first_scored(batching)..batching.chunk - 1).find(|position| !taken.contains(position))
    }

    fn is_legal(&self, index: usize, chunk: u32) -> bool {
        match &self.requests[index] {
            Request::Complete(completion) | Request::Cancel(completion) => completion.fits(chunk, self.slots),
            Request::Restore { .. } if !self.requests[..index].iter().any(|it| matches!(it, Request::Save { .. })) => {
                false
            }
            Request::Save { slot } | Request::Restore { slot } | Request::Erase { slot } => *slot < self.slots,
        }
    }

    /// Whether every request is valid, and every row of the one chunk is taken.
    pub fn fits(&self, batching: Batching) -> bool {
        batching.chunks == Some(1)
            && (1..=MAX_SLOTS.min(batching.batch)).contains(&self.slots)
            && self.requests.len() <= MAX_STEPS
            && (0..self.requests.len()).all(|index| self.is_legal(index, batching.chunk))
            && self.first_untaken(batching).is_none()
    }

    /// Requests are cut down or else left out, and a last one takes the rows that none has.
    pub fn repaired(&self, batching: Batching) -> History {
        let mut history = History { slots: self.slots.clamp(1, MAX_SLOTS.min(batching.batch)), requests: Vec::new() };
        for mut request in self.requests.iter().take(MAX_STEPS - 1).cloned() {
            match &mut request {
                Request::Complete(it) | Request::Cancel(it) => it.cut_down(batching.chunk, history.slots),
                Request::Save { slot } | Request::Restore { slot } | Request::Erase { slot } => *slot %= history.slots,
            }
            history.requests.push(request);
            if !history.is_legal(history.requests.len() - 1, batching.chunk) {
                history.requests.pop();
            }
        }
        let rest = |untaken: u32| Completion::new(Prompt::of_text(untaken + 1), batching.chunk - 1 - untaken);
        history.requests.extend(history.first_untaken(batching).map(rest).map(Request::Complete));
        history
    }
}

impl Completion {
    /// Each lacks one thing.
    pub fn simpler(&self) -> Vec<Completion> {
        let mut all = vec![
            Completion { reuse: 0, ..self.clone() },
            Completion { completions: 1, ..self.clone() },
            Completion { slot: None, ..self.clone() },
            Completion { prompts: self.prompts[..1].to_vec(), ..self.clone() },
        ];
        for (index, prompt) in self.prompts.iter().enumerate() {
            let instead = |prompts: &[Prompt]| [&self.prompts[..index], prompts, &self.prompts[index + 1..]].concat();
            let edited = [instead(&[]), instead(&[Prompt::of_text(prompt.length())])];
            all.extend(edited.map(|prompts| Completion { prompts, ..self.clone() }));
        }
        all.retain(|simpler| simpler != self && !simpler.prompts.is_empty());
        all
    }
}

impl fmt::Display for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.draft, self.resumed) {
            (0, _) => write!(f, "the first {} tokens", self.end()),
            (draft, 0) => write!(f, "the first {} tokens and a draft of {draft}", self.text),
            (draft, resumed) => write!(f, "the first {} tokens, a draft of {draft} and the next {resumed}", self.text),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, it) = match self {
            Request::Save { slot } => return write!(f, "save slot {slot}"),
            Request::Restore { slot } => return write!(f, "restore slot {slot}"),
            Request::Erase { slot } => return write!(f, "erase slot {slot}"),
            Request::Complete(completion) => ("complete", completion),
            Request::Cancel(completion) => ("start and cancel", completion),
        };
        let prompts = Vec::from_iter(it.prompts.iter().map(Prompt::to_string)).join(", beside ");
        write!(f, "{verb} {prompts} with n_predict {}", it.predict)?;
        let set = [
            ("n_cmpl", (it.completions > 1).then_some(it.completions)),
            ("n_cache_reuse", (it.reuse > 0).then_some(it.reuse)),
            ("id_slot", it.slot),
        ];
        set.into_iter().try_for_each(|(name, value)| value.map_or(Ok(()), |value| write!(f, ", {name} {value}")))
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "through llama-server -np {}", self.slots)?;
        self.requests.iter().try_for_each(|request| write!(f, "; {request}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Knob, Knobs};

    #[test]
    fn a_draft_never_starts_as_the_text_goes_on() {
        assert_eq!(Prompt { text: 2, draft: 6, resumed: 1 }.tokens(&[1, 5, 7, 8, 7, 7]), [1, 5, 8, 7, 5, 7, 7, 8, 7]);
    }

    #[test]
    fn only_tokens_that_follow_the_text_itself_are_rows() {
        let batching = Knobs::default().with(Knob::Chunk, 10).with(Knob::Chunks, 1).batching();
        let prompts = vec![Prompt::of_text(5), Prompt::of_text(7), Prompt { text: 4, draft: 1, resumed: 1 }];
        let completion = Completion { prompts, ..Completion::new(Prompt::of_text(1), 2) };
        assert_eq!(completion.rows(batching), [None, Some(5), Some(6), None, None, None]);
        let history = History { slots: 2, requests: vec![Request::Restore { slot: 0 }, Request::Complete(completion)] };
        let repaired = history.repaired(batching);
        assert!(!history.fits(batching) && repaired.fits(batching));
        assert_eq!(repaired.requests[1..], [Request::Complete(Completion::new(Prompt::of_text(8), 2))]);
    }
}
