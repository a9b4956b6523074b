//! Passes that drop a route's steps, and then simplify those that are left.

use std::collections::BTreeSet;

use super::Shrinker;
use crate::case::{Case, Draft, Outputs, Part, Pattern, Relation, Route, Run, Step};
use crate::error::Result;

/// Two builds take one route. On one build, side A's follows from side B's.
pub fn with_route(case: &Case, route: Route) -> Case {
    let of_a = if case.a.route == case.b.route { &route } else { &case.a.route };
    Case { a: Run { route: of_a.clone(), ..case.a.clone() }, b: Run { route, ..case.b.clone() }, ..case.clone() }
}

fn with_steps(case: &Case, edit: impl FnOnce(&mut Vec<Step>)) -> Case {
    let mut route = case.b.route.clone();
    edit(&mut route.steps);
    with_route(case, route.repaired(case.b.batching()))
}

/// Whole kinds of call go first, so that what is left of the route can't slip into a bug of theirs.
pub fn fewer_calls(shrinker: &mut Shrinker) -> Result<()> {
    if !shrinker.best.b.route.is_free_form() {
        return Ok(());
    }
    let without = |case: &Case, calls: &[&str]| {
        let route = calls.iter().fold(case.b.route.clone(), |route, call| route.without_call(call, case.b.batching()));
        with_route(case, route)
    };
    for liberty in shrinker.best.b.liberties() {
        shrinker.attempt(with_route(&shrinker.best, shrinker.best.b.route_without(liberty)))?;
    }
    let route = &shrinker.best.b.route;
    let calls = Vec::from_iter(&route.cache_calls() | &route.steps.iter().filter_map(Step::cache_call).collect());
    if !shrinker.attempt(without(&shrinker.best, &calls))? {
        calls.iter().try_for_each(|call| shrinker.attempt(without(&shrinker.best, &[call])).map(drop))?;
    }
    Ok(())
}

pub fn fewer_steps(shrinker: &mut Shrinker) -> Result<()> {
    if !shrinker.best.b.route.is_free_form() {
        return Ok(());
    }
    let count = |shrinker: &Shrinker| shrinker.best.b.route.length();
    let mut length = count(shrinker).div_ceil(2);
    while length > 0 {
        // From the end, since no step needs a later one.
        let mut end = count(shrinker);
        while end > 0 {
            let start = end.saturating_sub(length);
            let mut route = shrinker.best.b.route.clone();
            route.remove(start..end);
            shrinker.attempt(with_route(&shrinker.best, route.repaired(shrinker.best.b.batching())))?;
            end = start.min(count(shrinker));
        }
        length = (length / 2).min(count(shrinker));
    }
    for sequence in (0..shrinker.best.b.route.sequences().unwrap_or(0)).rev() {
        shrinker.attempt(with_steps(&shrinker.best, |steps| leave_out(steps, sequence)))?;
    }
    Ok(())
}

/// Later sequences move down.
fn leave_out(steps: &mut Vec<Step>, sequence: u32) {
    for step in steps.iter_mut() {
        if let Step::Batch { parts, .. } = step {
            parts.retain(|part| part.sequence != sequence);
        }
    }
    steps.retain(|step| !step.sequences().contains(&sequence));
    steps.iter_mut().flat_map(Step::sequences_mut).for_each(|it| *it -= u32::from(*it > sequence));
}

/// Lists of steps that may do instead of this one, boldest first.
fn simpler(step: &Step) -> Vec<Vec<Step>> {
    let alone = |steps: Vec<Step>| steps.into_iter().map(|step| vec![step]).collect();
    match step.clone() {
        Step::Decode { sequence, to, calls, beside } => {
            let [_, later @ ..] = &calls[..] else { return Vec::new() };
            let fewer = calls.chunks(1).chain([later, &calls[..later.len()]]).filter(|sizes| !sizes.is_empty());
            alone(fewer.map(|sizes| Step::Decode { sequence, to, calls: sizes.to_vec(), beside }).collect())
        }
        Step::Batch { parts, rounds, mixed, outputs } => {
            let with = |parts: Vec<Part>| Step::Batch { parts, rounds, mixed, outputs };
            let at_once = parts.iter().map(|it| Part { text: it.text * rounds, draft: it.draft * rounds, ..*it });
            let mut steps = vec![
                Step::Batch { parts: parts.clone(), rounds, mixed: false, outputs },
                Step::Batch { parts: parts.clone(), rounds, mixed, outputs: Outputs::All },
                Step::Batch { parts: at_once.collect(), rounds: 1, mixed, outputs },
            ];
            steps.extend((0..parts.len()).map(|index| with([&parts[..index], &parts[index + 1..]].concat())));
            if let [Part { sequence, text: 0, draft }] = parts[..] {
                steps.insert(0, Step::Draft(Draft { sequence, tokens: draft * rounds }));
            }
            alone(steps)
        }
        Step::Cut { draft: Draft { sequence, tokens }, to } => {
            vec![vec![Step::decode(sequence, Some(to)), Step::Shift { sequence, to: tokens }]]
        }
        Step::Abort { draft, .. } => {
            vec![vec![Step::Draft(draft), Step::Remove { sequence: draft.sequence, from: None }]]
        }
        Step::Forget => alone(vec![Step::Clear]),
        Step::Checkpoint { sequence, .. } => alone(vec![Step::Checkpoint { sequence, on_device: false }]),
        _ => Vec::new(),
    }
}

/// The step as one for each of its sequences. A decode goes up to where its text stands after the step, so that earlier
/// ones can then be dropped.
fn for_each_sequence(route: &Route, index: usize, run: &Run) -> Option<Vec<Step>> {
    if let Step::RemoveFromAll { from } = route.steps[index] {
        return Some((0..run.sequences()).map(|sequence| Step::Remove { sequence, from: Some(from) }).collect());
    }
    let Step::Batch { parts, .. } = &route.steps[index] else { return None };
    let after = route.after(index + 1, run.batching());
    let each = parts.iter().map(|part| match part.text {
        0 => Step::Draft(Draft { sequence: part.sequence, tokens: part.draft }),
        _ => Step::decode(part.sequence, Some(after.held(part.sequence).text)),
    });
    Some(each.collect())
}

pub fn simpler_steps(shrinker: &mut Shrinker) -> Result<()> {
    shrinker.attempt(with_route(&shrinker.best, Route::default()))?;
    let mut index = 0;
    while let Some(step) = shrinker.best.b.route.steps.get(index) {
        let best = &shrinker.best;
        let instead = for_each_sequence(&best.b.route, index, &best.b).into_iter().chain(simpler(step));
        let candidates = instead.map(|instead| with_steps(best, |steps| drop(steps.splice(index..=index, instead))));
        index += usize::from(!shrinker.attempt_any(Vec::from_iter(candidates))?);
    }
    as_named(shrinker)?;
    for (index, known) in shrinker.best.b.route.numbers().into_iter().enumerate() {
        shrinker.descend(1, known, |best, value| {
            let mut route = best.b.route.clone();
            route.numbers_mut().into_iter().skip(index).take(1).for_each(|number| *number = value);
            vec![with_route(best, route)]
        })?;
    }
    Ok(())
}

/// A named route that makes only the same calls gives a bug one form, however it was found.
fn as_named(shrinker: &mut Shrinker) -> Result<()> {
    let best = shrinker.best.clone();
    let (chunk, calls) = (best.chunk_tokens(), best.b.route.cache_calls());
    if !best.b.route.is_free_form() || best.b.route.history.is_some() {
        return Ok(());
    }
    for at in BTreeSet::from([1, chunk / 2, chunk - 2]) {
        let drafts = best.b.route.steps.iter().map(|step| if let Step::Draft(draft) = step { draft.tokens } else { 1 });
        let (count, by) = (drafts.max().unwrap_or(1), best.b.route.latest_start().max(1));
        let (size, beside) = (at, 1);
        for pattern in [
            Pattern::Stepwise { at },
            Pattern::Interleave { size, beside },
            Pattern::Redo { at, count },
            Pattern::Copy { at },
            Pattern::Restore { at },
            Pattern::Shift { at, by },
        ] {
            let mut named = with_route(&best, pattern.clone().into());
            if best.relation == Relation::Slots && shrinker.oracle.may_change_relation() {
                named.relation = pattern.relation().unwrap_or(best.relation);
            }
            let has_its_calls = named.b.route.main_cache_call().map_or(calls.is_empty(), |main| calls.contains(main));
            if has_its_calls && shrinker.attempt(named)? {
                return Ok(());
            }
        }
    }
    Ok(())
}
