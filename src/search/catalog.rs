//! The families that the jobs learn while they search, and how much of the time each deserves.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use crate::error::Result;
use crate::learn::{LeftOut, Operations, Pupil, Teacher};
use crate::model::{Family, Recipe, Tensor, WeightType};

/// A family that the base lacks, or has another graph for, weighs this many times as much.
const CHANGED: f64 = 30.0;
/// The hand-written families run on every build, and have the widest range of shapes.
const OWN_SHARE: f64 = 0.7;

enum Lead {
    Written(Family),
    Unlearned(String),
    /// An architecture of the base's, whose models are each held against it once.
    Options(String),
    Depths(String),
}

struct Entry {
    family: Family,
    operations: Operations,
    /// Its operations, its kinds of memory and its set of tensors.
    traits: BTreeSet<String>,
    is_changed: bool,
    weight: f64,
}

impl Entry {
    fn weighed(&self) -> f64 {
        self.weight * if self.is_changed { CHANGED } else { 1.0 }
    }
}

pub struct Catalog {
    teacher: Teacher,
    base: Option<Teacher>,
    leads: Mutex<VecDeque<Lead>>,
    entries: Mutex<Vec<Entry>>,
}

/// What came of one lead.
pub enum Surveyed {
    Learned(Family),
    LeftOut(String, LeftOut),
    Written,
    /// Models that the base has taught. Side A's own lessons pass over whatever it can't run.
    Swept(Vec<Recipe>),
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn sweeps(architectures: &[String]) -> impl Iterator<Item = Lead> {
    architectures.iter().cloned().map(Lead::Options).chain(architectures.iter().cloned().map(Lead::Depths))
}

impl Catalog {
    /// For a search of named families, which learns no others.
    pub fn for_sweep(teacher: Teacher, base: Teacher, families: &[Family]) -> Catalog {
        let mut names = base.all_architectures();
        names.retain(|name| families.iter().any(|family| family.architecture() == name));
        Catalog { teacher, base: Some(base), leads: Mutex::new(sweeps(&names).collect()), entries: Mutex::default() }
    }

    /// What the base lacks comes first, and the rest in an order of the seed's, since a short run gets only so far.
    pub fn new(teacher: Teacher, base: Option<Teacher>, written: &[Family], random: &mut impl Rng) -> Catalog {
        let mut names = teacher.architectures();
        names.shuffle(random);
        let is_new = |name: &String| base.as_ref().is_some_and(|it| it.build.capabilities().lacks_architecture(name));
        let (new, others): (Vec<String>, Vec<String>) = names.into_iter().partition(is_new);
        let leads = new.into_iter().map(Lead::Unlearned).chain(written.iter().cloned().map(Lead::Written));
        let leads = leads.chain(others.into_iter().map(Lead::Unlearned));
        let mut of_base = base.as_ref().map(Teacher::all_architectures).unwrap_or_default();
        of_base.shuffle(random);
        let leads = leads.chain(sweeps(&of_base)).collect();
        Catalog { teacher, base, leads: Mutex::new(leads), entries: Mutex::default() }
    }

    /// The architectures that no job has come to.
    pub fn unlearned(&self) -> Vec<String> {
        let name = |lead: &Lead| if let Lead::Unlearned(name) = lead { Some(name.clone()) } else { None };
        locked(&self.leads).iter().filter_map(name).collect()
    }

    pub fn surveyor(&self) -> Surveyor<'_> {
        Surveyor { catalog: self, pupil: self.teacher.pupil(), of_base: self.base.as_ref().map(Teacher::pupil) }
    }

    /// Each trait has a like share, which the families that have it divide among them.
    fn add(&self, family: &Family, operations: Operations, is_changed: bool) {
        let facts = family.recipe(WeightType::F32, 0).facts();
        let memory = [facts.recurrent, facts.window > 0, facts.latent_attention, facts.sparse_cells > 0];
        let names = family.blueprint().into_iter().flat_map(|blueprint| blueprint.tensors.keys());
        let roles = BTreeSet::from_iter(names.map(|name| Tensor::role_of(name)).filter(|it| !it.ends_with(".bias")));
        let traits = operations.keys().cloned().chain([format!("{memory:?}"), format!("{roles:?}")]).collect();

        let mut entries = locked(&self.entries);
        entries.push(Entry { family: family.clone(), operations, traits, is_changed, weight: 0.0 });
        let mut holders = BTreeMap::<String, f64>::new();
        entries.iter().flat_map(|entry| &entry.traits).for_each(|it| *holders.entry(it.clone()).or_default() += 1.0);
        entries.iter_mut().for_each(|entry| entry.weight = entry.traits.iter().map(|it| holders[it].recip()).sum());
    }

    /// `None` stands for the search's own families, which together get `OWN_SHARE` of what the others do.
    pub fn choose(&self, is_wanted: impl Fn(&Family) -> bool, random: &mut impl Rng) -> Option<Family> {
        let entries = locked(&self.entries);
        let wanted = || entries.iter().filter(|entry| is_wanted(&entry.family));
        let own = (None, OWN_SHARE * wanted().map(|entry| entry.weight).sum::<f64>());
        let choices = Vec::from_iter(wanted().map(|entry| (Some(&entry.family), entry.weighed())).chain([own]));
        choices.choose_weighted(random, |(_, weight)| *weight).ok()?.0.cloned()
    }

    /// A family with an operation that has had the fewest `turns`, which counts as a turn for all that it has.
    pub fn choose_by_operation(
        &self,
        turns: &mut Operations,
        is_wanted: impl Fn(&Family) -> bool,
        random: &mut impl Rng,
    ) -> Option<Family> {
        let entries = locked(&self.entries);
        let wanted = || entries.iter().filter(|entry| is_wanted(&entry.family));
        let fewest = |entry: &Entry| entry.operations.keys().map(|it| turns.get(it).copied().unwrap_or(0)).min();
        let least = wanted().filter_map(fewest).min()?;
        let due = Vec::from_iter(wanted().filter(|entry| fewest(entry) == Some(least)));
        let entry = due.choose_weighted(random, |entry| entry.weighed()).ok()?;
        entry.operations.keys().for_each(|operation| *turns.entry(operation.clone()).or_default() += 1);
        Some(entry.family.clone())
    }
}

/// One job's workers for the catalog.
pub struct Surveyor<'a> {
    catalog: &'a Catalog,
    pupil: Pupil<'a>,
    of_base: Option<Pupil<'a>>,
}

impl Surveyor<'_> {
    /// `None` once there are no more leads.
    pub fn follow_lead(&mut self) -> Result<Option<Surveyed>> {
        let Some(lead) = locked(&self.catalog.leads).pop_front() else { return Ok(None) };
        let (family, surveyed) = match lead {
            Lead::Written(family) => (family, Surveyed::Written),
            Lead::Options(name) => return self.sweep(&name, false).map(Surveyed::Swept).map(Some),
            Lead::Depths(name) => return self.sweep(&name, true).map(Surveyed::Swept).map(Some),
            Lead::Unlearned(name) => match self.learn(&name)? {
                Ok(family) => (family.clone(), Surveyed::Learned(family)),
                Err(cause) => return Ok(Some(Surveyed::LeftOut(name, cause))),
            },
        };
        let operations = self.pupil.operations(&family)?;
        let on_base = self.of_base.as_mut().map(|base| base.operations(&family)).transpose()?;
        let is_changed = on_base.is_some_and(|on_base| on_base != operations);
        self.catalog.add(&family, operations, is_changed);
        Ok(Some(surveyed))
    }

    /// Each model has one option, or none.
    fn sweep(&mut self, name: &str, is_deep: bool) -> Result<Vec<Recipe>> {
        let Some(base) = &mut self.of_base else { return Ok(Vec::new()) };
        let Ok(family) = base.learn(name)? else { return Ok(Vec::new()) };
        let families = if is_deep { base.deeper(&family)? } else { vec![family] };
        let recipes = families.iter().flat_map(|family| {
            let options = family.blueprint().into_iter().flat_map(|blueprint| blueprint.options.keys());
            let sets = options.map(|option| BTreeSet::from([option.clone()])).chain([BTreeSet::new()]);
            sets.map(|options| Recipe { options, ..family.recipe(WeightType::F32, 0) })
        });
        Ok(recipes.filter(|recipe| recipe.validate().is_ok()).collect())
    }

    /// A change may have broken the architecture so badly that only the base can teach it.
    fn learn(&mut self, name: &str) -> Result<Result<Family, LeftOut>> {
        let base_has_it =
            self.catalog.base.as_ref().is_some_and(|base| base.architectures().iter().any(|it| it == name));
        Ok(match (self.pupil.learn(name)?, self.of_base.as_mut().filter(|_| base_has_it)) {
            (Err(LeftOut::Failed(cause)), Some(base)) => base.learn(name)?.or(Err(LeftOut::Failed(cause))),
            (learned, _) => learned,
        })
    }
}
