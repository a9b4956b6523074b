//! Where the marks of report.html's charts go. Both have bars on a logarithmic scale.

use serde::Serialize;

use super::escape::grouped;
use crate::case::{Batching, Content, Run};
use crate::result::{Evidence, Trace};

/// The plot's size in the SVG's units; the template leaves room for the labels around it.
const WIDTH: f64 = 880.0;
const HEIGHT: f64 = 170.0;
/// Beyond this, one bar stands for the largest of several values.
const MAX_BARS: usize = 440;
const MAX_BAR_WIDTH: f64 = 36.0;
/// More lines than this would hide the bars.
const MAX_EDGES: usize = 48;
/// Differences below this are drawn at this height.
const FAINTEST: f64 = 1e-16;

#[derive(Default, Serialize)]
pub struct Chart {
    width: f64,
    height: f64,
    bars: Vec<Bar>,
    /// A height or a distance from the left, and its label.
    levels: Vec<(f64, String)>,
    ticks: Vec<(f64, String)>,
    /// The tops of the noise bands.
    bands: Vec<f64>,
    /// The start and width of each stretch that isn't scored.
    unscored: Vec<(f64, f64)>,
    edges: Vec<Edges>,
}

#[derive(Serialize)]
struct Bar {
    x: f64,
    width: f64,
    y: f64,
    height: f64,
    stands_out: bool,
    title: String,
}

#[derive(Serialize)]
struct Edges {
    side: &'static str,
    legend: String,
    xs: Vec<f64>,
}

/// Whole powers of ten, from `low` to `high`.
struct Scale {
    low: i32,
    high: i32,
}

impl Scale {
    fn around(values: impl Iterator<Item = f64>) -> Option<Scale> {
        let powers = values.filter(|value| *value > 0.0 && value.is_finite()).map(|value| value.max(FAINTEST).log10());
        let (low, high) = powers.map(|power| (power, power)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        Some(Scale { low: low.floor() as i32 - 1, high: high.ceil() as i32 })
    }

    fn y(&self, value: f64) -> f64 {
        let share = (value.max(FAINTEST).log10() - f64::from(self.low)) / f64::from(self.high - self.low);
        rounded(HEIGHT * (1.0 - share.clamp(0.0, 1.0)))
    }

    fn levels(&self) -> Vec<(f64, String)> {
        let powers = (self.low..=self.high).rev().step_by((self.high - self.low) as usize / 6 + 1);
        powers
            .map(|power| (self.y(10f64.powi(power)), if power == 0 { "1".into() } else { format!("1e{power}") }))
            .collect()
    }
}

fn rounded(coordinate: f64) -> f64 {
    (coordinate * 10.0).round() / 10.0
}

impl Chart {
    /// `describe` gives the title of a value's bar, and whether it stands out.
    fn new(values: &[f64], scale: &Scale, describe: impl Fn(usize, f64) -> (String, bool)) -> Chart {
        let (step, together) = (WIDTH / values.len() as f64, values.len().div_ceil(MAX_BARS));
        let bar = |(first, group): (usize, &[f64])| {
            let (offset, &value) = group.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1))?;
            let room = step * group.len() as f64;
            let width = if room < 4.0 { room } else { (room * 0.8).min(MAX_BAR_WIDTH) };
            let ((title, stands_out), y) = (describe(first + offset, value), scale.y(value));
            let x = rounded(first as f64 * step + (room - width) / 2.0);
            (value > 0.0).then(|| Bar { x, width: rounded(width), y, height: rounded(HEIGHT - y), stands_out, title })
        };
        let bars = (0..).step_by(together).zip(values.chunks(together)).filter_map(bar).collect();
        Chart { width: WIDTH, height: HEIGHT, bars, levels: scale.levels(), ..Chart::default() }
    }

    /// KL at each token of each chunk. `None` where no position has any.
    pub fn by_position(evidence: &Evidence) -> Option<Chart> {
        let (case, kls) = (&evidence.case, kl_by_token(evidence));
        kls.iter().find(|kl| **kl > 0.0)?;
        let limits = evidence.comparison.noise.iter().flat_map(|noise| [noise.limit.worst, noise.limit.median]);
        let scale = Scale::around(kls.iter().copied().chain(limits.clone()))?;
        let chunk = case.chunk_tokens() as usize;
        let (chunks, x) = (kls.len() / chunk, |token: f64| rounded(token * WIDTH / kls.len() as f64));
        let describe = |token: usize, kl| (about_token(evidence, token, kl), is_above_noise(evidence, kl));
        let ticks = match chunks {
            1 => (0..chunk).step_by(tick_step(chunk)).map(|at| (x(at as f64 + 0.5), grouped(at as u64))).collect(),
            _ => (0..chunks)
                .step_by(tick_step(chunks))
                .map(|index| (x((index as f64 + 0.5) * chunk as f64), format!("chunk {}", index + 1)))
                .collect(),
        };
        let edges = [("A", &case.a), ("B", &case.b)].map(|(side, run)| {
            let (legend, positions) = ubatch_edges(run);
            let tokens = (0..chunks).flat_map(|index| positions.iter().map(move |at| index * chunk + *at as usize));
            let is_legible = positions.len() * chunks <= MAX_EDGES && run.batching().ubatch > 1;
            Edges { side, legend, xs: tokens.filter(|_| is_legible).map(|token| x(token as f64)).collect() }
        });
        Some(Chart {
            ticks,
            bands: limits.map(|limit| scale.y(limit)).collect(),
            unscored: (0..chunks.min(MAX_BARS))
                .map(|index| (x((index * chunk) as f64), x((chunk / 2) as f64)))
                .collect(),
            edges: edges.into(),
            ..Chart::new(&kls, &scale, describe)
        })
    }

    pub fn by_layer(trace: &Trace) -> Option<Chart> {
        let (layers, culprit) = (&trace.by_layer, trace.culprit.as_ref().and_then(|tensor| tensor.layer));
        let describe = |layer: usize, size| (format!("layer {layer}: {size:.1e}"), culprit == Some(layer as u32));
        let tick =
            |layer: usize| (rounded((layer as f64 + 0.5) * WIDTH / layers.len() as f64), format!("layer {layer}"));
        let chart = Chart::new(layers, &Scale::around(layers.iter().copied())?, describe);
        Some(Chart { ticks: (0..layers.len()).step_by(tick_step(layers.len())).map(tick).collect(), ..chart })
    }
}

/// KL at every token of the decoded chunks, and zero where there is none.
pub fn kl_by_token(evidence: &Evidence) -> Vec<f64> {
    let batching = evidence.case.a.batching();
    let kls = evidence.comparison.difference.as_ref().map_or(&[][..], |difference| &difference.kl_by_position);
    let chunks = kls.chunks_exact(batching.scored_per_chunk() as usize).flat_map(|scored| {
        let before = std::iter::repeat_n(0.0, batching.first_scored() as usize);
        before.chain(scored.iter().map(|kl| f64::from(kl.unwrap_or(0.0)))).chain([0.0])
    });
    chunks.collect()
}

/// Whether it is more than rounding explains at a typical position.
pub fn is_above_noise(evidence: &Evidence, kl: f64) -> bool {
    evidence.comparison.noise.as_ref().is_none_or(|noise| kl > noise.limit.median)
}

pub fn about_token(evidence: &Evidence, token: usize, kl: f64) -> String {
    let chunk = evidence.case.chunk_tokens() as usize;
    format!("chunk {}, position {}: KL {kl:.1e}", token / chunk + 1, token % chunk)
}

/// A power of two that gives about eight ticks.
fn tick_step(count: usize) -> usize {
    count.div_ceil(10).next_power_of_two()
}

/// How a run cuts a chunk up, and the positions at which a ubatch starts.
fn ubatch_edges(run: &Run) -> (String, Vec<u32>) {
    let batching = run.batching();
    let Batching { chunk, batch, ubatch, .. } = batching;
    let calls = |from: u32, to: u32, size: u32| (from..to).step_by(size as usize);
    // Where such a batch is cut depends on the kind of memory.
    if run.route.is_plain() && batching.busy_sequences() > 1 {
        return (format!("{} chunks a batch, in ubatches of {ubatch}", batching.busy_sequences()), Vec::new());
    }
    let spans = run.route.calls(batching).flat_map(|call| call.spans().to_vec());
    let mut starts: Vec<u32> =
        spans.filter(|span| span.content == Content::Text).map(|span| span.positions.start).collect();
    if run.route.shares_calls() || run.route.is_free_form() {
        starts.sort_unstable();
        starts.dedup();
        return ("decode calls".into(), starts.into_iter().skip(1).collect());
    }
    starts.extend(calls(0, chunk, batch).filter(|_| run.route.is_plain()));
    let ends = starts.iter().skip(1).chain([&chunk]);
    let edges: Vec<u32> = starts.iter().zip(ends).flat_map(|(from, to)| calls(*from, *to, ubatch)).skip(1).collect();
    let legend = match edges.len() {
        0 => "one ubatch".into(),
        _ if ubatch == 1 => "a ubatch for each token".into(),
        count => format!("{} ubatches", grouped(count as u64 + 1)),
    };
    (legend, edges)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Model, Pattern, Side};

    fn edges(flags: &str, pattern: Pattern) -> Vec<u32> {
        let run = Run::new(Model::File("m".into()), Side::parse(flags).unwrap().side, "".into());
        ubatch_edges(&Run { route: pattern.into(), ..run }).1
    }

    #[test]
    fn a_ubatch_starts_anew_with_each_decode_call() {
        assert_eq!(edges("-c 20 -b 10 -ub 4", Pattern::Plain), [4, 8, 10, 14, 18]);
        assert_eq!(edges("-c 10 -b 10 -ub 4", Pattern::Copy { at: 5 }), [4, 5, 9]);
        assert_eq!(edges("-c 10 -b 10 -ub 4", Pattern::Pieces { sizes: vec![1, 6] }), [1, 5, 7, 8]);
    }
}
