#![no_main]

/// The frozen sample's text, so that a record made from that sample gets past its hashes.
const TEXT: &[u8] = include_bytes!("../../tests/samples/format-1/finding/data.txt");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pplfuzz::fuzzing::finding(bytes, TEXT));
