#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pplfuzz::fuzzing::tool_output(bytes));
