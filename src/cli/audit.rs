//! `pplfuzz audit`

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::sides::{self, SideArguments, Sides};
use super::{Common, print};
use crate::case::{Knob, Pattern, Run, Text, limits, rules};
use crate::compare::{Harness, Which};
use crate::error::{Error, Exit, Result, bad_input};
use crate::generate::SEEDS;
use crate::result::{Audit, Auditing, Checked, FailureKind, Stage, Verdict};
use crate::store::printable;
use crate::sys::terminal::{self, say};
use crate::target::Runner;

const DEFAULT_CHUNK: u32 = 128;
/// The last tokens of a chunk go one by one, since generation has kernels of its own.
const SINGLE_TOKENS: u32 = 4;
/// More than any vocabulary needs for the seeds.
const BYTES_PER_TOKEN: u64 = 16;

#[derive(Debug, Args)]
pub struct Arguments {
    /// A GGUF model, unless the side names one
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// The side: "[VAR=value ...] [BUILD] [llama.cpp flags]". Without a BUILD it is the built-in llama.cpp
    #[arg(long, value_name = "SIDE", allow_hyphen_values = true)]
    a: Option<String>,
    /// Reach its build through a command such as "ssh board", which is put before a pplfuzz for that machine
    #[arg(long, value_name = "COMMAND")]
    runner_a: Option<Runner>,
    /// The text [default: the built-in seeds]
    #[arg(short, long, value_name = "TEXT")]
    file: Option<PathBuf>,
    /// The operations to report, as ggml names them [default: all]
    #[arg(long, value_name = "OP,...", value_delimiter = ',')]
    op: Vec<String>,
    #[command(flatten)]
    common: Common,
    /// llama.cpp flags [default: -c 128 --chunks 1]
    #[arg(last = true)]
    flags: Vec<String>,
}

pub fn run(Arguments { model, a, runner_a, file, op, common, flags }: Arguments) -> Result<Exit> {
    let input = file.as_deref().map(super::texts::Input::read).transpose()?;
    let runners = sides::Runners { runner_a, runner_b: None };
    let mut opened = SideArguments { model, a, flags, runners, ..Default::default() }.open(&common.setup()?)?;
    opened.leave_routes_out();
    let text = input.map(|input| input.last_text(&mut opened)).transpose()?;
    let Sides { builds, sides: [side, _], models, chunk_bound, .. } = opened;
    let Some([model, _]) = models else {
        bad_input!("-m is missing: name a model, or make one with `pplfuzz model new`")
    };
    let mut side = sides::with_default_threads(side);
    let chunk = side.knobs.own_count(Knob::Chunk).unwrap_or(DEFAULT_CHUNK.min(chunk_bound.unwrap_or(u32::MAX)));
    for (knob, value) in [(Knob::Chunk, chunk), (Knob::Batch, chunk), (Knob::Chunks, 1)] {
        side.knobs.set(knob, side.knobs.own_count(knob).unwrap_or(value));
    }
    let batching = side.knobs.batching();
    let seeds = SEEDS.concat();
    let bytes = batching.tokens().saturating_mul(BYTES_PER_TOKEN).min(limits::MAX_TEXT_BYTES as u64 / 2) as usize;
    let text = text.unwrap_or_else(|| Text::from(seeds.repeat(1 + bytes / seeds.len()).as_str()));
    let mut run = Run::new(model, side, text);
    if batching.sequences == 1 && chunk > 2 * SINGLE_TOKENS {
        run.route = Pattern::Stepwise { at: chunk - 1 - SINGLE_TOKENS }.into();
    }
    let mut harness = Harness::new(builds);
    let refusal = rules::refusal(&run, &harness.facts(&run.model)?, harness.builds()[0].capabilities().max_sequences);
    if let Some(reason) = harness.audit_obstacle(Which::A, &run).or(refusal) {
        bad_input!("{reason}");
    }
    let (mut audit, failure) = match harness.audit(Which::A, &run, Auditing::Nodes)? {
        Ok(scores) if scores.rows.is_empty() => {
            bad_input!("the text has {} tokens, and a chunk needs {chunk}; lower -c", scores.tokens.len())
        }
        // After a NaN, every node is right for its inputs.
        Ok(scores) => {
            let is_finite = scores.rows.iter().all(|row| row.finite);
            (scores.audit.unwrap_or_default(), (!is_finite).then_some(Verdict::NonFinite))
        }
        Err(failure) if failure.kind == FailureKind::Unsupported => bad_input!("{failure}"),
        Err(failure)
            if failure.kind == FailureKind::OutOfMemory
                || (failure.kind, failure.stage) == (FailureKind::Refused, Stage::Load) =>
        {
            return Err(Error::Unusable(failure.to_string()));
        }
        Err(failure) => {
            terminal::log(&format!("llama.cpp failed: {}", print::failure(&failure)));
            (Audit::default(), Some(Verdict::of_failure(&failure)))
        }
    };
    if failure.is_none_or(|verdict| verdict == Verdict::NonFinite) {
        keep_only(&mut audit, &op)?;
    }
    Ok(report(audit, failure, common.json))
}

fn keep_only(audit: &mut Audit, wanted: &[String]) -> Result<()> {
    let met: BTreeSet<&str> = audit.operations().collect();
    if let Some(absent) = wanted.iter().find(|name| !met.contains(name.to_uppercase().as_str())) {
        bad_input!("this run has no operation {absent}; it has {}", Vec::from_iter(met).join(", "));
    }
    let is_wanted = |op: &str| wanted.is_empty() || wanted.iter().any(|name| name.eq_ignore_ascii_case(op));
    audit.checked.retain(|worst| is_wanted(&worst.op));
    audit.unchecked.retain(|op, _| is_wanted(op));
    Ok(())
}

fn report(audit: Audit, failure: Option<Verdict>, as_json: bool) -> Exit {
    let mut ops: Vec<Checked> = audit.checked;
    ops.sort_by(|one, other| other.excess().total_cmp(&one.excess()));
    let (checked, unchecked): (u64, u64) = (ops.iter().map(|op| op.nodes).sum(), audit.unchecked.values().sum());
    let (verdict, exit) = match (failure, ops.first()) {
        (Some(verdict), _) => (verdict, Exit::Finding),
        (_, Some(worst)) if worst.is_wrong() => (Verdict::Wrong, Exit::Finding),
        (_, Some(_)) => (Verdict::Rounding, Exit::Clean),
        (_, None) => (Verdict::Skipped, Exit::NothingCompared),
    };
    if as_json {
        print::json(
            &json!({ "verdict": verdict, "checked": checked, "unchecked": unchecked, "ops": ops, "unchecked_ops": audit.unchecked }),
        );
        return exit;
    }
    say!("{:<16}{:<8}{:>7}{:>9}{:>9}  {:<13}worst node", "operation", "type", "nodes", "error", "limit", "rounding");
    for worst @ Checked { op, element_type, nodes, error, limit, rounding, .. } in &ops {
        let node = if worst.is_wrong() {
            format!("WRONG on {}: {}", worst.backend, worst.operands)
        } else {
            worst.name.clone()
        };
        say!(
            "{}",
            printable(&format!("{op:<16}{element_type:<8}{nodes:>7}{error:>9.1e}{limit:>9.1e}  {rounding:<13}{node}"))
        );
    }
    let names: Vec<String> = audit.unchecked.iter().map(|(op, nodes)| format!("{op} ({nodes})")).collect();
    let names = if names.is_empty() { String::new() } else { format!(": {}", names.join(", ")) };
    say!("{verdict}: {} checked, and {unchecked} not{}", print::counted(checked, "node"), printable(&names));
    exit
}
