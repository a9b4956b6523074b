use std::fs::{self, File, FileTimes};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use super::llama;
use crate::model::{ModelCache, Recipe};

fn model(cache: &ModelCache, seed: u64) -> PathBuf {
    cache.path(&Recipe { seed, ..llama() }).unwrap()
}

fn age(path: &Path) {
    let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
    File::open(path).unwrap().set_times(FileTimes::new().set_accessed(an_hour_ago)).unwrap();
}

#[test]
fn a_cut_off_model_is_generated_again() {
    let folder = tempfile::tempdir().unwrap();
    let cache = ModelCache::new(folder.path().join("models"));
    fs::write(model(&cache, 0), b"GGUF").unwrap();
    assert_eq!(fs::read(model(&cache, 0)).unwrap(), llama().to_gguf().unwrap());
}

#[test]
fn idle_models_are_evicted_and_other_files_are_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("notes.txt");
    fs::write(&notes, "mine").unwrap();
    let cache = ModelCache::bounded(folder.path().to_owned(), 2 * llama().facts().bytes, 100);
    let [idle, used_again] = [0, 1].map(|seed| model(&cache, seed));
    [&notes, &idle, &used_again].into_iter().for_each(|path| age(path));
    model(&cache, 1);
    model(&cache, 2);
    assert!(!idle.exists() && used_again.exists() && notes.exists());
}

#[test]
fn models_in_use_stay_until_the_hard_bound() {
    let folder = tempfile::tempdir().unwrap();
    let cache = ModelCache::bounded(folder.path().to_owned(), u64::MAX, 2);
    (0..20).for_each(|seed| _ = model(&cache, seed));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 8);
}

#[test]
fn caches_that_share_a_folder_only_ever_see_whole_models() {
    let folder = tempfile::tempdir().unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let cache = ModelCache::new(folder.path().to_owned());
                for seed in 0..10 {
                    assert!(fs::read(model(&cache, seed)).unwrap() == Recipe { seed, ..llama() }.to_gguf().unwrap());
                }
            });
        }
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 10);
}
