//! Passes that simplify the model, the knobs and the sides' difference.

use super::Shrinker;
use super::text::plain_text;
use crate::case::{Case, Kind, Knob, Model, Relation, Route, Run};
use crate::error::Result;
use crate::model::{Family, Recipe, WeightType};

/// To F32, to the plainest tokenizer, and to the smallest shape.
const BOLD_MODEL_STEPS: usize = 3;

pub fn simpler_model(shrinker: &mut Shrinker) -> Result<()> {
    // The earliest family that shows the fault is what makes two findings of one bug alike.
    if let Some(recipe) = shrinker.best.recipe().cloned() {
        let on_family = |family: Family| {
            let defaults = [WeightType::F32, recipe.weights].map(|weights| family.recipe(weights, 0));
            let defaults =
                defaults.into_iter().map(|default| Recipe { pre_tokenizer: recipe.pre_tokenizer.clone(), ..default });
            // A fault that needs a certain shape would otherwise stay in whichever family it was found in.
            defaults.chain(recipe.moved_to(&family))
        };
        let earlier = Family::all_written().take_while(|family| family.name() != recipe.family).chain(recipe.family());
        // On another kind of memory, what shows may be another bug.
        let facts = recipe.facts();
        let alike = earlier.flat_map(on_family).filter(|simpler| !simpler.facts().has_memory_beyond(&facts));
        let candidates = alike.map(|simpler| on_model(&shrinker.best, &Model::Generated(simpler)));
        shrinker.attempt_any(candidates.collect::<Vec<_>>())?;
    }
    // Candidates come boldest first, and those that failed are likely to fail again, so each round starts near where
    // the last one succeeded. The shrinker's fixed point makes up for what that passes over.
    let mut passed_over = 0;
    'rounds: while let Some(recipe) = shrinker.best.recipe().cloned() {
        for (index, simpler) in recipe.simpler().into_iter().enumerate().skip(passed_over) {
            if shrinker.attempt(on_model(&shrinker.best, &Model::Generated(simpler)))? {
                passed_over = index.saturating_sub(2);
                continue 'rounds;
            }
        }
        break;
    }
    Ok(())
}

/// Another model may make fewer tokens of the same text, so short texts get some to spare.
pub fn on_model(case: &Case, model: &Model) -> Case {
    case.with_model(model).edited(|run| {
        let enough = 2 * case.a.batching().tokens() as usize + 16;
        if run.text.len() < enough {
            run.text = [&run.text[..], b" ", &plain_text(enough)].concat().into();
        }
    })
}

/// The runs that an edit applies to.
#[derive(Clone, Copy)]
enum Runs {
    All,
    A,
    B,
}

fn edited(case: &Case, runs: Runs, edit: impl Fn(&mut Run)) -> Case {
    let all = case.edited(edit);
    match runs {
        Runs::All => all,
        Runs::A => Case { a: all.a, ..case.clone() },
        Runs::B => Case { b: all.b, ..case.clone() },
    }
}

fn reset(run: &mut Run, knob: Knob) {
    let batching = run.batching();
    match knob {
        Knob::Chunk | Knob::Chunks => {}
        Knob::Batch => run.side.knobs.set(knob, batching.chunk * batching.sequences),
        _ => run.side.knobs.put(knob, knob.simplest()),
    }
}

/// A few bold steps that most faults survive, and that make every later run cheaper.
pub fn strip(shrinker: &mut Shrinker) -> Result<()> {
    let differing = shrinker.best.a.side.knobs.differences(&shrinker.best.b.side.knobs);
    // A user's model may need its threads, and its devices, to run in good time.
    if shrinker.best.recipe().is_some() {
        let shared = || Knob::ALL.iter().copied().filter(|knob| !differing.contains(knob));
        shrinker.attempt(shrinker.best.edited(|run| shared().for_each(|knob| reset(run, knob))))?;
        shrinker.attempt(
            shrinker
                .best
                .edited(|run| [Knob::Threads, Knob::BatchThreads].into_iter().for_each(|knob| reset(run, knob))),
        )?;
        for _ in 0..BOLD_MODEL_STEPS {
            let boldest = shrinker.best.recipe().map(Recipe::simpler).unwrap_or_default().into_iter().take(2);
            let candidates: Vec<Case> =
                boldest.map(|simpler| on_model(&shrinker.best, &Model::Generated(simpler))).collect();
            if !shrinker.attempt_any(candidates)? {
                break;
            }
        }
    }
    Ok(())
}

pub fn simpler_knobs(shrinker: &mut Shrinker) -> Result<()> {
    // These two often must match.
    for value in ["f16", "f32", "q8_0"] {
        shrinker.attempt(shrinker.best.with_knob(Knob::CacheK, Some(value)).with_knob(Knob::CacheV, Some(value)))?;
    }
    for &knob in Knob::ALL.iter().filter(|knob| !matches!(knob, Knob::Chunk | Knob::Chunks)) {
        if shrinker.attempt(shrinker.best.edited(|run| reset(run, knob)))? {
            continue;
        }
        let [a, b] = [&shrinker.best.a, &shrinker.best.b].map(|run| run.side.knobs.get(knob).map(String::from));
        if a == b || shrinker.attempt_any([&a, &b].map(|value| shrinker.best.with_knob(knob, value.as_deref())))? {
            simpler_value(shrinker, knob, Runs::All)?;
        } else {
            simpler_value(shrinker, knob, Runs::A)?;
            simpler_value(shrinker, knob, Runs::B)?;
        }
    }
    let names: Vec<String> = shrinker.best.runs().flat_map(|run| run.side.variables.keys().cloned()).collect();
    for name in names {
        shrinker.attempt(shrinker.best.edited(|run| drop(run.side.variables.remove(&name))))?;
    }
    shrinker.attempt(shrinker.best.edited(|run| run.side.unknown.clear())).map(drop)
}

fn simpler_value(shrinker: &mut Shrinker, knob: Knob, runs: Runs) -> Result<()> {
    let own = if matches!(runs, Runs::B) { &shrinker.best.b } else { &shrinker.best.a };
    let Some(value) = own.side.knobs.get(knob).filter(|_| own.side.knobs.is_set(knob)).map(String::from) else {
        return Ok(());
    };
    if shrinker.attempt(edited(&shrinker.best, runs, |run| reset(run, knob)))? {
        return Ok(());
    }
    let with = |case: &Case, value: &str| edited(case, runs, |run| run.side.knobs.set(knob, value));
    match knob.spec().kind {
        Kind::Count { min, .. } => {
            shrinker.descend(min, value.parse().unwrap_or(min), |best, count| vec![with(best, &count.to_string())])
        }
        Kind::Choice(choices) => {
            let earlier = choices.iter().take_while(|choice| **choice != value);
            shrinker.attempt_any(earlier.map(|choice| with(&shrinker.best, choice)).collect::<Vec<_>>()).map(drop)
        }
        Kind::List { accumulates: true } => {
            let items: Vec<&str> = value.split(',').collect();
            let without = |index: usize| [&items[..index], &items[index + 1..]].concat().join(",");
            let shorter = (0..items.len()).map(without).filter(|list| !list.is_empty());
            shrinker.attempt_any(shorter.map(|list| with(&shrinker.best, &list)).collect::<Vec<_>>()).map(drop)
        }
        _ => Ok(()),
    }
}

/// Many relations show one faulty kernel, each with a knob that only serves to get round it. A side against itself
/// without one of its own knobs needs no such knob, and so is the same case however the fault was found.
pub fn plainer_relation(shrinker: &mut Shrinker) -> Result<()> {
    if !shrinker.oracle.may_change_relation() {
        return Ok(());
    }
    for run in [shrinker.best.a.clone(), shrinker.best.b.clone()] {
        let b = Run { route: Route::default(), prelude: Vec::new(), ..run };
        for (knob, _) in b.side.knobs.iter().filter(|(knob, _)| !matches!(knob, Knob::Chunk | Knob::Chunks)) {
            let mut a = b.clone();
            reset(&mut a, knob);
            let relation = Relation::derived().iter().find(|relation| relation.knobs().contains(&knob));
            let case = relation.filter(|_| a != b).map(|&relation| Case {
                a,
                b: b.clone(),
                relation,
                expect: relation.expect(),
            });
            if case.map_or(Ok(false), |case| shrinker.take_if_it_shows(case))? {
                return Ok(());
            }
        }
    }
    Ok(())
}
