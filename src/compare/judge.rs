//! The extra runs that tell `rounding` from `wrong`: measuring the noise, and second opinions.

use super::{Harness, Kept, Mode, Which};
use crate::case::{Case, Knob, Model, Route, Run, Text, rules};
use crate::error::Result;
use crate::model::{ModelFacts, Recipe};
use crate::result::{Comparison, Difference, KeptRows, Level, Noise, NoiseSources, Precision, Verdict};
use crate::target::RunOptions;

/// Rounding to the tool engine's 16-bit log-probabilities, in steps of 16 / 65535, gives a KL of under 1e-8.
pub const TOOL_RESOLUTION: f64 = 5e-8;
/// A difference this near the limit may be a fault that the noise of coarse weights hides.
pub const SUSPICIOUS_EXCESS: f64 = 0.15;
/// A flipped expert is a coincidence, and doesn't strike the same positions this many more times.
const REROLLS: u64 = 3;
/// On a repetitive text, sums in F16 drift, which takes even a tame model past the limit at a few positions, but not this far.
const MOST_DRIFT_EXCESS: f64 = 30.0;
/// Rounding stays under this share of the limit in 99 cases of 100.
const QUIET_EXCESS: f64 = 1.0 / 3.0;
/// KL goes with the square of the step, which is 16 times as large.
const FOUR_BITS_OVER_EIGHT: f64 = 256.0;
/// Far enough to turn most of RoPE's pairs, and near enough for its angles to stay exact.
const LATE_START: u32 = 100;
const ALL_CELLS: u32 = 1 << 17;
/// Using every expert is affordable only on models this small.
const MAX_ALL_EXPERTS_BYTES: u64 = 256 << 20;

impl Harness {
    pub(super) fn judge(
        &mut self,
        case: &Case,
        kept: [&Kept; 2],
        difference: &Difference,
        mode: Mode,
        comparison: &mut Comparison,
    ) -> Result<()> {
        let sources = self.sources(case, difference.measured)?;
        let facts = self.facts(&case.a.model)?;
        let level = difference.level();
        let mut noise = Noise::new(sources, None);
        let mut explained = noise.excess(level) <= 1.0;
        // Further runs can only raise the limit, or explain the difference away.
        let is_wanted = |noise: &Noise| !matches!(mode, Mode::AtLeast(least) if noise.excess(level) < least);
        let is_doubtful = !explained && is_wanted(&noise) && !Noise::is_beyond_doubt(sources, level);
        if mode == Mode::MeasureNoise || is_doubtful {
            let mut measured = self.measure_noise(Which::A, &case.a, kept[0])?;
            // A faulty side may be noisy under harmless changes too, so the less noisy side counts.
            if Noise::new(sources, Some(measured)).limit != noise.limit {
                measured = measured.at_most(self.measure_noise(Which::B, &case.b, kept[1])?);
            }
            let measured = measured.at_least(self.cache_noise(case, kept)?, FOUR_BITS_OVER_EIGHT);
            noise = Noise::new(sources, Some(measured));
            explained = noise.excess(level) <= 1.0;
        }
        if !explained && is_wanted(&noise) && self.minds_absolute_positions(case, kept, &noise)? {
            explained = true;
            comparison.remark =
                Some("the model gives other logits at later positions, so its shift can't be judged".into());
        }
        if !explained && is_wanted(&noise) && self.flips_explain(case, &facts, difference, sources, &noise)? {
            explained = true;
            let tipped = what_may_tip(case, &facts);
            comparison.remark = Some(format!("rounding tipped {tipped}: it doesn't recur without that chance"));
        }
        comparison.verdict = if explained { Verdict::Rounding } else { Verdict::Wrong };
        let is_suspicious = explained && noise.excess(level) > SUSPICIOUS_EXCESS && comparison.b.audit.is_none();
        let is_audited = match mode {
            _ if !is_suspicious => false,
            Mode::AtLeast(_) => false,
            Mode::ReuseContext => self.is_worth_auditing(case, comparison)?,
            Mode::FreshContext | Mode::MeasureNoise => true,
        };
        comparison.noise = Some(noise);
        if is_audited { self.audit_sides(case, comparison) } else { Ok(()) }
    }

    fn sources(&self, case: &Case, positions: usize) -> Result<NoiseSources> {
        let mut sources = NoiseSources { precision: Precision::F32, half_sum: 0, positions };
        for (run, build) in [&case.a, &case.b].into_iter().zip(&self.builds) {
            let facts = self.facts(&run.model)?;
            let uses_device = build.capabilities().uses_gpu(&run.side);
            sources.precision =
                sources.precision.max(Precision::of(run, &facts, uses_device, build.capabilities().exact_logits));
            sources.half_sum = sources.half_sum.max(NoiseSources::half_sum(run, &facts, uses_device));
        }
        Ok(sources)
    }

    /// Some trained models have outliers that a coarse cache ruins. An 8-bit cache tells how much this one minds.
    fn cache_noise(&mut self, case: &Case, kept: [&Kept; 2]) -> Result<Level> {
        let coarse =
            |run: &Run, knob| rules::is_quantized_cache(&run.side.knobs, knob) && !run.side.knobs.is(knob, "q8_0");
        for (which, fine, other) in [(Which::A, &case.a, &case.b), (Which::B, &case.b, &case.a)] {
            let mut eight_bit = fine.clone();
            for knob in
                [Knob::CacheK, Knob::CacheV].into_iter().filter(|knob| coarse(other, *knob) && !coarse(fine, *knob))
            {
                eight_bit.side.knobs.set(knob, "q8_0");
            }
            if eight_bit != *fine && case.recipe().is_none_or(Recipe::may_amplify_rounding) {
                return Ok(self.change(which, fine, &eight_bit, kept[which as usize])?.unwrap_or_default());
            }
        }
        Ok(Level::default())
    }

    /// What changes known to be harmless do to one side's run.
    fn measure_noise(&mut self, which: Which, run: &Run, kept: &Kept) -> Result<Level> {
        let mut levels = Vec::new();
        for changed in harmless_changes(run) {
            levels.extend(self.change(which, run, &changed, kept)?);
        }
        Ok(Level::middle(&levels))
    }

    /// What one change does to a run, if the build allows it and it changes anything.
    fn change(&mut self, which: Which, run: &Run, changed: &Run, kept: &Kept) -> Result<Option<Level>> {
        let (facts, build) = (self.facts(&run.model)?, &self.builds[which as usize]);
        let is_refused = rules::refusal(changed, &facts, build.capabilities().max_sequences)
            .or(build.objection(&changed.side))
            .is_some();
        if is_refused || rules::effective(changed, &facts) == rules::effective(run, &facts) {
            return Ok(None);
        }
        let options = RunOptions::fresh(kept.keep.clone());
        let other = self.run_keeping(which, changed, options)?.ok();
        other.map(|other| Ok(self.difference(kept, &other)?.level())).transpose()
    }

    /// A shift is harmless only where attention sees relative positions alone. That is not so with learned positions,
    /// or with a weighted norm after RoPE. To start a sequence late touches no cached key, and tells which it is.
    fn minds_absolute_positions(&mut self, case: &Case, kept: [&Kept; 2], noise: &Noise) -> Result<bool> {
        let which = if case.b.route.latest_start() > 0 { Which::B } else { Which::A };
        let run = [&case.a, &case.b][which as usize];
        if run.route.latest_start() == 0 || case.a.route == case.b.route {
            return Ok(false);
        }
        let starting_at = |harness: &mut Self, start| -> Result<Option<Kept>> {
            let late = Run { route: Route::starting_at(start), prelude: Vec::new(), ..run.clone() };
            if !late.route.fits(late.batching()) {
                return Ok(None);
            }
            Ok(harness.run_keeping(which, &late, RunOptions::fresh(kept[which as usize].keep.clone()))?.ok())
        };
        let Some(at_zero) = starting_at(self, 0)? else { return Ok(false) };
        for start in [LATE_START, run.route.latest_start()] {
            // The median, since a tipped expert moves only a few positions.
            if let Some(late) = starting_at(self, start)?
                && self.difference(&at_zero, &late)?.level().median > SUSPICIOUS_EXCESS * noise.limit.median
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Near a tie, rounding sends a token to another expert, which moves the logits far on a healthy build. That can't happen when
    /// every expert is used; and with other weights or text it strikes elsewhere, where a fault strikes again.
    fn flips_explain(
        &mut self,
        case: &Case,
        facts: &ModelFacts,
        difference: &Difference,
        sources: NoiseSources,
        noise: &Noise,
    ) -> Result<bool> {
        if !picks_cells(case, facts) && facts.experts <= facts.experts_used {
            return self.amplification_explains(case, difference, sources, noise);
        }
        if facts.bytes <= MAX_ALL_EXPERTS_BYTES && !case.a.side.knobs.is_set(Knob::OverrideKv) {
            let without_choice = self.second_opinion(&case.with_knob(Knob::OverrideKv, Some(&no_choices(facts))))?;
            match without_choice.map(|other| noise.excess(difference.common_with(&[other])) > 1.0) {
                Some(true) => return self.amplification_explains(case, difference, sources, noise),
                Some(false) if picks_cells(case, facts) => return self.tipped_cells_explain(case, sources),
                _ => {}
            }
        }
        // Below F32, flips are common enough that later positions always feel some, as they feel quantized weights.
        let precision = if noise.precision == Precision::F32 {
            Precision::F32
        } else {
            noise.precision.max(Precision::QuantizedWeights)
        };
        let noise = Noise::new(NoiseSources { precision, ..sources }, noise.measured);
        let mut others = Vec::new();
        for reroll in 1..=REROLLS {
            if noise.excess(difference.common_with(&others)) <= 1.0 {
                break;
            }
            others.extend(self.second_opinion(&rerolled(case, reroll))?);
        }
        Ok(noise.excess(difference.common_with(&others)) <= 1.0 && self.recurs(case, difference)?)
    }

    /// Where one term outweighs the rest, as an outlier or a short-lived state does, a norm after it keeps only its
    /// sign, which rounding can tip. With most other weights those positions are then quiet, where a fault is still loud.
    fn amplification_explains(
        &mut self,
        case: &Case,
        difference: &Difference,
        sources: NoiseSources,
        noise: &Noise,
    ) -> Result<bool> {
        let level = difference.level();
        let may_be_drift =
            sources.half_sum > 0 && level.median <= noise.limit.median && noise.excess(level) < MOST_DRIFT_EXCESS;
        if !case.recipe().is_some_and(|recipe| may_be_drift || recipe.may_amplify_rounding()) {
            return Ok(false);
        }
        let mut loud = 0;
        for reroll in 1..=REROLLS {
            let is_quiet = |other: Difference| noise.excess(difference.common_with(&[other])) < QUIET_EXCESS;
            loud += u64::from(!self.second_opinion(&rerolled(case, reroll))?.is_some_and(is_quiet));
            if loud > REROLLS / 2 {
                return Ok(false);
            }
        }
        self.recurs(case, difference)
    }

    /// Rounding falls the same way every time. What comes and goes is a race, which a reroll can miss by luck.
    fn recurs(&mut self, case: &Case, difference: &Difference) -> Result<bool> {
        Ok(self.second_opinion(case)?.is_some_and(|again| {
            let mut pairs = again.kl_by_position.iter().zip(&difference.kl_by_position);
            pairs.all(|(again, first)| again.is_none() || first.is_none() || again == first)
        }))
    }

    /// Below F32, some cell is tipped at nearly every position, whatever the weights and the text. In F32 that is so
    /// rare that another try is wholly clean, where a fault in picking them only moves to other positions.
    fn tipped_cells_explain(&mut self, case: &Case, sources: NoiseSources) -> Result<bool> {
        let mut is_explained = sources.precision > Precision::F32;
        for reroll in 1..=REROLLS {
            let is_clean = |other: Difference| Noise::new(sources, None).excess(other.level()) <= 1.0;
            is_explained = is_explained || self.second_opinion(&rerolled(case, reroll))?.is_some_and(is_clean);
        }
        Ok(is_explained)
    }

    fn second_opinion(&mut self, case: &Case) -> Result<Option<Difference>> {
        match self.run_both(case, Mode::FreshContext, &KeptRows::Spread, None)? {
            [Ok(a), Ok(b)] => self.difference(&a, &b).map(Some),
            _ => Ok(None),
        }
    }
}

/// What can turn the last bit into a large difference at a few positions.
fn what_may_tip(case: &Case, facts: &ModelFacts) -> &'static str {
    match () {
        _ if picks_cells(case, facts) => "the choice of experts or cells",
        _ if facts.experts > facts.experts_used => "the choice of experts",
        _ => "a few positions",
    }
}

/// Whether sparse attention leaves some cells out, and so can be tipped as the choice of experts can.
fn picks_cells(case: &Case, facts: &ModelFacts) -> bool {
    (1..case.chunk_tokens()).contains(&facts.sparse_cells)
}

/// For `--override-kv`: every expert and every cell is used.
fn no_choices(facts: &ModelFacts) -> String {
    let experts =
        [("expert_used_count", facts.experts), ("expert_group_count", 0)].into_iter().filter(|_| facts.experts > 0);
    let cells = (facts.sparse_cells > 0).then_some(("attention.indexer.top_k", ALL_CELLS));
    Vec::from_iter(experts.chain(cells).map(|(key, value)| format!("{}.{key}=int:{value}", facts.architecture)))
        .join(",")
}

fn harmless_changes(run: &Run) -> Vec<Run> {
    let knobs = &run.side.knobs;
    let changed = |changes: &[(Knob, &str)]| {
        let mut run = Run { prelude: Vec::new(), ..run.clone() };
        changes.iter().for_each(|(knob, value)| run.side.knobs.put(*knob, Some(value)));
        run
    };
    let other = |knob, usual, instead| if knobs.is(knob, usual) { instead } else { usual };
    // Small ubatches take other kernels than large ones; 1 and 3 would be too slow for a long chunk.
    let batching = run.batching();
    let ubatch = match (batching.ubatch.min(batching.largest_call()), batching.tokens()) {
        (..8, _) => "512",
        (_, ..=64) => "1",
        _ => "7",
    };
    let cache = other(Knob::CacheK, "f16", "f32");
    let mut runs = vec![
        changed(&[(Knob::Ubatch, ubatch), (Knob::Threads, "1")]),
        changed(&[(Knob::FlashAttention, other(Knob::FlashAttention, "off", "on"))]),
        changed(&[(Knob::NoRepack, other(Knob::NoRepack, "off", "on"))]),
    ];
    // Few threads make small ubatches quick only on a small model.
    if !matches!(run.model, Model::Generated(_)) {
        runs[0] = changed(&[(Knob::Ubatch, ubatch)]);
    }
    if !rules::is_quantized_cache(knobs, Knob::CacheK) && !rules::is_quantized_cache(knobs, Knob::CacheV) {
        runs.push(changed(&[(Knob::CacheK, cache), (Knob::CacheV, cache)]));
    }
    runs
}

/// The same case with other weights where we make them, and otherwise with its text moved along by a few words.
fn rerolled(case: &Case, reroll: u64) -> Case {
    case.edited(|run| match &mut run.model {
        Model::Generated(recipe) => recipe.seed = recipe.seed.wrapping_add(reroll),
        _ => run.text = Text::from([&b"One more, and "[..].repeat(reroll as usize), &run.text[..]].concat()),
    })
}
