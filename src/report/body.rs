//! The body of `run_side` in repro.c. What both sides do is written once, so that their differences stand out.

use super::calls::{self, CLEAR, Needs, indented};
use super::settings::{context_settings, model_settings};
use crate::case::{Case, Knob, Model, Relation, Run, Text};

/// The columns left for a line of the body.
const WIDTH: usize = 116;

pub struct Body<'a> {
    pub case: &'a Case,
    /// In the order of the program's arguments.
    pub models: Vec<&'a Model>,
    pub texts: Vec<&'a Text>,
    pub needs: Needs,
    /// False where the fault comes before any context is made.
    pub decodes: bool,
    pub keeps_logits: bool,
    /// The names of the exit codes for a model that won't load, and for any other refusal.
    pub unloadable: &'static str,
    pub refused: &'static str,
}

impl Body<'_> {
    pub fn lines(&self) -> Vec<String> {
        let runs = [&self.case.a, &self.case.b];
        if self.case.runs().count() > 2 {
            return either(runs.map(|run| self.with_prelude(run)));
        }
        let mut lines = self.loading(runs);
        lines.extend(either(runs.map(|run| self.tokenizing(run))));
        if !self.decodes {
            return lines;
        }
        lines.extend(either(runs.map(|run| self.cutting(run, true))));
        lines.push("struct llama_context_params c = llama_context_default_params();".into());
        lines.extend(assignments(runs.map(context_settings)));
        lines.extend(
            (self.case.relation == Relation::Kernels).then(|| "if (side == 'b') c.cb_eval = each_node;".into()),
        );
        lines.push(self.opening());
        let mut steps = either(runs.map(|run| self.steps(run)));
        if self.needs.chunks && calls::together(runs[0]) != calls::together(runs[1]) {
            steps = either(runs.map(|run| self.for_each_chunk(run, self.steps(run))));
        } else if self.needs.chunks {
            steps = self.for_each_chunk(runs[0], steps);
        } else if !self.keeps_logits {
            // A worker starts so, and even this call may be the one that fails.
            steps.insert(0, CLEAR.into());
        }
        lines.extend(steps.iter().any(|line| line.contains("(memory")).then(|| MEMORY.into()));
        lines.extend(steps);
        lines
    }

    fn load(&self, run: &Run, parameters: &str) -> String {
        format!("model = llama_model_load_from_file(argv[{}], {parameters});", self.argument(run))
    }

    fn argument(&self, run: &Run) -> usize {
        1 + self.models.iter().position(|model| **model == run.model).unwrap_or(0)
    }

    /// `kind` is the type of `vocab`, unless that has been declared.
    fn loaded(&self, kind: &str) -> [String; 3] {
        [
            format!("if (!model) stop({}, \"this build can't load the model\");", self.unloadable),
            format!("{kind}vocab = llama_model_get_vocab(model);"),
            "result.n_vocab = llama_vocab_n_tokens(vocab), result.tokens = calloc(MAX_TOKENS, sizeof(llama_token));"
                .into(),
        ]
    }

    fn loading(&self, runs: [&Run; 2]) -> Vec<String> {
        let settings = runs.map(|run| model_settings(&run.side.knobs));
        let mut lines = Vec::new();
        if settings.iter().all(Vec::is_empty) {
            lines.extend(either(runs.map(|run| vec![self.load(run, "llama_model_default_params()")])));
        } else {
            lines.push("struct llama_model_params m = llama_model_default_params();".into());
            let loads = runs.map(|run| vec![self.load(run, "m")]);
            // An array that is written in place lives only until the end of its block.
            match settings.iter().flatten().all(|line| is_simple(line)) {
                true => lines.extend(assignments(settings).into_iter().chain(either(loads))),
                false => lines.extend(either([0, 1].map(|side| [&settings[side][..], &loads[side]].concat()))),
            }
        }
        match lines.last_mut().filter(|line| line.starts_with("model =")) {
            Some(load) => load.insert_str(0, "struct llama_model *"),
            None => lines.insert(0, "struct llama_model *model;".into()),
        }
        lines.extend(self.loaded("const struct llama_vocab *"));
        lines
    }

    fn tokenizing(&self, run: &Run) -> Vec<String> {
        let text = text_name(self.texts.iter().position(|text| **text == run.text).unwrap_or(0));
        let special = run.side.knobs.is(Knob::ParseSpecial, "on");
        vec![format!(
            "result.n_tokens = llama_tokenize(vocab, {text}, sizeof {text} - 1, result.tokens, MAX_TOKENS, true, {special});"
        )]
    }

    fn cutting(&self, run: &Run, counts: bool) -> Vec<String> {
        let batching = run.batching();
        let (size, most) = (batching.chunk, batching.chunks.map(|most| most.min(i32::MAX as u32)));
        let mut lines = Vec::new();
        let short = format!("if (result.n_tokens < {size}) stop(CANNOT_TELL, \"the text is shorter than a chunk\");");
        lines.extend(counts.then_some(short));
        match most {
            _ if !self.needs.chunks => {}
            None => lines.push(format!("result.n_chunks = result.n_tokens / {size};")),
            Some(most) => lines.push(format!(
                "result.n_chunks = result.n_tokens / {size} < {most} ? result.n_tokens / {size} : {most};"
            )),
        }
        if self.needs.chunks {
            lines
                .push("for (int chunk = 0; chunk < result.n_chunks && llama_vocab_get_add_bos(vocab); chunk++)".into());
            lines.push(format!("    result.tokens[chunk * {size}] = llama_vocab_bos(vocab);"));
        }
        if counts && self.keeps_logits {
            let rows = if self.needs.chunks { "result.n_chunks * SCORED" } else { "SCORED" };
            let takes = if self.needs.takes > 1 { " * TAKES" } else { "" };
            lines.push(format!("result.logits = calloc({rows}{takes}, result.n_vocab * sizeof(float));"));
            lines.extend((self.needs.takes > 1).then(|| format!("takes = calloc({rows}, sizeof *takes);")));
        }
        lines
    }

    fn opening(&self) -> String {
        let refused = self.refused;
        format!("if (!(context = llama_init_from_model(model, c))) stop({refused}, \"no context could be made\");")
    }

    fn steps(&self, run: &Run) -> Vec<String> {
        calls::statements(run, self.needs, self.argument(run), self.refused)
    }

    fn for_each_chunk(&self, run: &Run, steps: Vec<String>) -> Vec<String> {
        let head = format!("for (int chunk = 0; chunk < result.n_chunks; chunk += {}) {{", calls::together(run));
        [head].into_iter().chain(indented([CLEAR.into()].into_iter().chain(steps))).chain(["}".into()]).collect()
    }

    /// A worker keeps its model and its context for as long as their settings stay the same.
    fn with_prelude(&self, last: &Run) -> Vec<String> {
        let mut lines = ["struct llama_model_params m;", "struct llama_context_params c;", "llama_memory_t memory;"]
            .map(String::from)
            .to_vec();
        let (mut loaded, mut open) = (None, None);
        // Runs with other variables went to another process.
        for run in last.in_order().filter(|run| run.side.environment() == last.side.environment()) {
            let counts = std::ptr::eq(run, last);
            let (model, context) = ((&run.model, model_settings(&run.side.knobs)), context_settings(run));
            let (is_first, loads) = (loaded.is_none(), loaded.as_ref() != Some(&model));
            let opens = loads || open.as_ref() != Some(&context);
            lines.push(if counts { "/* The run that counts. */" } else { "/* An earlier run. */" }.into());
            lines.extend((opens && !is_first).then(|| format!("release({loads});")));
            if loads {
                lines.push("m = llama_model_default_params();".into());
                lines.extend(model.1.iter().cloned().chain([self.load(run, "m")]).chain(self.loaded("")));
            }
            lines.extend(self.tokenizing(run));
            lines.push(format!("chunk_size = {};", run.batching().chunk));
            lines.extend(self.cutting(run, counts));
            if opens {
                lines.push("c = llama_context_default_params();".into());
                lines.extend(packed("", &context, WIDTH - 4).into_iter().chain([self.opening()]));
                lines.push("memory = llama_get_memory(context);".into());
            }
            lines.extend(self.for_each_chunk(run, self.steps(run)));
            (loaded, open) = (Some(model), Some(context));
        }
        lines
    }
}

const MEMORY: &str = "llama_memory_t memory = llama_get_memory(context);";

pub fn text_name(index: usize) -> String {
    if index == 0 { "text".into() } else { format!("text_{}", index + 1) }
}

/// Side A's statements or side B's, whichever is running.
fn either([a, b]: [Vec<String>; 2]) -> Vec<String> {
    if a == b {
        return a;
    }
    // These use no variable of a branch, so they can stand outside it.
    let is_shared = |(a, b): &(&String, &String)| {
        a == b && a.starts_with("decode(") && !["can_shift", "last"].iter().any(|name| a.contains(name))
    };
    let head = a.iter().zip(&b).take_while(is_shared).count();
    let tail = a[head..].iter().rev().zip(b[head..].iter().rev()).take_while(is_shared).count();
    let [own_a, own_b] = [&a, &b].map(|lines| lines[head..lines.len() - tail].to_vec());
    let branch = |start: &str, lines| [start.to_owned()].into_iter().chain(indented(lines)).collect::<Vec<_>>();
    let branches = match own_a.is_empty() {
        true => branch("if (side == 'b') {", own_b),
        false => [branch("if (side == 'a') {", own_a), branch("} else {", own_b)].concat(),
    };
    [&a[..head], &branches, &["}".into()], &a[a.len() - tail..]].concat()
}

/// Statements whose order doesn't matter: those of both sides, then each side's own.
fn assignments(sides: [Vec<String>; 2]) -> Vec<String> {
    let is_shared = |line: &String| sides.iter().all(|side| side.contains(line));
    let shared: Vec<String> = sides[0].iter().filter(|line| is_shared(line)).cloned().collect();
    let own = ['a', 'b'].into_iter().zip(&sides).flat_map(|(name, side)| {
        let own: Vec<String> = side.iter().filter(|line| !is_shared(line)).cloned().collect();
        packed(&format!("if (side == '{name}') "), &own, WIDTH)
    });
    packed("", &shared, WIDTH).into_iter().chain(own).collect()
}

/// An assignment of a constant, which can share a line with others.
fn is_simple(statement: &str) -> bool {
    !statement.contains(['{', '"'])
}

fn packed(start: &str, statements: &[String], width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for statement in statements {
        match lines.last_mut().filter(|line| line.ends_with(';') && line.len() + statement.len() < width) {
            Some(line) if is_simple(line) && is_simple(statement) => {
                line.pop();
                *line += &format!(", {statement}");
            }
            _ => lines.push(format!("{start}{statement}")),
        }
    }
    lines
}
