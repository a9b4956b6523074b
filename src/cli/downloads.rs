//! Finds the model that `-hf` names among those that llama.cpp has downloaded. pplfuzz downloads nothing.

use std::path::{Path, PathBuf};

use crate::case::Download;
use crate::sys::host;

/// What llama.cpp prefers where no quantization is named.
const USUAL_QUANTIZATIONS: [&str; 3] = ["Q4_K_M", "Q8_0", "Q4_0"];
/// Files beside a model that aren't one.
const COMPANIONS: [&str; 5] = ["MMPROJ", "IMATRIX", "MTP-", "DFLASH-", "EAGLE3-"];

/// The hub's cache, which newer builds share, and the folder of older ones.
fn caches() -> Vec<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = variable("XDG_CACHE_HOME").or(host::home().map(|home| home.join(".cache")));
    let mac = host::home().map(|home| home.join("Library/Caches/llama.cpp"));
    let named = ["LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].map(variable);
    let usual = ["huggingface/hub", "llama.cpp"].map(|below| Some(user.as_ref()?.join(below)));
    named
        .into_iter()
        .chain([variable("HF_HOME").map(|home| home.join("hub"))])
        .chain(usual)
        .chain([mac])
        .flatten()
        .collect()
}

/// The cause, where it isn't there.
pub fn find(download: &Download, variables: &std::collections::BTreeMap<String, String>) -> Result<PathBuf, String> {
    let Some(repository) = &download.repository else {
        return Err(format!("pplfuzz doesn't download {}", download.address.as_deref().unwrap_or("models")));
    };
    let own = variables
        .get("LLAMA_CACHE")
        .map(PathBuf::from)
        .or(variables.get("HF_HOME").map(|it| Path::new(it).join("hub")));
    let mut caches = own.into_iter().chain(caches());
    caches.find_map(|cache| in_cache(&cache, repository, download.file.as_deref())).ok_or_else(|| {
        format!("{repository} is not in llama.cpp's cache; run the command once, and llama.cpp downloads it")
    })
}

fn in_cache(cache: &Path, repository: &str, file: Option<&str>) -> Option<PathBuf> {
    let (repository, quantization) = repository.split_once(':').unwrap_or((repository, "latest"));
    let mut files = models_of(cache, repository);
    if let Some(file) = file {
        return files.into_iter().find(|(name, _)| *name == file.replace('/', "_").to_uppercase()).map(|it| it.1);
    }
    let is_later_part = |name: &str| name.contains("-OF-") && !name.contains("-00001-OF-");
    files.retain(|(name, _)| !COMPANIONS.iter().any(|word| name.contains(word)) && !is_later_part(name));
    // `F16` is not `BF16`, nor is `Q4_K` `Q4_K_M`.
    let of_type = |wanted: &str| {
        let pattern = regex::Regex::new(&format!("(^|[^A-Z0-9]){}[.-]", regex::escape(&wanted.to_uppercase()))).ok()?;
        files.iter().find(|(name, _)| pattern.is_match(name))
    };
    let found = match quantization {
        "latest" => USUAL_QUANTIZATIONS.into_iter().find_map(of_type).or(files.first()),
        named => of_type(named),
    };
    found.map(|(_, path)| path.clone())
}

/// Each GGUF file of a repository, by its name in capitals with `_` for `/`. The current revision's come first.
fn models_of(cache: &Path, repository: &str) -> Vec<(String, PathBuf)> {
    let hub = cache.join(format!("models--{}", repository.replace('/', "--")));
    let current = std::fs::read_to_string(hub.join("refs/main")).unwrap_or_default();
    let under = |folder: PathBuf, depth: usize| {
        let entries = walkdir::WalkDir::new(&folder).max_depth(depth).sort_by_file_name().into_iter().flatten();
        let paths = entries.map(walkdir::DirEntry::into_path).filter(|path| path.is_file());
        let named = move |path: PathBuf| {
            Some((path.strip_prefix(&folder).ok()?.to_str()?.replace('/', "_").to_uppercase(), path))
        };
        paths.filter_map(named).filter(|(name, _)| name.ends_with(".GGUF"))
    };
    let mut revisions = Vec::from_iter(std::fs::read_dir(hub.join("snapshots")).into_iter().flatten().flatten());
    revisions.sort_by_key(|revision| (revision.file_name() != current.trim(), revision.file_name()));
    let prefix = format!("{}_", repository.replace('/', "_").to_uppercase());
    let flat = under(cache.to_owned(), 1).filter_map(|(name, path)| Some((name.strip_prefix(&prefix)?.into(), path)));
    revisions.into_iter().flat_map(|revision| under(revision.path(), usize::MAX)).chain(flat).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_chosen_as_llama_cpp_chooses_it() {
        let cache = tempfile::tempdir().unwrap();
        let snapshot = "models--org--Tiny-GGUF/snapshots/abc";
        for file in
            ["mmproj-F16", "Tiny-BF16", "Tiny-Q4_K_M", "Q8_0/Tiny-Q8_0-00002-of-00002", "Q8_0/Tiny-Q8_0-00001-of-00002"]
        {
            let path = cache.path().join(format!("{snapshot}/{file}.gguf"));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        std::fs::write(cache.path().join("org_Old_old.Q5_0.gguf"), "").unwrap();
        let found = |repository, file| {
            in_cache(cache.path(), repository, file).map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned())
        };
        assert_eq!(found("org/Tiny-GGUF", None).unwrap(), "Tiny-Q4_K_M");
        assert_eq!(found("org/Tiny-GGUF:q8_0", None).unwrap(), "Tiny-Q8_0-00001-of-00002");
        assert_eq!(found("org/Tiny-GGUF", Some("Tiny-BF16.gguf")).unwrap(), "Tiny-BF16");
        assert_eq!(found("org/Old", None).unwrap(), "org_Old_old.Q5_0");
        assert_eq!([found("org/Tiny-GGUF:F16", None), found("org/Tiny-GGUF:Q4_K", None)], [None, None]);
    }
}
