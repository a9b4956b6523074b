use super::recipe;
use crate::model::Dimension::{self, *};
use crate::model::{Header, TensorType, Twin, Value, WeightType};

fn original(family: &str, changes: &[(Dimension, u32)]) -> Header {
    let mut recipe = recipe(family, WeightType::Q4_0, changes);
    recipe.shape.extend([(Layers, 24), (Vocabulary, 5000)]);
    recipe.header().unwrap()
}

fn twin_of(original: Header) -> Header {
    Header::parse(&Twin::of_header(original).unwrap().to_gguf().unwrap()[..]).unwrap()
}

#[test]
fn a_twin_has_as_few_layers_as_keep_each_kind() {
    for (family, layers) in
        [("llama", 1), ("gemma3", 6), ("gpt-oss", 2), ("deepseek2", 2), ("lfm2", 2), ("rwkv7", 2), ("qwen3next", 4)]
    {
        let twin = twin_of(original(family, &[]));
        assert_eq!((twin.number("block_count"), twin.vocabulary()), (layers, 320), "{family}");
    }
}

#[test]
fn a_twin_keeps_the_layers_whose_cache_is_shared() {
    let twin = twin_of(original("gemma4", &[(SharedKvLayers, 6), (PerLayerWidth, 32)]));
    let windowed: Vec<u32> = twin.setting("attention.sliding_window_pattern").unwrap().integers().collect();
    assert_eq!((windowed, twin.number("attention.shared_kv_layers")), (vec![1, 0, 1, 0], 2));
    assert_eq!(twin.tensor("per_layer_token_embd.weight").unwrap().dimensions, [4 * 32, 320]);
}

#[test]
fn a_twin_keeps_every_type_that_a_tensor_has_in_any_layer() {
    let mut original = original("llama", &[]);
    let late = original.tensors.iter_mut().find(|tensor| tensor.name == "blk.20.attn_v.weight").unwrap();
    late.stored_as = TensorType::Q5_1;
    let twin = twin_of(original);
    let values = twin.tensors.iter().filter(|tensor| tensor.role() == "attn_v.weight");
    assert_eq!(Vec::from_iter(values.map(|tensor| tensor.stored_as.name)), ["q4_0", "q5_1"]);
}

#[test]
fn layers_that_differ_for_no_stated_reason_keep_their_positions() {
    let mut original = original("llama", &[]);
    original.tensors.retain(|tensor| tensor.name != "blk.4.ffn_gate.weight");
    let twin = twin_of(original);
    assert!(twin.number("block_count") == 5 && twin.tensor("blk.4.ffn_gate.weight").is_none());
}

#[test]
fn a_twin_has_fewer_experts_and_uses_as_many() {
    let twin = twin_of(original("gpt-oss", &[(Experts, 128), (ExpertsUsed, 4)]));
    assert_eq!((twin.number("expert_count"), twin.number("expert_used_count")), (8, 4));
    assert_eq!(twin.tensor("blk.0.ffn_up_exps.bias").unwrap().dimensions, [64, 8]);
}

#[test]
fn a_twin_carries_no_name_or_template() {
    let mut original = original("llama", &[]);
    for key in ["general.name", "tokenizer.chat_template"] {
        original.put(key, Value::one("confidential"));
    }
    assert!(twin_of(original).metadata.values().all(|value| value.text() != Some("confidential")));
}

#[test]
fn a_shrunk_twin_keeps_its_head_size_and_its_heads_per_kv_head() {
    let wide = original("qwen3", &[(Width, 512), (KvHeads, 4), (HeadsPerKvHead, 2), (HeadSize, 64)]);
    let mut twin = Twin::of_header(wide).unwrap();
    while let Some(smaller) = twin.simpler().into_iter().next() {
        twin = smaller;
    }
    let facts = twin.facts();
    assert_eq!((facts.width, facts.head_size_k, facts.heads_per_kv_head), (128, 64, 2));
    assert_eq!(facts.weights, "q4_0");
}
