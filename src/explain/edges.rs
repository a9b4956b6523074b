//! Sharp thresholds: two neighbouring values of a size, of which one passes and the other fails.

use super::probe::Probe;
use crate::case::{Case, Knob, Run, Text};
use crate::error::Result;
use crate::result::{Stage, Verdict};

/// How far from a value that can't tell, such as the other side's own, a substitute is looked for.
const MAX_SIDESTEP: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Size {
    Tokens,
    Threads,
    Ubatch,
    Sequences,
    TextBytes,
}

impl Size {
    fn of(self, run: &Run) -> u32 {
        let (knobs, batching) = (&run.side.knobs, run.batching());
        match self {
            Size::Tokens => batching.chunk,
            Size::Threads => knobs.threads().max(knobs.batch_threads()),
            Size::Ubatch => batching.ubatch.min(batching.largest_call()),
            Size::Sequences => batching.busy_sequences(),
            Size::TextBytes => run.text.len() as u32,
        }
    }

    fn set(self, run: &mut Run, value: u32) {
        let (old, batching) = (self.of(run), run.batching());
        let knobs = &mut run.side.knobs;
        match self {
            Size::Tokens => {
                knobs.set(Knob::Chunk, value);
                if batching.batch >= batching.chunk {
                    knobs.set(Knob::Batch, value * batching.sequences);
                }
            }
            Size::Threads => {
                for knob in [Knob::Threads, Knob::BatchThreads] {
                    if knobs.count(knob).is_some_and(|threads| threads >= old.min(value)) {
                        knobs.set(knob, value);
                    }
                }
            }
            Size::Ubatch => knobs.set(Knob::Ubatch, value),
            Size::Sequences => knobs.set(Knob::Batch, value * batching.chunk),
            Size::TextBytes => run.text = Text::from(run.text.between(0, value as usize)),
        }
    }

    /// The values to search towards.
    fn ends(self, run: &Run) -> Vec<u32> {
        match self {
            Size::Tokens => vec![3],
            Size::Ubatch => vec![1, run.batching().largest_call()],
            Size::Threads | Size::Sequences | Size::TextBytes => vec![1],
        }
    }

    fn words(self, value: u32) -> String {
        let plural = |noun: &str| format!("{} {noun}{}", grouped(value), if value == 1 { "" } else { "s" });
        match self {
            Size::Tokens => plural("token"),
            Size::Threads => plural("thread"),
            Size::Ubatch => format!("a ubatch of {}", grouped(value)),
            Size::Sequences => plural("sequence"),
            Size::TextBytes => plural("byte") + " of text",
        }
    }
}

fn grouped(value: u32) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", grouped(value / 1000), value % 1000) }
}

/// One size, changed on the sides that are marked.
struct Axis {
    size: Size,
    sides: [bool; 2],
    /// The value in the case, which fails.
    start: u32,
}

pub fn find(probe: &mut Probe) -> Result<Vec<String>> {
    let (case, comparison) = (&probe.evidence.case, &probe.evidence.comparison);
    let sizes: &[Size] = match comparison.failure().map(|failure| failure.stage) {
        Some(Stage::Load) => &[],
        Some(Stage::Tokenize) => &[Size::TextBytes],
        _ if comparison.verdict == Verdict::Tokens => &[Size::TextBytes],
        _ => &[Size::Tokens, Size::Threads, Size::Ubatch, Size::Sequences],
    };
    let mut edges = Vec::new();
    for &size in sizes {
        let groups = match size.of(&case.a) == size.of(&case.b) {
            true => vec![(&case.a, [true, true], "")],
            false => vec![(&case.a, [true, false], " on side A"), (&case.b, [false, true], " on side B")],
        };
        for (run, sides, place) in groups {
            let axis = Axis { size, sides, start: size.of(run) };
            for end in size.ends(run) {
                if let Some((passes, fails)) = axis.edge(probe, end)? {
                    edges.push(format!("passes at {}{place}, fails at {}", size.words(passes), grouped(fails)));
                }
            }
        }
    }
    Ok(edges)
}

/// The value `steps` from `from` in the direction of `to`.
fn towards(from: u32, to: u32, steps: u32) -> u32 {
    if to > from { from + steps } else { from.saturating_sub(steps) }
}

impl Axis {
    fn at(&self, case: &Case, value: u32) -> Case {
        let mut case = case.clone();
        for (run, _) in [&mut case.a, &mut case.b].into_iter().zip(self.sides).filter(|(_, marked)| *marked) {
            self.size.set(run, value);
        }
        case
    }

    fn fails(&self, probe: &mut Probe, value: u32) -> Result<Option<bool>> {
        let case = self.at(&probe.evidence.case, value);
        Ok(probe.ask(case)?.and_then(|answer| answer.fault_stays))
    }

    /// The first value that can tell, from `from` towards `limit` and short of it, and whether it fails.
    fn nearest(&self, probe: &mut Probe, from: u32, limit: u32) -> Result<Option<(u32, bool)>> {
        for value in (0..from.abs_diff(limit).min(MAX_SIDESTEP + 1)).map(|steps| towards(from, limit, steps)) {
            if let Some(fails) = self.fails(probe, value)? {
                return Ok(Some((value, fails)));
            }
        }
        Ok(None)
    }

    /// A passing value and its failing neighbour, between the case's value and `end`.
    fn edge(&self, probe: &mut Probe, end: u32) -> Result<Option<(u32, u32)>> {
        if end == self.start {
            return Ok(None);
        }
        // A shrunk case lies on its edge, so the neighbour comes first.
        let (mut passes, mut fails) = (towards(self.start, end, 1), self.start);
        if self.fails(probe, passes)? != Some(false) {
            let Some((far, false)) = self.nearest(probe, end, passes)? else { return Ok(None) };
            passes = far;
        }
        while passes.abs_diff(fails) > 1 {
            let middle = towards(passes, fails, passes.abs_diff(fails) / 2);
            match self.nearest(probe, middle, fails)? {
                Some((value, true)) => fails = value,
                Some((value, false)) => passes = value,
                None => return Ok(None),
            }
        }
        // A fault that comes and goes from value to value has no threshold.
        let comes_back = passes != end && self.fails(probe, towards(passes, end, 1))? == Some(true);
        Ok((!comes_back).then_some((passes, fails)))
    }
}
