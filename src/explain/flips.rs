//! Each knob and switch, changed alone. Which ones, and to what, follows from the knob table.

use super::probe::{Answer, Probe};
use crate::case::{Case, Draw, Kind, Knob, Knobs, Model, Run, quote};
use crate::error::Result;
use crate::model::WeightType;
use crate::result::Flip;

pub struct Change {
    words: String,
    sides: &'static str,
    /// `None` where the case has this setting already.
    case: Option<Case>,
}

/// What maintainers ask for and the switches, then all the rest.
pub fn plan(probe: &Probe) -> Result<[Vec<Change>; 2]> {
    let mut first = asked_for(probe)?;
    let mut later = Vec::new();
    let mut knobs: Vec<Knob> = Knob::ALL.iter().copied().filter(|knob| can_matter(probe, *knob)).collect();
    // Each switch costs new processes, and a device's are the likeliest to be the answer.
    knobs.sort_by_key(|knob| knob.spec().kind == Kind::Switch { backend: "CPU" });
    for knob in knobs {
        for change in changes_of(probe, knob) {
            let is_new = first.iter().all(|earlier| (&earlier.words, earlier.sides) != (&change.words, change.sides));
            let aligned = change.case.clone().map(|case| probe.aligned(case)).transpose()?.flatten();
            let Some(case) = aligned.filter(|_| is_new) else { continue };
            if !changes_nothing(probe, &case)? && !probe.levels_sides(&case)? && probe.harness.refusal(&case)?.is_none()
            {
                if knob.is_switch() { &mut first } else { &mut later }.push(change);
            }
        }
    }
    Ok([first, later])
}

pub fn run(probe: &mut Probe, changes: Vec<Change>) -> Result<Vec<Flip>> {
    let mut flips = Vec::new();
    for Change { words, sides, case } in changes {
        let verdict = probe.evidence.comparison.verdict;
        let unchanged = Answer { verdict, fault_stays: Some(true), remark: Some("the case is so already".into()) };
        let answer = case.map_or(Ok(Some(unchanged)), |case| probe.ask(case))?;
        flips.extend(answer.map(|Answer { verdict, fault_stays, remark }| Flip {
            change: words,
            sides: sides.into(),
            verdict,
            fault_stays,
            remark,
        }));
    }
    Ok(flips)
}

/// These are listed even where they change nothing or can't be run, since that answers the question too.
fn asked_for(probe: &Probe) -> Result<Vec<Change>> {
    let case = &probe.evidence.case;
    let mut changes = vec![on_both(probe, Knob::Ubatch, Some("1")), on_both(probe, Knob::GpuLayers, Some("0"))];
    if uses_device(probe) {
        // Without layers, a device still gets the large matrix products.
        changes.push(on_both(probe, Knob::Devices, Some("none")));
    } else {
        changes[1].case = None;
    }
    if let Some(recipe) = case.recipe() {
        changes.extend([WeightType::F16, WeightType::F32].map(|weights| Change {
            words: format!("{} weights", weights.name().to_uppercase()),
            sides: Flip::BOTH,
            case: Some(case.with_model(&Model::Generated(recipe.with_weights(weights)))),
        }));
    }
    for change in &mut changes {
        if change.case.as_ref().map(|case| changes_nothing(probe, case)).transpose()? == Some(true) {
            change.case = None;
        }
    }
    Ok(changes)
}

fn changes_nothing(probe: &Probe, changed: &Case) -> Result<bool> {
    let case = &probe.evidence.case;
    let alone = |run: &Run| Run { prelude: Vec::new(), ..run.clone() };
    Ok(probe.same_work(&alone(&case.a), &alone(&changed.a))? && probe.same_work(&alone(&case.b), &alone(&changed.b))?)
}

fn uses_device(probe: &Probe) -> bool {
    let case = &probe.evidence.case;
    let mut sides = [&case.a, &case.b].into_iter().zip(probe.harness.builds());
    sides.any(|(run, build)| build.capabilities().uses_gpu(&run.side))
}

fn can_matter(probe: &Probe, knob: Knob) -> bool {
    // `-c` and `--chunks` say which positions are compared; the edges cover them.
    probe.harness.builds().iter().any(|build| build.capabilities().has(knob))
        && !knob.presents_devices()
        && !matches!(knob, Knob::Chunk | Knob::Chunks)
        && (knob.spec().draw != Draw::Placement || uses_device(probe))
}

fn changes_of(probe: &Probe, knob: Knob) -> Vec<Change> {
    let case = &probe.evidence.case;
    let [a, b] = [&case.a, &case.b].map(|run| run.side.knobs.get(knob));
    if a == b {
        return other_values(knob, a, probe).iter().map(|value| on_both(probe, knob, value.as_deref())).collect();
    }
    let mut changed = [case.clone(), case.clone()];
    changed[0].a.side.knobs.put(knob, b);
    changed[1].b.side.knobs.put(knob, a);
    let changes = changed.into_iter().zip([("a", b), ("b", a)]);
    changes.map(|(case, (sides, value))| Change { words: words(knob, value), sides, case: Some(case) }).collect()
}

/// The simplest value, and one that the search would draw. `None` leaves the knob unset.
fn other_values(knob: Knob, current: Option<&str>, probe: &Probe) -> Vec<Option<String>> {
    let (spec, case) = (knob.spec(), &probe.evidence.case);
    let plainest_variant = probe.harness.builds()[1].capabilities().cpu_variants.first().map(String::as_str);
    if spec.draw == Draw::Batching {
        return vec![Some(case.chunk_tokens().to_string())];
    }
    let drawn = match (spec.kind, spec.draw) {
        (_, Draw::Switched(value)) => Some(value).filter(|_| current.is_none()),
        _ if knob == Knob::CpuVariant => plainest_variant.filter(|_| current.is_none()),
        (Kind::Switch { .. }, _) => Some("1").filter(|_| current.is_none()),
        (_, Draw::Never) => None,
        (Kind::Toggle { .. }, _) => Some("on"),
        (_, Draw::Sometimes { values, .. }) => values.first().copied(),
        (_, Draw::Threads) => Some("2").filter(|_| current == Some("1")),
        (Kind::Choice(choices), Draw::Placement) => choices.get(1).copied(),
        _ => None,
    };
    let values = [knob.simplest()].into_iter().chain(drawn.map(Some));
    values.filter(|value| *value != current).map(|value| value.map(String::from)).collect()
}

fn on_both(probe: &Probe, knob: Knob, value: Option<&str>) -> Change {
    let original = &probe.evidence.case;
    let mut case = original.with_knob(knob, value);
    // To a build that lacks a switch, the variable means nothing.
    let [lacks_a, lacks_b] =
        probe.harness.builds().each_ref().map(|build| knob.is_switch() && !build.capabilities().has(knob));
    if lacks_a {
        case.a = original.a.clone();
    }
    if lacks_b {
        case.b = original.b.clone();
    }
    Change { words: words(knob, value), sides: Flip::BOTH, case: Some(case) }
}

fn words(knob: Knob, value: Option<&str>) -> String {
    let words = value.map(|value| Knobs::words(knob, value)).unwrap_or_default();
    if words.is_empty() {
        return format!("without {}", knob.spelling());
    }
    words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}
