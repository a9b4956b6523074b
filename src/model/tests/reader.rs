use std::fs;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{llama, recipe};
use crate::model::weights::Weights;
use crate::model::{Header, ModelFacts, TensorType, Twin, Value, WeightType};

fn write(path: &Path, mut header: Header) {
    header.lay_out();
    fs::write(path, Weights::new(&header).to_gguf().unwrap()).unwrap();
}

fn complaint(path: &Path) -> String {
    ModelFacts::read(path).unwrap_err().to_string()
}

#[test]
fn a_bad_file_gets_one_line_with_its_path_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let whole = llama().to_gguf().unwrap();
    let patched = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    let path = folder.path().join("model.gguf");
    assert!(complaint(&path).contains("No such file"));
    assert!(complaint(folder.path()).contains("not a regular file"));
    for (bytes, cause) in [
        (Vec::new(), "not a GGUF"),
        (b"<html>Not found</html>".to_vec(), "not a GGUF"),
        (whole[..100].to_vec(), "cut off inside its header"),
        (whole[..whole.len() - 1].to_vec(), "its tensors need"),
        (patched(4, &[1]), "GGUF version 1"),
        (patched(8, &[0xff; 8]), "tensors, and the limit is"),
        (patched(16, &[0xff; 8]), "metadata keys, and the limit is"),
        (patched(24, &[0xff; 8]), "bytes in a name, and the limit is"),
        (patched(8, &[0; 8]), "not a language model"),
    ] {
        fs::write(&path, bytes).unwrap();
        let line = complaint(&path);
        assert!(line.contains(cause) && line.contains("model.gguf") && !line.contains('\n'), "{line}");
    }
}

#[test]
fn a_split_model_has_the_tensors_of_all_its_parts() {
    let folder = tempfile::tempdir().unwrap();
    let part = |number| folder.path().join(format!("model-0000{number}-of-00002.gguf"));
    let mut first = llama().header().unwrap();
    let mut second = Header { tensors: first.tensors.split_off(5), ..Header::default() };
    for (number, header) in [(0u32, &mut first), (1, &mut second)] {
        header.put("split.no", Value::one(number));
        header.put("split.count", Value::one(2u32));
    }
    write(&part(1), first);
    assert!(complaint(&part(1)).contains("00002-of-00002"));
    write(&part(2), second);
    assert_eq!(ModelFacts::read(&part(1)).unwrap().parameters, llama().facts().parameters);
    assert!(complaint(&part(2)).contains("name the first part"));
}

#[test]
fn a_type_that_only_a_fork_knows_has_facts_but_no_twin() {
    let mut header = llama().header().unwrap();
    header.tensors.last_mut().unwrap().stored_as = TensorType::with_id(140);
    let header = Header::parse(&header.encode()[..]).unwrap();
    assert!(ModelFacts::of(&header).coarsest_bits <= 8);
    assert!(Twin::of_header(header).unwrap_err().to_string().contains("type 140"));
}

#[test]
fn a_damaged_header_never_panics() {
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    let mut twins = 0;
    for family in ["gemma4", "granitehybrid", "deepseek2", "qwen3next"] {
        let mut header = recipe(family, WeightType::Q4_0, &[]).header().unwrap();
        header.metadata.retain(|key, _| !key.starts_with("tokenizer."));
        let whole = header.encode();
        for _ in 0..500 {
            let mut bytes = whole.clone();
            for _ in 0..2 {
                bytes[rng.random_range(0..whole.len())] = [0, 1, 0xff, rng.random()][rng.random_range(0..4)];
            }
            let Ok(header) = Header::parse(&bytes[..]) else { continue };
            ModelFacts::of(&header);
            let Ok(twin) = Twin::of_header(header) else { continue };
            assert!(twin.simpler().iter().all(|smaller| smaller.complexity() < twin.complexity()));
            if twin.bytes() < 1 << 20 {
                assert_eq!(twin.to_gguf().unwrap().len() as u64, twin.bytes());
                twins += 1;
            }
        }
    }
    assert!(twins > 100, "only {twins} damaged headers got as far as a twin");
}
