//! Whole campaigns on a fake target, whose clock moves only by what its runs would cost.

mod devices;
mod drawing;
mod findings;
mod gate;
mod kernels;
mod stored;
mod stretches;
mod time;

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::{Guidance, Search, Totals, fuzz};
use crate::case::{Relation, Side};
use crate::generate::{Space, Testbed};
use crate::model::Family;
use crate::result::{Finding, Verdict};
use crate::store::Findings;
use crate::target::fake::{Fake, Fault, Request};
use crate::target::{Build, Setup};
use crate::triage::{Event, Record, TriageOptions};

struct Campaign {
    folder: TempDir,
    builds: [Arc<Build>; 2],
    search: Search,
    options: TriageOptions,
}

struct Ended {
    totals: Totals,
    /// The case of each comparison.
    cases: Vec<String>,
    /// Each with how near it came to the limit of rounding.
    verdicts: Vec<(Verdict, f64)>,
    /// The seconds of the longest comparison.
    slowest: f64,
    time: Duration,
}

impl Campaign {
    /// 200 comparisons of short chunks on one family, with one job.
    fn new(script: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) -> Campaign {
        Campaign::on_device(None, script)
    }

    fn on_device(speedup: Option<f64>, script: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) -> Campaign {
        let folder = tempfile::tempdir().unwrap();
        let build = Fake::with_device("fake", &Setup::for_test(folder.path()), speedup, script);
        let builds = [build.clone(), build];
        let sides = <[Side; 2]>::default();
        let search = Search {
            pasted: None,
            space: Space::new(sides.clone(), None, &Testbed::of(&builds, 2), 64, None),
            models: None,
            families: vec![Family::written("llama").unwrap()],
            catalog: None,
            run_bytes: 1 << 30,
            aim: Default::default(),
            reach: None,
            are_models_named: false,
            large_activations: false,
            texts: Vec::new(),
            corpus: None,
            time: None,
            runs: Some(200),
            jobs: 1,
            shard: (0, 1),
            guidance: vec![Guidance::Budget, Guidance::Novelty, Guidance::Steer],
        };
        let findings = Findings::open(&folder.path().join("out")).unwrap();
        let options = TriageOptions {
            findings,
            shrink_time: Duration::from_secs(60),
            max_findings: 50,
            seed: 1,
            sides,
            base: None,
            known: Vec::new(),
            any_relation: true,
        };
        Campaign { folder, builds, search, options }
    }

    fn healthy() -> Campaign {
        Campaign::new(|_| None)
    }

    fn with_families(mut self, families: &[&str]) -> Campaign {
        self.search.families = families.iter().map(|family| Family::written(family).unwrap()).collect();
        self
    }

    /// Comes after whatever else changes the space.
    fn against_base(mut self, script: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) -> Campaign {
        let base = Fake::build("base", self.builds[0].setup(), script);
        self.search.space.add_base(&base);
        self.options.base = Some(base);
        self
    }

    fn up_to_tokens(mut self, tokens: u32) -> Campaign {
        self.search.space = Space::new(self.options.sides.clone(), None, &Testbed::of(&self.builds, 2), tokens, None);
        self
    }

    fn varying(mut self, relations: &[Relation]) -> Campaign {
        self.search.space.relations = relations.to_vec();
        self.options.any_relation = false;
        self
    }

    fn for_seconds(mut self, time: u64, shrink_time: u64) -> Campaign {
        (self.search.runs, self.search.time) = (None, Some(Duration::from_secs(time)));
        self.options.shrink_time = Duration::from_secs(shrink_time);
        self
    }

    fn try_run(&self) -> (Ended, crate::error::Result<()>) {
        let clock = &self.builds[0].setup().clock;
        let (start, mut totals, mut cases) = (clock.now(), Totals::default(), Vec::new());
        let (mut verdicts, mut slowest) = (Vec::new(), 0f64);
        let ending = fuzz(self.builds.clone(), &self.search, &self.options, start, &mut |event| {
            if let Some(Event::Compared(record)) = &event {
                let Record { case, verdict, excess, seconds, .. } = &**record;
                slowest = slowest.max(*seconds);
                verdicts.push((*verdict, *excess));
                cases.push(case.clone());
            }
            event.into_iter().for_each(|event| totals.add(event));
        });
        (Ended { totals, cases, verdicts, slowest, time: clock.since(start) }, ending)
    }

    fn run(&self) -> Ended {
        let (ended, ending) = self.try_run();
        ending.map(|()| ended).unwrap()
    }

    fn saved(&self) -> usize {
        self.options.findings.outlines().len()
    }
}

impl Ended {
    /// The status and title of each finding, worst first.
    fn listed(mut self) -> Vec<String> {
        self.totals.rank_findings();
        self.totals.findings.iter().map(|listed| format!("{}: {}", listed.status, listed.finding.title())).collect()
    }

    #[track_caller]
    fn only_finding(&self) -> &Finding {
        let causes: Vec<_> = self.totals.findings.iter().map(|listed| listed.finding.title()).collect();
        assert_eq!(causes.len(), 1, "{causes:?}");
        &self.totals.findings[0].finding
    }
}

fn wrong_when(is_faulty: bool) -> Option<Fault> {
    is_faulty.then_some(Fault::Wrong("MUL_MAT"))
}
