//! A run's route as statements of repro.c. The template defines `decode`, which they call.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::case::{Batching, Call, Case, Content, Draft, Run, Sequences, Span, Step};

/// More calls of one step than this become a loop.
const MAX_STRAIGHT_CALLS: usize = 2;
pub const CLEAR: &str = "llama_memory_clear(memory, true);";

/// What a case needs of `decode`. Each need is one more parameter.
#[derive(Clone, Copy, Serialize)]
pub struct Needs {
    /// The statements run in a loop over `chunk`.
    pub chunks: bool,
    /// Some tokens are a draft, or are decoded again.
    pub contents: bool,
    pub shifts: bool,
    /// Some call holds several sequences.
    pub shared_calls: bool,
}

impl Needs {
    pub fn of(case: &Case) -> Needs {
        let any_step = |test: fn(&Step) -> bool| case.runs().flat_map(|run| &run.route.steps).any(test);
        let beside = case.runs().any(|run| run.route.shares_calls());
        Needs {
            chunks: case.runs().any(|run| run.batching().chunks != Some(1) || !run.prelude.is_empty()),
            contents: beside || any_step(|step| matches!(step, Step::Draft(_) | Step::Remove { .. })),
            shifts: any_step(|step| matches!(step, Step::Shift { .. })),
            shared_calls: beside || case.runs().any(|run| together(run) > 1),
        }
    }
}

/// The chunks that one pass of a run's statements decodes.
pub fn together(run: &Run) -> u32 {
    if run.route.is_plain() { run.batching().busy_sequences().max(1) } else { 1 }
}

/// `refused` names the exit code for a call that llama.cpp refuses.
pub fn statements(run: &Run, needs: Needs, refused: &'static str) -> Vec<String> {
    let batching = run.batching();
    let sequences = Sequences::new(batching, true);
    let mut writer = Writer { sequences, batching, needs, refused, declared: BTreeSet::new(), lines: Vec::new() };
    if run.route.is_plain() {
        writer.plain(together(run));
    }
    if run.route.steps.iter().any(|step| matches!(step, Step::Shift { .. })) {
        writer.lines.extend(CAN_SHIFT.map(String::from));
    }
    for step in &run.route.steps {
        writer.step(step);
    }
    writer.lines
}

/// Learned absolute positions are part of the cached values, so no shift can be exact there.
const CAN_SHIFT: [&str; 2] = [
    "bool relative = llama_model_rope_type(model) != LLAMA_ROPE_TYPE_NONE || llama_model_is_recurrent(model);",
    "bool can_shift = relative && llama_memory_can_shift(memory);",
];

pub fn indented(lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("    {line}"))
}

struct Writer {
    sequences: Sequences,
    batching: Batching,
    needs: Needs,
    refused: &'static str,
    declared: BTreeSet<&'static str>,
    lines: Vec<String>,
}

impl Writer {
    fn plain(&mut self, together: u32) {
        let end = self.batching.chunk;
        let text = Span { sequence: 0, positions: 0..end, start: 0, content: Content::Text };
        if together == 1 {
            return self.lines.extend(self.in_calls(&text, self.batching.batch));
        }
        let rest = self.last_arguments(&text);
        self.lines.extend([
            format!("int last = (chunk + {together} < result.n_chunks ? {together} : result.n_chunks - chunk) - 1;"),
            format!("for (int i = 0; i < last; i++) decode(chunk + i, 0, {end}, i{rest}, LATER);"),
            format!("decode(chunk + last, 0, {end}, last{rest}, NOW);"),
        ]);
    }

    fn step(&mut self, step: &Step) {
        let before = self.sequences.clone();
        let calls = self.sequences.apply(step).unwrap_or_default();
        match *step {
            Step::Decode { sequence, calls: ref sizes, beside, .. } if calls.len() > MAX_STRAIGHT_CALLS => {
                let held = before.held(sequence);
                let positions = held.text..self.sequences.held(sequence).text;
                let text = Span { sequence, positions, start: held.start, content: Content::Text };
                let largest = [self.batching.batch - beside.map_or(0, |draft| draft.tokens)];
                let lines = match (if sizes.is_empty() { &largest } else { &sizes[..] }, beside) {
                    ([size], None) => self.in_calls(&text, *size),
                    (sizes, _) => self.in_turns(&text, sizes, beside, &before),
                };
                self.lines.extend(lines);
            }
            Step::Draft(_) => self.lines.extend(self.in_batches(calls)),
            _ => calls.into_iter().for_each(|call| self.call(call)),
        }
    }

    fn last_arguments(&self, span: &Span) -> String {
        let content = match span.content {
            _ if !self.needs.contents => "",
            Content::Text => ", TEXT",
            Content::Repeated => ", AGAIN",
            Content::Draft => ", DRAFT",
        };
        match span.start {
            _ if !self.needs.shifts => content.into(),
            0 => format!("{content}, 0"),
            start => format!("{content}, can_shift ? {start} : 0"),
        }
    }

    /// A call of `decode`, for the positions that `range` gives in C.
    fn feed(&self, when: &str, range: &str, span: &Span) -> String {
        let chunk = if self.needs.chunks { "chunk, " } else { "" };
        let when = if self.needs.shared_calls { format!(", {when}") } else { String::new() };
        format!("decode({chunk}{range}, {}{}{when});", span.sequence, self.last_arguments(span))
    }

    fn in_calls(&self, span: &Span, size: u32) -> Vec<String> {
        let (from, to) = (span.positions.start, span.positions.end);
        if span.positions.len().div_ceil(size as usize) <= MAX_STRAIGHT_CALLS {
            let call = |from: u32| self.feed("NOW", &format!("{from}, {}", to.min(from + size)), span);
            return (from..to).step_by(size as usize).map(call).collect();
        }
        let end = if (to - from) % size == 0 { String::new() } else { format!(" < {to} ? at + {size} : {to}") };
        let call = self.feed("NOW", &format!("at, at + {size}{end}"), span);
        vec![format!("for (int at = {from}; at < {to}; at += {size})"), format!("    {call}")]
    }

    /// Calls whose sizes take turns, each perhaps after a draft of another sequence.
    fn in_turns(&self, text: &Span, sizes: &[u32], beside: Option<Draft>, before: &Sequences) -> Vec<String> {
        let (from, to) = (text.positions.start, text.positions.end);
        let mut body = Vec::new();
        let size = match sizes {
            [size] => size.to_string(),
            _ => {
                let list = sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
                body.push(format!("size = (int[]){{{list}}}[call % {}];", sizes.len()));
                "0".into()
            }
        };
        body.extend(beside.map(|Draft { sequence, tokens }| {
            let held = before.held(sequence);
            let draft = Span { sequence, positions: 0..0, start: held.start, content: Content::Draft };
            let first = if held.end() > 0 { format!("{} + ", held.end()) } else { String::new() };
            self.feed("LATER", &format!("{first}call * {tokens}L, {first}(call + 1) * {tokens}L"), &draft)
        }));
        body.push(self.feed("NOW", &format!("at, at + size < {to} ? at + size : {to}"), text));
        let head = format!("for (int at = {from}, call = 0, size = {size}; at < {to}; at += size, call++) {{");
        [head].into_iter().chain(indented(body)).chain(["}".into()]).collect()
    }

    /// Decode calls that are as large as a batch allows.
    fn in_batches(&self, calls: Vec<Call>) -> Vec<String> {
        let mut whole: Vec<Span> = Vec::new();
        for span in calls.into_iter().flat_map(|call| if let Call::Decode(spans) = call { spans } else { Vec::new() }) {
            match whole.last_mut() {
                Some(last) if (last.sequence, last.content) == (span.sequence, span.content) => {
                    last.positions.end = span.positions.end;
                }
                _ => whole.push(span),
            }
        }
        whole.iter().flat_map(|span| self.in_calls(span, self.batching.batch)).collect()
    }

    /// The type, the first time that a variable of it is assigned.
    fn declare(&mut self, kind: &'static str) -> &'static str {
        if self.declared.insert(kind) { kind } else { "" }
    }

    fn call(&mut self, call: Call) {
        let refused = self.refused;
        let checked = |call: String, doing: &str| format!("if (!{call}) stop({refused}, \"{doing} failed\");");
        let lines = match call {
            Call::Decode(spans) => {
                let feed = |(index, span): (usize, &Span)| {
                    let when = if index + 1 < spans.len() { "LATER" } else { "NOW" };
                    self.feed(when, &format!("{}, {}", span.positions.start, span.positions.end), span)
                };
                spans.iter().enumerate().map(feed).collect()
            }
            Call::Remove { sequence, from } => self.removal(sequence, from),
            Call::Copy { from, to } => vec![format!("llama_memory_seq_cp(memory, {from}, {to}, -1, -1);")],
            Call::Save { sequence } => vec![
                format!("{}bytes = llama_state_seq_get_size(context, {sequence});", self.declare("size_t ")),
                format!("{}state = malloc(bytes);", self.declare("uint8_t *")),
                checked(format!("llama_state_seq_get_data(context, state, bytes, {sequence})"), "saving"),
            ],
            Call::Clear => vec![CLEAR.into()],
            Call::Restore { sequence } => {
                vec![checked(format!("llama_state_seq_set_data(context, state, bytes, {sequence})"), "restoring")]
            }
            Call::Shift { sequence, by } => {
                vec![format!("if (can_shift) llama_memory_seq_add(memory, {sequence}, -1, -1, {by});")]
            }
        };
        self.lines.extend(lines);
    }

    /// llama.cpp may refuse, and a window cache may have recycled cells that are needed again.
    fn removal(&mut self, sequence: u32, from: u32) -> Vec<String> {
        let start = self.sequences.held(sequence).start;
        let from = if start > 0 { format!("(can_shift ? {from} : {})", from - start) } else { from.to_string() };
        let oldest = format!("oldest = llama_memory_seq_pos_min(memory, {sequence});");
        let mut lines = vec![
            format!("{}removed = llama_memory_seq_rm(memory, {sequence}, {from}, -1);", self.declare("bool ")),
            format!("{}{oldest}", self.declare("int window = llama_model_n_swa(model), ")),
            format!("if (!removed || (window > 0 && oldest != 0 && (oldest < 0 || oldest > {from} - window))) {{"),
        ];
        let clear = format!("{CLEAR} /* refused, or the window's cells are gone: start again */");
        lines.extend(indented([clear].into_iter().chain(self.in_batches(self.sequences.refill()))));
        lines.push("}".into());
        lines
    }
}
