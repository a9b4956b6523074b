use serde_json::{Value, json};

use crate::model::{Dimension, Family, Header, Recipe, WeightType};

fn blueprint() -> Value {
    json!({
        "architecture": "mine",
        "shape": { "layers": 1, "width": 64, "feed_forward": 96, "vocabulary": 320 },
        "settings": {
            "mine.block_count": "u32:layers", "mine.embedding_length": "u32:width", "mine.odd": "bool[layers]:false,true",
        },
        "tensors": {
            "token_embd.weight": "width,vocabulary", "blk.0.up.weight": "width,2*feed_forward+width/4",
            "blk.0.up.bias": "feed_forward", "blk.1.up.weight": "width,3",
        },
        "matrices": ["up.weight"],
        "options": { "bare": { "removes": ["up.bias"], "settings": { "mine.cap": "f32:30" } } },
        "gains": { "embeddings": 0, "logits": -1 },
    })
}

fn recipe(blueprint: Value) -> Recipe {
    Family::learned(serde_json::from_value(blueprint).unwrap()).recipe(WeightType::Q4_0, 0)
}

fn tensors(recipe: &Recipe) -> Vec<String> {
    let header = Header::parse(&recipe.to_gguf().unwrap()[..]).unwrap();
    header.tensors.iter().map(|it| format!("{} {} {:?}", it.name, it.stored_as.name, it.dimensions)).collect()
}

#[test]
fn a_blueprint_gives_the_tensors_of_any_shape_and_option_and_travels_in_its_recipe() {
    let mut recipe = recipe(blueprint());
    assert_eq!(
        tensors(&recipe),
        ["blk.0.up.bias f32 [96]", "blk.0.up.weight q4_0 [64, 208]", "token_embd.weight f32 [64, 320]"]
    );
    recipe.shape.extend([(Dimension::Layers, 2), (Dimension::Width, 32)]);
    recipe.options.insert("bare".into());
    assert_eq!(
        tensors(&recipe),
        ["blk.0.up.weight q4_0 [32, 200]", "blk.1.up.weight q4_0 [32, 3]", "token_embd.weight f32 [32, 320]"]
    );
    let header = recipe.header().unwrap();
    assert!(
        header.setting("odd").unwrap().integers().eq([0, 1]) && header.setting("cap").unwrap().float() == Some(30.0)
    );
    let stored: Recipe = serde_json::from_str(&serde_json::to_string(&recipe).unwrap()).unwrap();
    assert_eq!(stored.to_gguf().unwrap(), recipe.to_gguf().unwrap());
}

#[test]
fn a_damaged_blueprint_is_refused_with_its_cause() {
    for (pointer, value, cause) in [
        ("/architecture", json!("../../mine"), "16 is the least"),
        ("/tensors/blk.0.up.bias", json!("width/0"), "no count"),
        ("/tensors/blk.0.up.bias", json!("experts"), "no count"),
        ("/tensors/blk.0.up.bias", json!("4294967295*4294967295*4294967295"), "no count"),
        ("/tensors/blk.0.up.bias", json!("4294967295,4294967295,4294967295,9"), "the limit is"),
        ("/tensors/blk.0.up.bias", json!("1,1,1,1,1"), "impossible shape"),
        ("/tensors/blk.0.up.bias", json!("0"), "impossible shape"),
        ("/settings/mine.odd", json!("u8:1"), "use u32"),
        ("/shape/layers", json!(0), "layers is 0"),
    ] {
        let mut damaged = blueprint();
        *damaged.pointer_mut(pointer).unwrap() = value;
        let error = recipe(damaged).to_gguf().unwrap_err().to_string();
        assert!(error.contains(cause), "{pointer}: {error}");
    }
    let renamed = serde_json::from_str(&blueprint().to_string().replace("mine", "../mine")).unwrap();
    assert!(recipe(renamed).validate().unwrap_err().to_string().contains("not one that pplfuzz makes"));
}
