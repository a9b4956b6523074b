//! A run's route as statements of repro.c. The template defines `decode`, which they call.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::case::{
    self, Batching, Call, Case, Content, ContextCall, Draft, Outputs, Run, Sequences, Span, State, Step,
};

/// More calls of one step than this become a loop.
const MAX_STRAIGHT_CALLS: usize = 2;
pub const CLEAR: &str = "llama_memory_clear(memory, true);";

/// What a case needs of `decode`. Each need is one more parameter.
#[derive(Clone, Copy, Serialize)]
pub struct Needs {
    /// The statements run in a loop over `chunk`.
    pub chunks: bool,
    /// Some tokens are a draft or a prompt.
    pub contents: bool,
    prompts: bool,
    pub shifts: bool,
    /// A call may be put together from several.
    pub shared_calls: bool,
    /// Some calls may fail.
    attempts: bool,
    aborts: bool,
    checkpoints: bool,
    embeddings: bool,
    adapter: bool,
    /// How often one row is taken, at most.
    pub takes: u32,
}

impl Needs {
    pub fn of(case: &Case) -> Needs {
        use Step::*;
        let any_step = |test: fn(&Step) -> bool| case.runs().flat_map(|run| &run.route.steps).any(test);
        let is_free_form = case.runs().any(|run| run.route.is_free_form());
        let beside = is_free_form || case.runs().any(|run| run.route.shares_calls());
        let prompts = any_step(|step| {
            matches!(step, Remove { .. } | RemoveFromAll { .. } | Cut { .. } | Rollback { .. } | Abort { .. })
                || matches!(step, Idle { call: case::Idle::RemoveNothing, .. })
                || matches!(step, Batch { outputs: Outputs::Last | Outputs::Few, .. })
        });
        Needs {
            chunks: case.runs().any(|run| run.batching().chunks != Some(1) || !run.prelude.is_empty()),
            contents: beside || prompts,
            prompts,
            shifts: any_step(|step| matches!(step, Shift { .. } | Cut { .. })),
            shared_calls: beside || case.runs().any(|run| together(run) > 1),
            attempts: any_step(|step| matches!(step, Abort { .. } | Overfill { .. })),
            aborts: any_step(|step| matches!(step, Abort { .. })),
            checkpoints: any_step(|step| matches!(step, Checkpoint { .. })),
            embeddings: any_step(|step| matches!(step, Embeddings { .. })),
            adapter: any_step(|step| matches!(step, Adapter { .. })),
            takes: [&case.a, &case.b].map(|run| run.route.most_takes(run.batching())).into_iter().max().unwrap_or(1),
        }
    }
}

/// The chunks that one pass of a run's statements decodes.
pub fn together(run: &Run) -> u32 {
    if run.route.is_plain() { run.batching().busy_sequences().max(1) } else { 1 }
}

/// `refused` names the exit code for a call that llama.cpp refuses. `model` is the argument with the model's path.
pub fn statements(run: &Run, needs: Needs, model: usize, refused: &'static str) -> Vec<String> {
    let batching = run.batching();
    let sequences = Sequences::new(batching, true);
    let mut writer = Writer { sequences, batching, needs, refused, declared: BTreeSet::new(), lines: Vec::new() };
    if run.route.is_plain() {
        writer.plain(together(run));
    }
    let shifts_by_zero = |step: &Step| matches!(step, Step::Idle { call: case::Idle::ShiftByZero, .. });
    if run.route.latest_start() > 0 || run.route.steps.iter().any(shifts_by_zero) {
        writer.lines.extend(CAN_SHIFT.map(String::from));
    }
    if run.route.steps.iter().any(|step| matches!(step, Step::Adapter { .. })) {
        writer.lines.push(format!("struct llama_adapter_lora *lora = load_lora(model, argv[{model}]);"));
    }
    for step in &run.route.steps {
        writer.step(step);
    }
    let closing = writer.sequences.close().into_iter().filter(|_| needs.chunks || needs.embeddings);
    let closing = writer.calls(closing.collect());
    [writer.lines, closing].concat()
}

/// Learned absolute positions are part of the cached values, so no shift can be exact there.
const CAN_SHIFT: [&str; 2] = [
    "bool relative = llama_model_rope_type(model) != LLAMA_ROPE_TYPE_NONE || llama_model_is_recurrent(model);",
    "bool can_shift = relative && llama_memory_can_shift(memory);",
];

pub fn indented(lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("    {line}"))
}

fn block(head: &str, body: Vec<String>) -> Vec<String> {
    [format!("{head} {{")].into_iter().chain(indented(body)).chain(["}".into()]).collect()
}

fn is_draft(span: &Span) -> bool {
    span.content == Content::Draft
}

struct Writer {
    sequences: Sequences,
    batching: Batching,
    needs: Needs,
    refused: &'static str,
    declared: BTreeSet<String>,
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
            Step::Batch { .. } => self.lines.extend(self.in_rounds(&calls)),
            // Where the memory can't shift, only the text is decoded.
            Step::Cut { .. } => {
                let (of_draft, rest) = calls.into_iter().partition(|call| call.spans().iter().any(is_draft));
                let (of_draft, rest) = (self.calls(of_draft), self.calls(rest));
                self.lines.extend(block("if (can_shift)", of_draft).into_iter().chain(rest));
            }
            _ => {
                let lines = self.calls(calls);
                self.lines.extend(lines);
            }
        }
    }

    fn last_arguments(&self, span: &Span) -> String {
        let content = match span.content {
            _ if !self.needs.contents => "",
            Content::Text => ", TEXT",
            Content::Prompt => ", PROMPT",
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
        block(&format!("for (int at = {from}, call = 0, size = {size}; at < {to}; at += size, call++)"), body)
    }

    /// One call, whose ranges `range` gives in C.
    fn one_call(&self, spans: &[Span], when: &str, range: impl Fn(usize, &Span) -> String) -> Vec<String> {
        let feed =
            |(index, span)| self.feed(if index + 1 < spans.len() { "LATER" } else { when }, &range(index, span), span);
        spans.iter().enumerate().map(feed).collect()
    }

    /// Calls of one shape become a loop.
    fn in_rounds(&self, calls: &[Call]) -> Vec<String> {
        let shape =
            |call: &Call| Vec::from_iter(call.spans().iter().map(|it| (it.sequence, it.content, it.positions.len())));
        let rounds = calls.chunk_by(|one, next| shape(one) == shape(next)).flat_map(|alike| match alike {
            [first, second, _, ..] => {
                let range = |index: usize, span: &Span| {
                    let stride = second.spans()[index].positions.start - span.positions.start;
                    format!("{} + {stride} * i, {} + {stride} * i", span.positions.start, span.positions.end)
                };
                block(&format!("for (int i = 0; i < {}; i++)", alike.len()), self.one_call(first.spans(), "NOW", range))
            }
            _ => alike.iter().flat_map(|call| self.one_call(call.spans(), "NOW", own_range)).collect(),
        });
        rounds.collect()
    }

    /// Decodes that go on with one another are as large as a batch allows, and may become a loop.
    fn calls(&mut self, calls: Vec<Call>) -> Vec<String> {
        let batch = self.batching.batch;
        let goes_on = |one: &Call, next: &Call| match (one, next) {
            (Call::Decode(one), Call::Decode(next)) => {
                matches!((&one[..], &next[..]), ([one], [next]) if one.content == next.content && one.positions.len() == batch as usize)
            }
            _ => false,
        };
        let lines = calls.chunk_by(goes_on).flat_map(|run| match run {
            [first, .., last] => {
                let [first, last] = [first, last].map(|call| &call.spans()[0]);
                self.in_calls(&Span { positions: first.positions.start..last.positions.end, ..*first }, batch)
            }
            _ => self.call(&run[0]),
        });
        lines.collect()
    }

    /// The variable, with its type the first time that it is assigned.
    fn declare(&mut self, kind: &str, name: &str) -> String {
        format!("{}{name}", if self.declared.insert(name.into()) { kind } else { "" })
    }

    fn checked(&self, call: &str, doing: &str) -> String {
        format!("if (!{call}) stop({}, \"{doing} failed\");", self.refused)
    }

    fn call(&mut self, call: &Call) -> Vec<String> {
        match call {
            Call::Decode(spans) => self.one_call(spans, "NOW", own_range),
            Call::Abort { span, after } => vec![
                format!("operations_left = {after}, llama_set_abort_callback(context, should_abort, NULL);"),
                self.feed("MAYBE", &own_range(0, span), span),
                "llama_set_abort_callback(context, NULL, NULL);".into(),
            ],
            Call::Overfill { sequence, beside } => self.overfilling(*sequence, beside),
            Call::Context(call) => self.context_call(call),
        }
    }

    fn overfilling(&self, sequence: u32, beside: &[Span]) -> Vec<String> {
        let filler = Span { sequence, positions: 0..0, start: 0, content: Content::Draft };
        let attempt = |range| self.feed("MAYBE", range, &filler).replace(';', "");
        let mut when_full = Vec::from_iter(beside.iter().map(|span| self.feed("LATER", &own_range(0, span), span)));
        when_full.push(self.checked(&attempt("at, at + 1"), "refusing a token with no slot"));
        let body = [
            "if (at + size > llama_n_ctx(context) + llama_n_batch(context)) break;".into(),
            "if (at + size > (uint32_t)llama_model_n_ctx_train(model)) break;".into(),
            format!("if ({} == 0) at += size;", attempt("at, at + size")),
        ];
        let head = format!("for (uint32_t at = 0, size = {}; size > 0;)", self.batching.batch);
        block(&head, [body.to_vec(), block("else if ((size /= 2) == 0)", when_full)].concat())
    }

    fn context_call(&mut self, call: &ContextCall) -> Vec<String> {
        let line = match *call {
            ContextCall::Remove { sequence, from } => {
                let start = self.sequences.held(sequence).start;
                let from =
                    if start > 0 { format!("(can_shift ? {from} : {})", from - start) } else { from.to_string() };
                let removal = format!(
                    "{} = llama_memory_seq_rm(memory, {sequence}, {from}, -1);",
                    self.declare("bool ", "removed")
                );
                return [vec![removal], self.unless_declined(sequence, &from, "")].concat();
            }
            ContextCall::Cut { sequence, ref range, end } => {
                let (from, to, removed) = (range.start, range.end, self.declare("bool ", "removed"));
                let cutting = vec![
                    format!("{removed} = can_shift && llama_memory_seq_rm(memory, {sequence}, {from}, {to});"),
                    format!("if (removed) llama_memory_seq_add(memory, {sequence}, {to}, -1, -{});", to - from),
                ];
                return [cutting, self.unless_declined(sequence, &(end - (to - from)).to_string(), "can_shift")]
                    .concat();
            }
            ContextCall::Drop { sequence } => {
                self.checked(&format!("llama_memory_seq_rm(memory, {sequence}, -1, -1)"), "dropping a sequence")
            }
            ContextCall::Keep { sequence } => format!("llama_memory_seq_keep(memory, {sequence});"),
            ContextCall::Copy { from, to } => format!("llama_memory_seq_cp(memory, {from}, {to}, -1, -1);"),
            ContextCall::Save(state) => {
                let StateCalls { name, size, prefix, suffix, arguments } = StateCalls::of(state);
                return vec![
                    format!("{} = {prefix}get_size{suffix}(context{arguments});", self.declare("size_t ", &size)),
                    format!("{} = malloc({size});", self.declare("uint8_t *", &name)),
                    self.checked(&format!("{prefix}get_data{suffix}(context, {name}, {size}{arguments})"), "saving"),
                ];
            }
            ContextCall::Restore(state) => {
                let StateCalls { name, size, prefix, suffix, arguments } = StateCalls::of(state);
                self.checked(&format!("{prefix}set_data{suffix}(context, {name}, {size}{arguments})"), "restoring")
            }
            ContextCall::Clear => CLEAR.into(),
            ContextCall::Forget => "llama_memory_clear(memory, false);".into(),
            ContextCall::RemoveFromAll { from } => format!("llama_memory_seq_rm(memory, -1, {from}, -1);"),
            ContextCall::ReloadEmpty { sequence } => {
                return vec![
                    format!(
                        "{} = llama_state_seq_get_size(context, {sequence});",
                        self.declare("size_t ", "empty_bytes")
                    ),
                    format!("{} = malloc(empty_bytes);", self.declare("uint8_t *", "empty")),
                    format!("if (llama_state_seq_get_data(context, empty, empty_bytes, {sequence}))"),
                    format!("    llama_state_seq_set_data(context, empty, empty_bytes, {sequence});"),
                ];
            }
            ContextCall::InvalidBatches => {
                return vec![
                    format!("{} = llama_batch_init(1, 0, 1);", self.declare("struct llama_batch ", "invalid")),
                    self.checked("(llama_decode(context, invalid) < 0)", "refusing an empty batch"),
                    "invalid.token[0] = llama_vocab_n_tokens(llama_model_get_vocab(model)), invalid.n_tokens = 1;"
                        .into(),
                    "invalid.pos[0] = invalid.seq_id[0][0] = invalid.logits[0] = 0, invalid.n_seq_id[0] = 1;".into(),
                    self.checked("(llama_decode(context, invalid) < 0)", "refusing an unknown token"),
                ];
            }
            ContextCall::Shift { sequence, by } => {
                format!("if (can_shift) llama_memory_seq_add(memory, {sequence}, -1, -1, {by});")
            }
            ContextCall::Embeddings(on) => format!("llama_set_embeddings(context, embeddings = {on});"),
            ContextCall::Adapter(on) => format!("set_lora(lora, {on});"),
        };
        vec![line]
    }

    /// llama.cpp may refuse a removal, and a window cache may have recycled cells that are needed from `end` on.
    fn unless_declined(&mut self, sequence: u32, end: &str, condition: &str) -> Vec<String> {
        let oldest = self.declare("int window = llama_model_n_swa(model), ", "oldest");
        let is_declined = format!("!removed || (window > 0 && oldest != 0 && (oldest < 0 || oldest > {end} - window))");
        let is_declined = if condition.is_empty() { is_declined } else { format!("{condition} && ({is_declined})") };
        let mut refill = block(&format!("if ({is_declined})"), self.calls(self.sequences.refill(sequence)));
        refill[0] += " /* then start again */";
        [vec![format!("{oldest} = llama_memory_seq_pos_min(memory, {sequence});")], refill].concat()
    }
}

fn own_range(_: usize, span: &Span) -> String {
    format!("{}, {}", span.positions.start, span.positions.end)
}

/// The variables that hold a state, and what the names and arguments of its functions have.
struct StateCalls {
    name: String,
    size: String,
    prefix: &'static str,
    suffix: &'static str,
    arguments: String,
}

impl StateCalls {
    fn of(state: State) -> StateCalls {
        let (name, prefix, suffix, arguments) = match state {
            State::Whole => ("whole".into(), "llama_state_", "", String::new()),
            State::Sequence(sequence) => ("state".into(), "llama_state_seq_", "", format!(", {sequence}")),
            State::Checkpoint { sequence, on_device } => {
                let flags = if on_device { "ON_DEVICE" } else { "PARTIAL" };
                (format!("checkpoint_{sequence}"), "llama_state_seq_", "_ext", format!(", {sequence}, {flags}"))
            }
        };
        StateCalls { size: format!("{name}_bytes"), name, prefix, suffix, arguments }
    }
}
