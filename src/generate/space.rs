//! What a search may vary: the knobs that aren't pinned and that its builds have, and the relations that follow.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Length;
use crate::case::{Case, Expect, Knob, Knobs, Needs, Relation, Run, Side, rules};
use crate::model::ModelFacts;
use crate::target::Build;

/// What both builds can do, and the machine that they run on.
#[derive(Clone, Debug)]
pub struct Testbed {
    pub knobs: BTreeSet<Knob>,
    /// Names for `-dev`.
    pub gpus: Vec<String>,
    pub cpu_variants: Vec<String>,
    pub max_sequences: u32,
    /// Whether the engines take routes and preludes.
    pub routes: bool,
    /// Whether the nodes of a run can be audited.
    pub tracing: bool,
    /// Whether both have a llama-server.
    pub server: bool,
    pub backends: rules::Backends,
    pub compiles_shaders: bool,
    pub two_builds: bool,
    pub cores: u32,
    /// Those that share the cores.
    pub jobs: u32,
}

impl Testbed {
    pub fn of(builds: &[Arc<Build>; 2], cores: u32) -> Testbed {
        let server = builds.iter().all(|build| build.has_server());
        let [a, b] = builds.each_ref().map(|build| build.capabilities());
        let on_both = |name: &String| b.gpus().any(|device| device.name == *name);
        Testbed {
            knobs: &a.knobs & &b.knobs,
            gpus: a.gpus().map(|device| device.name.clone()).filter(on_both).collect(),
            cpu_variants: a.cpu_variants.iter().filter(|name| b.cpu_variants.contains(name)).cloned().collect(),
            max_sequences: a.max_sequences.min(b.max_sequences),
            routes: a.routes && b.routes,
            tracing: a.tracing && b.tracing,
            server,
            backends: a.backends(),
            compiles_shaders: a.compiles_shaders(),
            two_builds: !builds[0].is_same(&builds[1]),
            cores,
            jobs: 1,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Space {
    sides: [Side; 2],
    pub(super) expect: Expect,
    pinned: BTreeSet<Knob>,
    /// Pinned knobs that side B may leave all the same.
    released: BTreeSet<Knob>,
    /// Relations that are drawn more often, since a pasted command's flags point at them.
    pub favoured: BTreeSet<Relation>,
    pub testbed: Testbed,
    pub relations: Vec<Relation>,
    /// The relations whose routes two builds both take, in some of their cases.
    pub(super) routes: Vec<Relation>,
    /// Whether the `given` cases are side A against a base.
    pub has_base: bool,
    /// Types that half of the caches get.
    pub cache_types: Vec<&'static str>,
    pub max_tokens: u32,
    /// The same for the few cases that go far.
    pub far_tokens: u32,
    pub(super) chunk_bound: u32,
    pub(super) max_chunk: u32,
    /// The `-b` of a pasted command.
    pub batch_bound: u32,
}

/// Which other placement knobs make sense depends on these, so a pin on one holds them all.
const SPLIT: &[Knob] = &[Knob::Devices, Knob::SplitMode, Knob::TensorSplit, Knob::MainGpu];

impl Space {
    /// With an expectation, the user gave both sides; without one, side B is derived.
    pub fn new(
        sides: [Side; 2],
        expect: Option<Expect>,
        testbed: &Testbed,
        max_tokens: u32,
        chunk_bound: Option<u32>,
    ) -> Space {
        let mut pinned: BTreeSet<Knob> =
            sides.iter().flat_map(|side| side.knobs.iter()).map(|(knob, _)| knob).collect();
        if pinned.contains(&Knob::Threads) {
            pinned.insert(Knob::BatchThreads);
        }
        if SPLIT.iter().any(|knob| pinned.contains(knob)) {
            pinned.extend(SPLIT.iter().chain(&[Knob::CudaDevices]));
        }
        let mut testbed = testbed.clone();
        for named in sides.iter().filter_map(|side| side.knobs.get(Knob::Devices)) {
            testbed.gpus.retain(|gpu| named.split(',').any(|name| name == gpu));
        }
        let mut space = Space {
            sides,
            expect: expect.unwrap_or(Expect::Identical),
            pinned,
            released: BTreeSet::new(),
            favoured: BTreeSet::new(),
            testbed,
            relations: vec![Relation::Given],
            routes: Vec::new(),
            has_base: false,
            batch_bound: u32::MAX,
            cache_types: Vec::new(),
            max_tokens,
            far_tokens: max_tokens,
            chunk_bound: chunk_bound.unwrap_or(u32::MAX),
            max_chunk: chunk_bound.unwrap_or(u32::MAX).min(max_tokens),
        };
        if expect.is_none() {
            space.offer_relations();
        }
        if space.testbed.two_builds && space.testbed.routes {
            space.routes = Relation::derived().iter().copied().filter(|it| it.spec().needs == Needs::Routes).collect();
        }
        space
    }

    fn offer_relations(&mut self) {
        self.relations = Relation::derived().iter().copied().filter(|it| self.obstacle(*it).is_none()).collect();
    }

    /// Lets the relations vary these pinned knobs on side B, while side A keeps its pins.
    pub fn release(&mut self, is_released: impl Fn(Knob) -> bool) {
        self.released.extend(self.pinned.iter().copied().filter(|knob| is_released(*knob)));
        let varies_one = |relation: &Relation| relation.knobs().iter().any(|knob| self.released.contains(knob));
        self.favoured.extend(Relation::derived().iter().copied().filter(varies_one));
        self.offer_relations();
    }

    /// Puts side A back on its pins after a relation has set both sides. Where it gave them to B, the sides change places.
    pub(super) fn hold_side_a(&self, case: &mut Case) {
        let pins = &self.sides[0].knobs;
        let departures = |run: &Run| {
            Vec::from_iter(self.released.iter().copied().filter(|knob| run.side.knobs.get(*knob) != pins.get(*knob)))
        };
        if !departures(&case.a).is_empty() && departures(&case.b).is_empty() {
            std::mem::swap(&mut case.a.side.knobs, &mut case.b.side.knobs);
        }
        departures(&case.a).into_iter().for_each(|knob| case.a.side.knobs.put(knob, pins.get(knob)));
    }

    /// Side A's pins on these knobs.
    pub fn pins_of(&self, knobs: &[Knob]) -> Knobs {
        let pins = self.sides[0].knobs.iter().filter(|(knob, _)| knobs.contains(knob));
        pins.fold(Knobs::default(), |pins, (knob, value)| pins.with(knob, value))
    }

    pub fn longest_chunk(&self) -> u32 {
        self.chunk_bound.min(self.far_tokens)
    }

    /// Adds cases that hold side A against the same side on a base.
    pub fn add_base(&mut self, base: &Build) {
        self.routes = self
            .relations
            .iter()
            .copied()
            .filter(|it| it.spec().needs == Needs::Routes && base.capabilities().routes)
            .collect();
        // Nothing could tell a server's old bugs from new ones.
        self.relations.retain(|relation| *relation != Relation::Server || base.has_server());
        self.relations.push(Relation::Given);
        (self.has_base, self.expect) = (true, Expect::Close);
    }

    pub fn has_device(&self) -> bool {
        !self.testbed.gpus.is_empty()
    }

    pub fn expectation(&self, case: &Case, facts: &ModelFacts) -> Expect {
        rules::expectation(case, facts, rules::Backends { gpu: self.has_device(), ..self.testbed.backends })
    }

    pub fn is_free(&self, knob: Knob) -> bool {
        self.testbed.knobs.contains(&knob) && !self.pinned.contains(&knob)
    }

    /// Whether the sides of a case may differ in it.
    pub(super) fn may_vary(&self, knob: Knob) -> bool {
        self.is_free(knob) || (self.testbed.knobs.contains(&knob) && self.released.contains(&knob))
    }

    /// The value that a pin gives a knob on side A.
    pub(super) fn pin(&self, knob: Knob) -> Option<u32> {
        self.sides[0].knobs.count(knob).filter(|_| self.pinned.contains(&knob))
    }

    /// The devices that a model can be split over, and whether they are virtual ones.
    pub(super) fn split_devices(&self) -> Option<(usize, bool)> {
        match self.testbed.gpus.len() {
            1 if self.is_free(Knob::CudaDevices) => Some((2, true)),
            0 | 1 => None,
            count => Some((count, false)),
        }
    }

    /// Why a relation can't be offered, if it can't.
    pub fn obstacle(&self, relation: Relation) -> Option<String> {
        use Relation::*;
        let knobs = relation.knobs();
        let all_needed = matches!(relation, Threads | CacheType | Split);
        let pinned = knobs.iter().find(|knob| self.pinned.contains(knob) && !self.released.contains(knob));
        let none_free = !knobs.is_empty() && !knobs.iter().any(|knob| self.may_vary(*knob));
        match pinned {
            Some(knob) if all_needed || none_free => Some(format!("{} is pinned", knob.spelling())),
            _ if none_free && relation == Switch => Some("the build has no such switch".into()),
            _ if none_free && relation == CpuVariant => Some("the build has no two CPU variants that run here".into()),
            _ if none_free => Some(format!("the build lacks {}", knobs[0].spelling())),
            _ => match relation.spec().needs {
                Needs::Device if !self.has_device() => Some("there is no device".into()),
                Needs::TwoDevices if self.split_devices().is_none() => Some("there is no second device".into()),
                Needs::Preludes | Needs::Routes if !self.testbed.routes => Some("the tool engine can't do it".into()),
                Needs::Server if !self.testbed.server => Some("the build has no llama-server".into()),
                Needs::Server if self.pin(Knob::Chunks).is_some_and(|chunks| chunks > 1) => {
                    Some("--chunks is pinned".into())
                }
                Needs::Tracing if !self.testbed.routes => Some("the tool engine can't do it".into()),
                Needs::Tracing if !self.testbed.tracing => Some("the build doesn't show its nodes".into()),
                Needs::Tracing => rules::audit_obstacle(&self.sides[0].knobs),
                _ => None,
            },
        }
    }

    /// The classes of length worth drawing.
    pub fn lengths(&self, two_models: bool) -> Vec<Length> {
        // Given sides with one tokenizer can't differ in it, and a failure that they share is no finding.
        let tests_tokenizer = match self.relations[0] {
            _ if self.is_all_served() => false,
            Relation::Given => self.testbed.two_builds || two_models,
            first => first == Relation::Repeat,
        };
        let is_possible = |length: &Length| match (length, self.pin(Knob::Chunk)) {
            (Length::HugeText, _) => tests_tokenizer,
            (_, Some(chunk)) => Length::of_chunk(chunk) == *length,
            (_, None) => length.range().0 <= self.max_chunk,
        };
        let lengths = Vec::from_iter(Length::ALL.into_iter().filter(is_possible));
        // Starting a server costs more than a tiny case saves.
        lengths[usize::from(self.is_all_served() && lengths.starts_with(&[Length::Tiny, Length::Short]))..].to_vec()
    }

    /// Whether every case goes through llama-server.
    pub fn is_all_served(&self) -> bool {
        self.routes == [Relation::Server]
    }

    /// Leaves only the cases that do.
    pub fn serve_all(&mut self) {
        self.relations.retain(|relation| matches!(relation, Relation::Given | Relation::Server));
        self.routes = vec![Relation::Server];
    }

    /// A side with its pins, and the drawn value of every free knob.
    pub fn side(&self, which: usize, drawn: &Knobs) -> Side {
        let mut side = self.sides[which].clone();
        drawn.iter().filter(|(knob, _)| self.is_free(*knob)).for_each(|(knob, value)| side.knobs.set(knob, value));
        if self.is_free(Knob::Batch) && side.knobs.count(Knob::Batch) > Some(self.batch_bound) {
            side.knobs.set(Knob::Batch, self.batch_bound);
        }
        if !side.knobs.is_set(Knob::Threads) {
            side.knobs.set(Knob::Threads, self.testbed.cores);
        }
        side
    }

    /// A stored case on this search's builds, if it keeps to the pins and to the relations on offer.
    pub fn adopt(&self, case: &Case) -> Option<Case> {
        let keeps_pins = |(run, own): (&Run, &Side)| {
            self.pinned.iter().all(|knob| run.side.knobs.get(*knob) == own.knobs.get(*knob))
        };
        if ![&case.a, &case.b].into_iter().zip(&self.sides).all(keeps_pins) {
            return None;
        }
        let mut case = self.with_pins(case);
        if case.relation == Relation::Given {
            case.expect = self.expect;
        }
        let differences = case.a.side.knobs.differences(&case.b.side.knobs);
        let only_pins_differ =
            case.relation != Relation::Given || differences.iter().all(|knob| self.pinned.contains(knob));
        (self.relations.contains(&case.relation) && only_pins_differ).then_some(case)
    }

    /// A regression entry, under this search's pins. On two given builds, it is its side B that both run.
    pub fn adopt_regression(&self, case: &Case) -> Option<Case> {
        let is_against_other_build = self.relations == [Relation::Given] && self.testbed.two_builds;
        let mut case = match case.relation {
            Relation::Given
                if case.a.side.knobs.differences(&case.b.side.knobs).is_empty()
                    && self.relations.contains(&Relation::Given) =>
            {
                Case { expect: self.expect, ..case.clone() }
            }
            _ if is_against_other_build => {
                Case { relation: Relation::Given, expect: self.expect, ..Case::repeating(&case.b) }
            }
            // It brings its own two sides, which one build can run.
            Relation::Given if !self.relations.contains(&Relation::Given) || self.has_base => case.clone(),
            Relation::Given => return self.adopt(case),
            relation => Some(case.clone()).filter(|_| self.relations.contains(&relation))?,
        };
        case = self.with_pins(&case);
        rules::align(&mut case).then_some(case)
    }

    /// With this search's builds, variables and pins.
    fn with_pins(&self, case: &Case) -> Case {
        let [a, b] = self.sides.each_ref().map(|own| {
            case.edited(|run| {
                run.side = Side { knobs: run.side.knobs.clone(), ..own.clone() };
                run.side.knobs.overlay(&own.knobs);
            })
        });
        let mut pinned = Case { a: a.a, ..b };
        for &knob in case.relation.knobs().iter().filter(|knob| self.released.contains(knob)) {
            pinned.b.side.knobs.put(knob, case.b.side.knobs.get(knob));
        }
        pinned
    }

    /// Whether a case is of side A against the base.
    pub fn is_against_base(&self, case: &Case) -> bool {
        self.has_base && case.relation == Relation::Given && case.a.side.knobs == case.b.side.knobs
    }

    /// Whether the case can be run, and llama.cpp wouldn't clamp its sides' difference away.
    pub fn allows(&self, case: &Case, facts: &ModelFacts) -> bool {
        let refused = case.runs().any(|run| rules::impossibility(run, facts, self.testbed.max_sequences).is_some());
        let (a, b) = (&case.a, &case.b);
        let differ_otherwise = self.testbed.two_builds
            || (&a.model, &a.side.variables, &a.side.unknown) != (&b.model, &b.side.variables, &b.side.unknown);
        let meant_to_differ = !case.relation.knobs().is_empty() || !a.side.knobs.differences(&b.side.knobs).is_empty();
        let clamped = || rules::effective(a, facts).differences(&rules::effective(b, facts)).is_empty();
        !refused
            && a.batching().tokens() <= u64::from(self.far_tokens)
            && (differ_otherwise || !meant_to_differ || !clamped())
    }
}
