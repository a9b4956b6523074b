//! A run's route as statements of repro.c, for the chunk `chunk`. The template defines the helpers that they call.

use crate::case::{Batching, Call, Content, Run, Sequences, Span, Step};

pub fn statements(run: &Run) -> Vec<String> {
    let batching = run.batching();
    if run.route.is_plain() {
        return plain(batching);
    }
    let shifts = run.route.steps.iter().any(|step| matches!(step, Step::Shift { .. }));
    let mut writer = Writer { sequences: Sequences::new(batching, true), batching, shifts, lines: Vec::new() };
    for step in &run.route.steps {
        writer.step(step);
    }
    writer.lines
}

fn plain(Batching { chunk: end, sequences, batch, .. }: Batching) -> Vec<String> {
    match sequences {
        1 => vec![format!("feed(chunk, 0, {end}, 0, {batch});")],
        _ => vec![
            format!(
                "for (int i = 0; i < {sequences} && chunk + i < header.n_chunks; i++) add(chunk + i, 0, {end}, i);"
            ),
            "decode();".into(),
        ],
    }
}

struct Writer {
    sequences: Sequences,
    batching: Batching,
    shifts: bool,
    lines: Vec<String>,
}

impl Writer {
    fn step(&mut self, step: &Step) {
        let before = self.sequences.clone();
        let calls = self.sequences.apply(step).unwrap_or_default();
        let Step::Decode { sequence, calls: sizes, beside, .. } = step else {
            return calls.into_iter().for_each(|call| self.lines.push(self.call(call)));
        };
        let (held, to) = (before.held(*sequence), self.sequences.held(*sequence).text);
        let (from, own) = (held.text, self.late(held.start));
        let sizes = match &sizes[..] {
            [] => vec![self.batching.batch - beside.map_or(0, |draft| draft.tokens)],
            sizes => sizes.to_vec(),
        };
        if let ([size], None) = (&sizes[..], beside) {
            return self.lines.push(format!("{own}feed(chunk, {from}, {to}, {sequence}, {size});"));
        }
        let list = sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
        self.lines.push(format!("for (int from = {from}, call = 0; from < {to}; call++) {{"));
        self.lines.push(format!("    int size = (int[]){{{list}}}[call % {}];", sizes.len()));
        self.lines.extend(beside.map(|draft| {
            let (other, tokens) = (before.held(draft.sequence), draft.tokens);
            let first = format!("{} + (long)call * {tokens}", other.end());
            let add = format!("add(chunk, {first}, {first} + {tokens}, {})", draft.sequence);
            format!("    {}decoy = true, {add}, decoy = false;", self.late(other.start))
        }));
        self.lines.push(format!("    {own}add(chunk, from, from + size < {to} ? from + size : {to}, {sequence});"));
        self.lines.extend(["    decode();", "    from += size;", "}"].map(String::from));
    }

    /// Sets what is added to each position. Where the memory can't shift, nothing is.
    fn late(&self, start: u32) -> String {
        if self.shifts { format!("late = can_shift() * {start}, ") } else { String::new() }
    }

    fn span(&self, Span { sequence, positions, start, content }: Span) -> String {
        let add = format!("{}add(chunk, {}, {}, {sequence})", self.late(start), positions.start, positions.end);
        match content {
            Content::Text => add,
            Content::Repeated => format!("repeated = true, {add}, repeated = false"),
            Content::Draft => format!("decoy = true, {add}, decoy = false"),
        }
    }

    fn call(&self, call: Call) -> String {
        let refusing = |call: String, name: &str| format!("if (!{call}) stop(REFUSED, \"{name} failed\");");
        match call {
            Call::Decode(spans) => {
                spans.into_iter().map(|span| self.span(span) + ", ").collect::<String>() + "decode();"
            }
            Call::Remove { sequence, from } => {
                let start = self.sequences.held(sequence).start;
                let from =
                    if start > 0 { format!("{} + can_shift() * {start}", from - start) } else { from.to_string() };
                let refill: Vec<String> = self.sequences.refill().into_iter().map(|call| self.call(call)).collect();
                format!("if (!remove_from({sequence}, {from})) {{ {} }}", refill.join(" "))
            }
            Call::Copy { from, to } => format!("llama_memory_seq_cp(memory, {from}, {to}, -1, -1);"),
            Call::Save { sequence } => format!(
                "state = realloc(state, state_size = llama_state_seq_get_size(context, {sequence})); {}",
                refusing(format!("llama_state_seq_get_data(context, state, state_size, {sequence})"), "saving")
            ),
            Call::Clear => "llama_memory_clear(memory, true);".into(),
            Call::Restore { sequence } => {
                refusing(format!("llama_state_seq_set_data(context, state, state_size, {sequence})"), "restoring")
            }
            Call::Shift { sequence, by } => {
                format!("if (can_shift()) llama_memory_seq_add(memory, {sequence}, -1, -1, {by});")
            }
        }
    }
}
