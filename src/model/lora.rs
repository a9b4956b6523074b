//! A LoRA adapter of rank 2 for the attention and feed-forward matrices of any model. repro.c writes the same one.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use super::{ByteOrder, Header, Tensor, TensorType, Value};

const LAYERS: usize = 4;
const RANK: u64 = 2;
const ROLES: [&str; 8] =
    ["attn_q", "attn_v", "attn_qkv", "attn_output", "ffn_up", "ffn_down", "ssm_in", "time_mix_key"];

/// In this machine's byte order. `None` where the file has none of those matrices.
pub fn lora_for(model: &Path) -> Option<Vec<u8>> {
    let model = Header::parse(BufReader::new(File::open(model).ok()?)).ok()?;
    let mut lora = Header::default();
    for (key, value) in
        [("general.type", "adapter"), ("adapter.type", "lora"), ("general.architecture", model.architecture())]
    {
        lora.put(key, Value::one(value));
    }
    let names = (0..LAYERS).flat_map(|layer| ROLES.map(|role| format!("blk.{layer}.{role}.weight")));
    for weight in names.filter_map(|name| model.tensor(&name)) {
        let Some(([columns, rows], rest)) = weight.dimensions.split_first_chunk() else { continue };
        if *rows > 1 && rest.iter().all(|length| *length == 1) {
            for (factor, dimensions) in [('a', vec![*columns, RANK]), ('b', vec![RANK, *rows])] {
                let name = format!("{}.lora_{factor}", weight.name);
                lora.tensors.push(Tensor { name, dimensions, stored_as: TensorType::F32, offset: 0 });
            }
        }
    }
    lora.tensors.first()?;
    lora.lay_out();
    let (mut bytes, mut noise) = (lora.encode(), 1u32);
    for tensor in &lora.tensors {
        let root = if tensor.name.ends_with('a') { (tensor.row_length() as f64).sqrt().ceil() } else { 1.0 };
        bytes.resize((lora.data_start + tensor.offset) as usize, 0);
        for _ in 0..tensor.elements() {
            noise = noise.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            bytes.extend((((f64::from(noise) / 4_294_967_296.0 - 0.5) / root) as f32).to_le_bytes());
        }
    }
    bytes.resize(lora.bytes as usize, 0);
    ByteOrder::NATIVE.of_gguf(bytes).ok()
}
