//! Stored findings, each in a folder that is named after its bug, against the groups that their signatures give.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::Stored;
use crate::result::{Match, Signature, group};

/// The bug and signature of each record under the folders.
fn labelled(folders: &[&str]) -> Vec<(String, Signature)> {
    let mut all = Vec::new();
    for root in folders.iter().map(|folder| Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)) {
        let files = walkdir::WalkDir::new(&root).sort_by_file_name().into_iter().map(|file| file.unwrap().into_path());
        for path in files.filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
            let bug = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_string_lossy().into_owned();
            all.push((bug, Stored::open(&path).unwrap().outline().unwrap().signature()));
        }
    }
    all
}

/// The number of groups of each bug that has several.
fn split_bugs(all: &[(String, Signature)]) -> BTreeMap<&str, usize> {
    let signatures: Vec<Signature> = all.iter().map(|(_, signature)| signature.clone()).collect();
    let mut groups: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    for ((bug, _), first) in all.iter().zip(group(&signatures, Match::Likely)) {
        groups.entry(bug).or_default().insert(first);
    }
    groups.into_iter().map(|(bug, groups)| (bug, groups.len())).filter(|(_, count)| *count > 1).collect()
}

#[test]
fn no_two_bugs_match() {
    let all = labelled(&["tests/samples/signatures", "corpora/regressions"]);
    for ((one, ours), (other, theirs)) in all.iter().flat_map(|one| all.iter().map(move |other| (one, other))) {
        assert!(one == other || ours.compare(theirs) == Match::No, "{one}: {ours}\n{other}: {theirs}");
    }
    assert!(all.len() > 40);
}

#[test]
fn a_fault_in_a_gpu_kernel_stands_for_none_on_the_cpu() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpora/regressions/cuda-expert-rows");
    let on_gpu = Stored::open(&path.join("non-finite-96d262a57810")).unwrap().outline().unwrap();
    let mut on_cpu = on_gpu.clone();
    on_cpu.builds.iter_mut().for_each(|build| build.devices.retain(|device| !device.is_gpu));
    let [on_gpu, on_cpu] = [on_gpu, on_cpu].map(|finding| finding.signature());
    assert_eq!([&on_gpu, &on_cpu].map(|other| other.compare(&on_gpu)), [Match::Certain, Match::No]);
}

#[test]
fn each_sampled_bug_is_one_group_whatever_its_build_family_and_pre_tokenizer() {
    assert_eq!(split_bugs(&labelled(&["tests/samples/signatures"])), BTreeMap::new());
}

#[test]
fn a_listed_bug_is_split_only_by_its_symptoms_kernels_or_learned_families() {
    let all = labelled(&["tests/samples/signatures", "corpora/regressions"]);
    let expected = [
        // In several ubatches, in several calls, or through a route with -kvu.
        ("cogvlm-output-rows", 3),
        // Through the library, or through the server.
        ("copy-full-window", 2),
        // After a copy, or after a removal that sends the search for a cell back, on two families.
        ("copy-window", 3),
        // It crashes on a generated model and is wrong on a twin, and no key joins the two.
        ("cuda-graph-update", 2),
        // Through a route, it needs -kvu too.
        ("plamo2-sequences", 2),
        // Two operations on two types, and once with no audit to name the operation.
        ("q8_1-sum", 5),
        // Its case on one learned family needs outliers, and on another scales.
        ("repack-one-head", 3),
        // Two families, and two triggers on one of them.
        ("reserve-streams", 3),
        // The state of one sequence, or of the whole context.
        ("restore-indexer", 2),
        // Two families, one of them in a case with flash attention and -kvu.
        ("server-swa-full", 2),
        // Only the source tells whether two families that go wrong after a shift have one bug.
        ("shift-indexer", 2),
        ("shift-rope-type", 2),
        ("shift-unrotated-keys", 9),
    ];
    assert_eq!(split_bugs(&all), BTreeMap::from(expected));
}

#[test]
fn a_signature_holds_no_line_size_address_or_pre_tokenizer() {
    let varying = regex::Regex::new(r":\d|\d{3}|0x|qwen2|gpt-2|llama3|sentencepiece").unwrap();
    for (bug, signature) in labelled(&["tests/samples/signatures", "corpora/regressions"]) {
        assert!(!varying.is_match(&signature.to_string()), "{bug}: {signature}");
    }
}
