use std::io::ErrorKind;

use super::{llama, recipe};
use crate::model::{ByteOrder, Dimension, Header, ModelCache, WeightType};

fn converted(bytes: &[u8], order: ByteOrder) -> std::io::Result<Vec<u8>> {
    let mut out = Vec::new();
    order.convert(bytes, &mut out).map(|()| out)
}

#[test]
fn a_big_endian_file_has_the_same_header_and_converts_back() {
    for weights in WeightType::ALL {
        let little = recipe("llama", *weights, &[(Dimension::Width, 256), (Dimension::Layers, 1)]).to_gguf().unwrap();
        match converted(&little, ByteOrder::Big) {
            Ok(big) => {
                let header = Header::parse(&big[..]).unwrap();
                assert_eq!(header, Header { byte_order: ByteOrder::Big, ..Header::parse(&little[..]).unwrap() });
                assert!(converted(&big, ByteOrder::Little).unwrap() == little, "{weights}");
                assert!(converted(&big, ByteOrder::Big).unwrap() == big, "{weights}");
            }
            Err(error) => {
                assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(weights.name()));
                assert!(["iq1", "iq2", "iq3"].iter().any(|small| weights.name().starts_with(small)), "{weights}");
            }
        }
    }
}

#[test]
fn numbers_are_turned_round_and_text_is_not() {
    let little = llama().to_gguf().unwrap();
    let (big, header) = (converted(&little, ByteOrder::Big).unwrap(), Header::parse(&little[..]).unwrap());
    assert_eq!(big[..16], [&b"GGUF\0\0\0\x03"[..], &(header.tensors.len() as u64).to_be_bytes()].concat());
    assert!(big.windows(13).any(|bytes| bytes == b"\0\0\0\0\0\0\0\x05llama"));
    let first = |bytes: &[u8]| *bytes[header.data_start as usize..].first_chunk().unwrap();
    assert_eq!(f32::from_be_bytes(first(&big)), f32::from_le_bytes(first(&little)));
    assert_eq!(converted(&little[..little.len() - 9], ByteOrder::Big).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_users_model_is_copied_only_into_the_other_order() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, model) = (ModelCache::new(folder.path().join("cache")), folder.path().join("model.gguf"));
    std::fs::write(&model, llama().to_gguf().unwrap()).unwrap();
    assert_eq!(cache.copy_in(&model, ByteOrder::Little).unwrap(), model);
    let [copy, generated] = [cache.copy_in(&model, ByteOrder::Big), cache.path_in(&llama(), ByteOrder::Big)];
    assert!(std::fs::read(copy.unwrap()).unwrap() == std::fs::read(generated.unwrap()).unwrap());
}
