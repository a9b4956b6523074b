//! What a search does with a corpus.

use std::collections::BTreeSet;
use std::path::Path;

use super::Campaign;
use crate::case::{Case, Expect, Knob, Model, Relation, Run, Side, fingerprint};
use crate::compare::Harness;
use crate::model::{Recipe, WeightType};
use crate::result::{Comparison, Evidence, Rate, Verdict};
use crate::store::Corpus;
use crate::target::fake::Fault;

fn case(number: u32) -> Case {
    let side = Side::parse(&format!("-c {} -b 64 --chunks 1 -t 1", 33 + number)).unwrap().side;
    let model = Model::Generated(Recipe::new("llama", WeightType::Q4_0, 0).unwrap());
    let a = Run::new(model, side, "x".repeat(200).as_str().into());
    let mut b = a.clone();
    b.side.knobs.set(Knob::Threads, 2);
    Case { a, b, relation: Relation::Threads, expect: Expect::Identical }
}

/// Gives the corpus 40 pool cases and 5 regression entries, and returns the latter as the log names them.
fn fill(folder: &Path, campaign: &Campaign) -> BTreeSet<String> {
    let (corpus, harness) = (Corpus::open(folder).unwrap(), Harness::new(campaign.builds.clone()));
    for number in 0..40 {
        corpus
            .add(
                &Case::repeating(&case(number % 20 + 5).b).with_knob(Knob::Ubatch, Some(&(number + 1).to_string())),
                harness.setup(),
            )
            .unwrap();
    }
    let add = |number| {
        let comparison = Comparison::new(Verdict::Wrong, Default::default(), Default::default());
        let evidence = Evidence { case: case(number), comparison, rate: Rate { hits: 1, runs: 1 } };
        corpus.add_finding(&harness.finding(evidence), harness.setup()).unwrap();
        format!("{:016x}", fingerprint(&case(number)))
    };
    (0..5).map(add).collect()
}

#[test]
fn regression_entries_run_first_and_each_in_one_shard() {
    for shards in [1, 3] {
        let (mut run, mut entries) = (Vec::new(), BTreeSet::new());
        for shard in 0..shards {
            let mut campaign = Campaign::healthy();
            let folder = campaign.folder.path().join("corpus");
            entries = fill(&folder, &campaign);
            campaign.search.corpus = Some(Corpus::open(&folder).unwrap());
            (campaign.search.shard, campaign.search.runs) = ((shard, shards), Some(8));
            run.extend(campaign.run().cases.into_iter().take_while(|case| entries.contains(case)));
        }
        run.sort();
        assert_eq!(run, Vec::from_iter(entries), "{shards} shards");
    }
}

/// The fault is too small to stand out of the noise of quantized weights.
#[test]
fn the_second_opinion_in_f32_is_run_whatever_shard_it_would_fall_in() {
    let mut next = Vec::new();
    for shard in 0..8 {
        let mut campaign = Campaign::new(|request| (request.run.batching().ubatch == 1).then_some(Fault::Faint));
        campaign = campaign.varying(&[Relation::Ubatch]);
        campaign.search.guidance.clear();
        (campaign.search.shard, campaign.options.max_findings) = ((shard, 50), 1);
        let ended = campaign.run();
        let is_suspicious = |(verdict, excess): &(Verdict, f64)| *verdict == Verdict::Rounding && *excess > 0.15;
        next.extend(ended.verdicts.windows(2).filter(|pair| is_suspicious(&pair[0])).map(|pair| pair[1].0));
    }
    assert!(!next.is_empty() && next.iter().all(|verdict| *verdict == Verdict::Wrong), "{next:?}");
}
