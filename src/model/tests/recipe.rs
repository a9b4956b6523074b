use std::collections::BTreeSet;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use sha2::{Digest, Sha256};

use super::{llama, recipe};
use crate::model::Dimension::*;
use crate::model::{Family, Header, ModelFacts, PRE_TOKENIZERS, Recipe, WeightType, families};

fn drawn(count: usize) -> Vec<Recipe> {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    families().iter().cycle().take(count).map(|family| Family::written(family).unwrap().draw(&mut rng)).collect()
}

/// Saved findings hold recipes. If these bytes must change, `Recipe::VERSION` changes with them.
#[test]
fn every_family_gives_frozen_bytes_in_all_types() {
    let frozen = [
        "llama 85acce4af7db82686405fedac6d675b35c2d606da11c28a4b540b1d3083abd40",
        "llama-moe bfa5c847a9e2e0120d2ac3d8a822bc6f1f37d3e4e9e0bf95664eca9e8b4a628a",
        "qwen3 5d94dd4b41b28550a69504c1eda54767fc7f40d818902e44d3ecdfe64374aeaa",
        "qwen3moe b44421878f504ee5555efabd7b65d0fb101545fd516f2ac382fd805d773e8d41",
        "gemma3 1f8b94ee1024f4dbdbf8492bdcb84b6a242595224c0237f2bd0b7e4e0506850a",
        "gpt-oss d25146e8d944529e2e71ef89cb06f6a6250ec5884eabc3ef1228629f2c8db680",
        "deepseek2 a99b6be136c2d09f3fa25190a3f1dfa489e8d7f768def7c05c6e265fbb5f6d87",
        "glm4moe 5df2a265e1ae9ea4156380c651fc405e9069c855239c120d2d9a673c87f47f06",
        "granitehybrid 8ea4e2f1d43a5810e717f8be1774c6fda2ec7c56f562dadd9a6564d401340db6",
        "mamba2 c9a330191f7da9b29dfaf92028ccef7463b4cbe21dbd227f4655cd9c72c8a2d1",
        "rwkv7 f6510b8043872112498af552cc12323bb369920073ddfdab30495db3c09d2826",
        "lfm2 1027fc6f6c9a27c7455df9b05dd958ae578d544e17792f846bb7c14b3847860e",
        "qwen3next 7e466859f66869d6dbcf4611b9ddae9ee8bd355c7f0d52b5187ead84e582a95e",
        "qwen35 a8f63a63a638c290565a04be5a16ca18e8ad75364f5575596a97f0c04618ad00",
        "gemma4 8b1301c6628e629f872ccb610fdd96b5f865cdcfd73ed0e5364fa32717b6fe58",
    ];
    let digest = |family| {
        let mut hash = Sha256::new();
        for (index, weights) in WeightType::ALL[..=WeightType::MXFP4 as usize].iter().enumerate() {
            let pre_tokenizer = PRE_TOKENIZERS[index % PRE_TOKENIZERS.len()].to_owned();
            let recipe = Recipe { pre_tokenizer, large_activations: index == 1, ..recipe(family, *weights, &[]) };
            hash.update(recipe.to_gguf().unwrap());
        }
        format!("{family} {}", hex::encode(hash.finalize()))
    };
    assert_eq!(Vec::from_iter(families().into_iter().map(digest)), frozen);
}

#[test]
fn the_later_types_the_mixes_and_each_option_give_frozen_bytes() {
    let mut hash = Sha256::new();
    for (family, weights) in ["llama", "qwen3moe"].into_iter().cycle().zip(WeightType::ALL) {
        let plain = recipe(family, *weights, &[]);
        let options = plain.family().unwrap().options().into_iter().map(String::from).collect::<Vec<_>>();
        let with_option = options.into_iter().map(|option| Recipe { options: [option].into(), ..plain.clone() });
        for recipe in with_option.chain([Recipe { mix: Some(WeightType::Q6_K), ..plain.clone() }, plain.clone()]) {
            hash.update(recipe.to_gguf().unwrap());
        }
    }
    assert_eq!(hex::encode(hash.finalize()), "5c1113e602598c48500885bb8076585459e3f14b9366fbdd1cd06c46d98fb72d");
}

#[test]
fn models_of_real_proportions_are_wide_and_have_very_many_experts_or_very_few() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    let mut draw = |family: Family| family.draw_real(WeightType::Q4_0, &Default::default(), 20_000_000, rng);
    let all = Vec::from_iter((0..8).flat_map(|_| Family::all_written()).filter_map(&mut draw).map(|it| it.facts()));
    assert!(all.len() > 75 && all.iter().all(|facts| facts.width >= 1024 && facts.active_parameters <= 20_000_000));
    assert!(all.iter().any(|facts| facts.experts >= 256) && all.iter().any(|facts| facts.experts == 2));
    assert!(all.iter().any(|facts| facts.width / 32 % 2 == 1) && all.iter().any(|facts| facts.width >= 4096));
}

#[test]
fn facts_of_a_recipe_are_those_of_its_file() {
    for recipe in drawn(60) {
        let bytes = recipe.to_gguf().unwrap();
        let read = ModelFacts::of(&Header::parse(&bytes[..]).unwrap());
        assert_eq!(recipe.facts(), ModelFacts { bytes: bytes.len() as u64, ..read }, "{recipe}");
    }
}

#[test]
fn facts_tell_the_kinds_of_model_apart() {
    let facts = |family, changes| recipe(family, WeightType::F32, changes).facts();
    let mamba = facts("mamba2", &[]);
    assert!(mamba.recurrent && !mamba.has_attention && mamba.head_size_k == 0);
    let hybrid = facts("lfm2", &[(HeadsPerKvHead, 3)]);
    assert!(hybrid.recurrent && hybrid.has_attention && hybrid.heads_per_kv_head == 3);
    let latent = facts("deepseek2", &[(LatentRank, 512), (RopeSize, 64)]);
    assert!(latent.latent_attention && (latent.head_size_k, latent.head_size_v) == (576, 512));
    assert_eq!(facts("gemma4", &[(HeadSize, 96), (WindowHeadSize, 80)]).head_size_k, 16);
    assert_eq!(facts("rwkv7", &[]).coarsest_bits, 32);
    let quantized = recipe("gpt-oss", WeightType::Q4_K, &[]).facts();
    assert_eq!((quantized.weights.as_str(), quantized.coarsest_bits), ("q4_k", 4));
    assert_eq!((quantized.experts, quantized.experts_used, quantized.window), (4, 2, 16));
}

#[test]
fn drawn_recipes_are_mostly_small_and_cover_every_type_and_head_size() {
    let recipes = drawn(2700);
    assert!(recipes.iter().all(|recipe| recipe.validate().is_ok()));
    assert!(recipes.iter().filter(|recipe| recipe.facts().bytes < 1 << 20).count() > 2100);
    assert_eq!(BTreeSet::from_iter(recipes.iter().map(|recipe| recipe.weights)).len(), WeightType::ALL.len());
    let head_sizes = BTreeSet::from_iter(recipes.iter().map(|recipe| recipe.get(HeadSize)));
    assert_eq!(head_sizes, BTreeSet::from([0, 32, 64, 80, 96, 128, 256]));
}

#[test]
fn a_mutation_is_another_valid_recipe_of_the_family() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    for mut recipe in drawn(45) {
        for _ in 0..20 {
            let next = recipe.mutate(&mut rng);
            assert!(next != recipe && next.family == recipe.family && next.validate().is_ok(), "{recipe} to {next}");
            recipe = next;
        }
    }
}

#[test]
fn shrinking_ends_at_a_plain_model_of_about_100_kb() {
    for mut recipe in drawn(45) {
        loop {
            let simpler = recipe.simpler();
            assert!(simpler.iter().all(|next| next.validate().is_ok() && next.complexity() < recipe.complexity()));
            let Some(next) = simpler.into_iter().next() else { break };
            recipe = next;
        }
        assert_eq!((recipe.weights, recipe.pre_tokenizer.as_str()), (WeightType::F32, PRE_TOKENIZERS[0]));
        assert!(recipe.facts().bytes < if recipe.family == "rwkv7" { 100_000 } else { 110_000 }, "{recipe}");
    }
}

#[test]
fn a_recipe_is_readable_json_and_parses_back() {
    let recipe = recipe("qwen3moe", WeightType::IQ4_NL, &[]);
    let json = serde_json::to_string(&recipe).unwrap();
    assert!(json.contains(r#""weights":"iq4_nl""#) && json.contains(r#""experts_used":2"#), "{json}");
    assert_eq!(serde_json::from_str::<Recipe>(&json).unwrap(), recipe);
    let error = serde_json::from_str::<Recipe>(&json.replace("experts_used", "wings")).unwrap_err();
    assert!(error.to_string().contains(r#"unknown dimension "wings""#), "{error}");
}

#[test]
fn an_impossible_recipe_is_refused_with_its_cause() {
    let shaped = |family, changes| recipe(family, WeightType::F32, changes);
    for (recipe, cause) in [
        (Recipe { version: 99, ..llama() }, "version 99"),
        (Recipe { family: "alpaca".into(), ..llama() }, "unknown model family"),
        (Recipe { pre_tokenizer: "morse".into(), ..llama() }, "unknown pre-tokenizer"),
        (Recipe { shape: [].into(), ..llama() }, "layers is missing"),
        (llama().with_weights(WeightType::Q6_K), "needs a multiple of 256"),
        (shaped("llama", &[(Window, 8)]), "it has no window"),
        (shaped("llama", &[(Width, u32::MAX)]), "must be from 16 to 8192"),
        (shaped("llama", &[(HeadSize, 33)]), "must be a multiple of 8"),
        (shaped("llama", &[(Width, 8192), (FeedForward, 16384)]), "the limit is"),
        (shaped("qwen3moe", &[(ExpertsUsed, 5)]), "cannot use 5 of 4 experts"),
        (shaped("mamba2", &[(SsmState, 256)]), "must divide"),
    ] {
        let error = recipe.to_gguf().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(recipe.facts(), ModelFacts::default());
    }
}

#[test]
fn the_largest_value_of_every_dimension_is_refused_without_overflow() {
    for family in families() {
        let mut recipe = recipe(family, WeightType::F32, &[]);
        recipe.shape.iter_mut().for_each(|(dimension, value)| *value = dimension.most());
        assert!(recipe.validate().unwrap_err().to_string().contains("the limit is"), "{recipe}");
    }
}
